import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import filelock
import psutil
import pytest
import sweep
from helpers import ROOT, get_exit_message, run_main
from noiserl_sweep.grid import normalize_value
from noiserl_sweep.jobs import create_jobs
from sweep_helpers import (
    STUB_ARGV,
    copy_stub_script,
    count_started_runs,
    read_run_flags,
    start_sweep,
    wait_until,
)


@pytest.fixture(autouse=True)
def provide_stub_script(isolate_working_directory):
    copy_stub_script()


@pytest.fixture
def run_sweep(capsys):
    """Return a function that runs a sweep and returns its counts of runs."""

    def run(*argv):
        run_main("sweep", *argv)
        return capsys.readouterr().out.partition(", 0 failed")[0]

    return run


def create_job(script="mine.py", **grid):
    grid = {flag: [value] for flag, value in grid.items()}
    (job,) = create_jobs(Path(script).resolve(), {}, grid, Path("grid"))
    job.directory.parent.mkdir(parents=True, exist_ok=True)
    return job


def append_line(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def test_sweep_runs_each_combination_once(run_sweep):
    run_sweep(*STUB_ARGV, "--seeds", 2, "--gamma", 0.5, 1, "1.0", "--no-anneal-lr")
    combinations = [(flags["seed"], float(flags["gamma"])) for flags in read_run_flags()]
    assert sorted(combinations) == [("1", 0.5), ("1", 1), ("2", 0.5), ("2", 1)]
    assert {flags["anneal-lr"] for flags in read_run_flags()} == {"false"}
    next(Path().rglob("summary.json")).write_text("")
    argv = ["--anneal_lr=False", "--gamma", "5e-1", 1, "--seed", 1, 2, "--threads", 2]
    assert run_sweep(*STUB_ARGV, *argv) == "1 finished, 3 skipped"


@pytest.mark.parametrize(
    ("first", "second", "metavar", "is_equal"),
    [
        ("1e3", "1000", "INT", True),
        ("0.10", ".1", "FLOAT", True),
        ("1e3", "1000", "STR", False),
        ("True", "true", "{None}|STR", False),
        ("12345678901234567", "12345678901234568", "INT", False),
    ],
)
def test_normalize_value_merges_only_equal_values(first, second, metavar, is_equal):
    assert (normalize_value(first, metavar) == normalize_value(second, metavar)) == is_equal


def test_sweep_reruns_an_edited_script(run_sweep):
    run_sweep(*STUB_ARGV)
    append_line("mine.py", "LEARNING_RATE = 2")
    assert run_sweep(*STUB_ARGV) == "1 finished, 0 skipped"
    assert len(read_run_flags()) == 2


def test_sweep_skips_after_the_script_and_output_move(run_sweep):
    run_sweep(*STUB_ARGV)
    Path("elsewhere/deeper").mkdir(parents=True)
    Path("grid").rename("elsewhere/deeper/moved")
    Path("mine.py").rename("elsewhere/renamed.py")
    counts = run_sweep("elsewhere/renamed.py", "--out", "elsewhere/deeper/moved")
    assert counts == "0 finished, 1 skipped"


@pytest.mark.parametrize(
    ("path", "changes_identity"),
    [
        ("nets/actor.py", True),
        ("nets/layers.py", True),
        ("my_env.py", True),
        ("prior.csv", True),
        ("unrelated.py", False),
    ],
)
def test_identity_includes_the_local_files_that_a_run_reads(path, changes_identity):
    Path("nets").mkdir()
    append_line("mine.py", "from nets import actor")
    append_line("nets/actor.py", "from .layers import Dense")
    for name in ("nets/layers.py", "my_env.py", "prior.csv", "unrelated.py"):
        Path(name).touch()
    flags = {"env": "my_env:Good-v0", "prior": "prior.csv"}
    directory = create_job(**flags).directory
    append_line(path, "1")
    assert (create_job(**flags).directory != directory) == changes_identity


def test_job_does_not_start_after_its_script_changed():
    job = create_job(seed="1")
    append_line("mine.py", "LEARNING_RATE = 2")
    assert job.poll()
    assert job.process is None
    assert "changed during the sweep" in job.log_path.read_text()


def test_sweep_neither_reuses_nor_modifies_runs_of_0_6_0(run_sweep):
    name = "seed=1,total-timesteps=600_d15c725e"  # as 0.6.0 names this run
    old_run = Path("grid/hill_climbing", name)
    stored_run = ROOT / "tests/data/0.6.0/hill_climbing-finished"
    shutil.copytree(stored_run, old_run)
    counts = run_sweep("hill_climbing", "--out", "grid", "--total-timesteps", 600)
    assert counts == "1 finished, 0 skipped"
    for path in stored_run.iterdir():
        assert (old_run / path.name).read_bytes() == path.read_bytes()
    (new_config,) = Path("grid").glob("hill_climbing_*/*/config.json")
    assert json.loads(new_config.read_text())["args"]["total_timesteps"] == 600


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["--gama", 2], "the closest is --gamma"),
        (["--gamma"], "--gamma has no value"),
        (["--gamma", 0.5, "--gamma", 0.9], "--gamma is given twice"),
        (["--run-dir", "elsewhere"], "cannot take --run-dir"),
        (["--seeds", 0], "--seeds must be from 1 to 100000, got 0"),
        (["--seeds", "three"], "--seeds: invalid int value"),
        (["--seeds", 2, "--seed", 5], "remove one"),
        (["--seeds", 100_000, "--gamma", 0.5, 0.9], "limited to 100000 runs, got 200000"),
        (["--slurm", "use_srun=False"], "use_srun must be true"),
        (["--jobs", 2, "--slurm", "array_parallelism=3"], "remove one"),
    ],
)
def test_sweep_rejects_invalid_args_before_any_run(argv, expected_message):
    assert expected_message in get_exit_message("sweep", *STUB_ARGV, *argv)
    assert not Path("grid").exists()


def test_sweep_lists_failures_and_passes_values_as_text(capsys):
    unsafe_values = ["../../../escaped", "$(touch created); `touch created`"]
    with pytest.raises(SystemExit, match="1"):
        run_main("sweep", *STUB_ARGV, "--env", *unsafe_values, "Good-v0")
    output = capsys.readouterr()
    assert "1 finished, 0 skipped, 2 failed" in output.out
    for value in unsafe_values:
        assert f"(unknown env {value})" in output.err
    assert len(list(Path("grid").glob("*/*.sweep.log"))) == 3
    assert sorted(os.listdir()) == ["grid", "mine.py"]


def test_default_jobs_follows_cpu_affinity():
    process = psutil.Process()
    allowed_cpus = process.cpu_affinity()
    process.cpu_affinity(allowed_cpus[:1])
    try:
        with mock.patch.object(sweep, "run_locally", wraps=sweep.run_locally) as run_locally:
            run_main("sweep", *STUB_ARGV)
    finally:
        process.cpu_affinity(allowed_cpus)
    assert run_locally.call_args.kwargs == {"max_parallel_jobs": 1}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_sweep_leaves_no_process(signal_number):
    with start_sweep(*STUB_ARGV, "--seeds=3", "--jobs=2", "--wait-for=release") as process:
        wait_until(lambda: count_started_runs() == 2)
        children = process.children(recursive=True)
        process.send_signal(signal_number)
        assert process.wait() == 130
        assert [child.is_running() for child in children] == [False, False]


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_repeated_sweep_waits_for_an_orphan(signal_number):
    argv = [*STUB_ARGV, "--seeds=2", "--jobs=2", "--wait-for=release"]
    with start_sweep(*argv, "--seeds=1") as killed_process:
        wait_until(lambda: count_started_runs() == 1)
        killed_process.send_signal(signal_number)
        killed_process.wait()
        with start_sweep(*argv) as process:
            wait_until(lambda: count_started_runs() == 2)
            assert len(process.children()) == 1
            Path("release").touch()
            assert process.wait() == 0
            output = process.stdout.read()
    assert "waiting for the process" in output
    assert "2 finished, 0 skipped, 0 failed" in output
    assert [path.read_text() for path in Path().rglob("*.sweep.log")] == ["started\n"] * 2


def test_job_resumes_a_run_whose_other_process_exited_early():
    job = create_job(seed="1")
    with filelock.FileLock(job.directory / ".lock"):
        job.start()  # It loses the race for the lock.
        assert job.process.wait() == 1
        assert not job.poll()
    wait_until(job.poll)
    assert job.is_finished()
