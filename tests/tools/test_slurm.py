import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import get_exit_message, run_main
from sweep_helpers import STUB_ARGV, copy_stub_script, read_logs, start_sweep, wait_until

requires_slurm = pytest.mark.skipif(
    not os.environ.get("NOISERL_TEST_SLURM"), reason="no Slurm; .ci/slurm starts one"
)


@pytest.mark.parametrize("argv", [["--out=a%j", "--slurm"], ["--slurm", "comment=a\ntouch b"]])
def test_text_that_sbatch_would_interpret_is_rejected(argv):
    copy_stub_script()
    assert "line break" in get_exit_message("sweep", *STUB_ARGV, *argv)


@requires_slurm
def test_large_grid_runs_as_arrays_with_the_settings(capsys):
    copy_stub_script()
    output_directory = Path("it's $(a) grid")
    settings = ["time=2:00:00", "setup=touch setup-ran", "exclusive=False", "cpus-per-task=1"]
    argv = ["--out", output_directory, "--seeds=5", "--jobs=2", "--slurm", *settings]
    run_main("sweep", "mine.py", *argv)
    assert "5 finished, 0 skipped, 0 failed" in capsys.readouterr().out
    scripts = "".join(path.read_text() for path in output_directory.glob(".slurm/*_submission.sh"))
    assert set(re.findall("--array=(.*)", scripts)) == {"0-2%2", "0-1%2"}  # MaxArraySize is 3.
    assert set(re.findall("--time=(.*)", scripts)) == {"2:00:00"}
    assert Path("setup-ran").exists()


@requires_slurm
def test_task_restarts_after_a_timeout_and_a_preemption_and_ends_with_the_sweep():
    copy_stub_script()
    with start_sweep(*STUB_ARGV, "--wait-for=release", "--slurm") as process:
        wait_until(lambda: "locked" in read_logs())
        task_id = re.search(r"Slurm task (\d+)", read_logs())[1]

        def release_task():
            """Slurm would hold a requeued task for two minutes. Return the number of starts."""
            command = ["scontrol", "update", f"job={task_id}", "StartTime=now"]
            subprocess.run(command, capture_output=True)
            return read_logs().count("locked")

        subprocess.run(["scancel", "--signal=USR2", task_id], check=True)  # as before a timeout
        wait_until(lambda: release_task() == 2, poll_interval=0.5)
        subprocess.run(["scontrol", "requeue", task_id], check=True)  # as in a preemption
        wait_until(lambda: release_task() == 3, poll_interval=0.5)
        process.terminate()
        assert process.wait(timeout=60) == 130
        wait_until(lambda: not subprocess.check_output(["squeue", "--noheader", "-j", task_id]))
