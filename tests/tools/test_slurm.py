import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from helpers import build_argv, get_exit_message, read_results, run_main, train
from noiserl_sweep import slurm
from noiserl_sweep.slurm_settings import parse_slurm_settings
from sweep_helpers import STUB_ARGV, copy_stub_script, count_started_runs, start_sweep, wait_until

requires_slurm = pytest.mark.skipif(
    not os.environ.get("NOISERL_TEST_SLURM"),
    reason="no Slurm; .ci/slurm starts one",
)


def read_sbatch_scripts():
    return [path.read_text() for path in Path("grid/.slurm").glob("*_submission.sh")]


def read_task_id():
    return next(Path("grid").rglob("*.sweep.task")).read_text()


@pytest.mark.parametrize(
    ("value", "expected_minutes"),
    [
        ("30", 30),
        ("30:01", 31),
        ("2:00:00", 120),
        ("1-2", 1560),
        ("1-2:03", 1563),
        ("0-02:03:30", 124),
    ],
)
def test_slurm_time_is_converted_to_minutes(value, expected_minutes):
    assert parse_slurm_settings([f"time={value}"])["time"] == expected_minutes


def test_slurm_settings_have_the_types_that_submitit_needs():
    arguments = [
        "account=007",
        "cpus-per-task=2",
        "exclusive=False",
        "stderr_to_stdout=true",
        "setup=module load gcc",
        "srun_args=--cpu-bind none",
        "use_srun=True",
    ]
    assert parse_slurm_settings(arguments) == {
        "time": 240,
        "signal_delay_s": 90,
        "job_name": "noiserl",
        "account": "007",
        "cpus_per_task": 2,
        "exclusive": None,
        "stderr_to_stdout": True,
        "setup": ["module load gcc"],
        "srun_args": ["--cpu-bind", "none"],
    }


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["use_srun=False"], "use_srun must be true, got 'False', as only a job step"),
        (["nodes=2"], "nodes must be 1, got '2'"),
        (["ntasks-per-node=4"], "ntasks_per_node must be 1"),
        (["time=2h"], "time must be minutes"),
        (["time=1"], "time must exceed signal_delay_s"),
        (["cpus_per_task=many"], "cpus_per_task must be a positive integer"),
        (["exclusive=maybe"], "exclusive must be true or false"),
        (["additional_parameters=x"], "does not support the key 'additional_parameters'"),
        (["partition"], "write partition=VALUE"),
        (["comment=two\nlines"], "comment needs one line"),
        (["mem=1G", "mem=2G"], "mem is given twice"),
    ],
)
def test_unusable_slurm_setting_is_rejected_by_name(arguments, expected_message):
    with pytest.raises(ValueError, match=re.escape(expected_message)):
        parse_slurm_settings(arguments)


@pytest.mark.parametrize(
    ("config", "expected_size"),
    [
        ("MaxArraySize            = 4000", 4000),
        ("MaxArraySize = 4000\nSchedulerParameters = max_array_tasks=500,x=1", 500),
        ("MaxArraySize = 0", 1),
        ("", 1001),
    ],
)
def test_max_array_size_is_read_from_the_cluster(config, expected_size):
    with mock.patch("subprocess.run", return_value=mock.Mock(stdout=config)):
        assert slurm.get_max_array_size() == expected_size


@requires_slurm
def test_large_grid_is_split_into_legal_arrays(capsys):
    copy_stub_script()
    settings = ["time=2:00:00", "setup=touch setup-ran", "exclusive=false"]
    run_main("sweep", *STUB_ARGV, "--seeds=5", "--jobs=2", "--slurm", *settings)
    assert "5 finished, 0 skipped, 0 failed" in capsys.readouterr().out
    scripts = "\n".join(read_sbatch_scripts())
    assert set(re.findall("--array=(.*)", scripts)) == {"0-2%2", "0-1%2"}  # MaxArraySize is 3.
    assert set(re.findall("--time=(.*)", scripts)) == {"120"}
    assert Path("setup-ran").exists()


@requires_slurm
def test_rejection_by_sbatch_is_reported_with_its_cause():
    copy_stub_script()
    message = get_exit_message("sweep", *STUB_ARGV, "--slurm", "partition=missing")
    assert "invalid partition specified: missing" in message


@requires_slurm
def test_repeated_sweep_adopts_queued_tasks_and_cancels_them_when_interrupted():
    copy_stub_script()
    argv = [*STUB_ARGV, "--wait-for=release", "--slurm"]
    with start_sweep(*argv) as killed_process:
        wait_until(lambda: count_started_runs() == 1)
        killed_process.kill()
        task_id = read_task_id()
        # The first call finds the task, and the second is the wait for it.
        queue_states = [slurm.get_queued_task_ids(), KeyboardInterrupt]
        with (
            mock.patch.object(slurm, "get_queued_task_ids", side_effect=queue_states),
            pytest.raises(SystemExit, match="130"),
        ):
            run_main("sweep", *argv)
        wait_until(lambda: task_id not in slurm.get_queued_task_ids())
    assert len(read_sbatch_scripts()) == 1


@requires_slurm
@pytest.mark.parametrize("preempt_command", ["scancel --signal=USR2", "scontrol requeue"])
def test_preempted_task_resumes(preempt_command):
    """Slurm either signals the task, which requeues itself, or kills and requeues it."""
    overrides = {"total_timesteps": 8000, "eval_every": 500, "train_frequency": 2}
    argv = build_argv("dqn", run_dir=None, **overrides)
    with start_sweep("dqn", "--out=grid", *argv, "--slurm", "time=0:30:00") as process:
        wait_until(lambda: any(Path().rglob("checkpoint.pt")))
        task_id = read_task_id()
        subprocess.run([*preempt_command.split(), task_id], check=True)

        def release_requeued_job():
            """Slurm would hold it for two minutes. Return whether the sweep has ended."""
            command = ["scontrol", "update", f"job={task_id}", "StartTime=now"]
            subprocess.run(command, capture_output=True)
            return process.poll() is not None

        wait_until(release_requeued_job, timeout=300, poll_interval=1)
        assert "1 finished, 0 skipped, 0 failed" in process.stdout.read()
    directory = next(Path("grid").rglob("checkpoint.pt")).parent
    assert Path(f"{directory}.sweep.log").read_text().count("Run directory") == 2
    train("dqn", **overrides)
    assert read_results(directory) == read_results("run")
