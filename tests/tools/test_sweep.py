import json
import os
import re
import signal
from pathlib import Path

import pytest
from helpers import build_argv, get_exit_message, get_kill_env_id, read_metrics, run_main, train
from noiserl_sweep.sources import find_script, follow_imports
from sweep_helpers import STUB_ARGV, copy_stub_script, read_logs, start_sweep, wait_until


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


def read_run_flags():
    return [json.loads(path.read_text()) for path in Path().rglob("summary.json")]


def append_line(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def test_sweep_runs_each_combination_once(run_sweep):
    run_sweep(*STUB_ARGV, "--seeds", 2, "--gamma", 0.5, 1, "1.0", "--no-anneal-lr")
    combinations = [(flags["seed"], float(flags["gamma"])) for flags in read_run_flags()]
    assert sorted(combinations) == [("1", 0.5), ("1", 1), ("2", 0.5), ("2", 1)]
    assert {flags["anneal-lr"] for flags in read_run_flags()} == {"false"}
    next(Path().rglob("summary.json")).unlink()
    argv = ["--anneal_lr=False", "--gamma", "5e-1", 1, "--seed", 1, 2, "--threads", 2]
    assert run_sweep(*STUB_ARGV, *argv) == "1 finished, 3 skipped"


def test_sweep_skips_after_the_script_and_output_move(run_sweep):
    run_sweep(*STUB_ARGV)
    Path("grid").rename("moved")
    Path("mine.py").rename("renamed.py")
    assert run_sweep("renamed.py", "--out", "moved") == "0 finished, 1 skipped"


def test_sweep_reruns_after_an_edit_to_a_file_that_the_run_uses(run_sweep):
    Path("nets").mkdir()
    append_line("mine.py", "from nets import actor")
    append_line("nets/actor.py", "from . import layers")
    for path in ("nets/layers.py", "my_env.py", "prior.csv"):
        Path(path).touch()
    argv = [*STUB_ARGV, "--env", "my_env:Good-v0", "--prior", "prior.csv"]
    run_sweep(*argv)
    for path in ("mine.py", "nets/actor.py", "nets/layers.py", "my_env.py", "prior.csv"):
        append_line(path, "1")
        assert run_sweep(*argv) == "1 finished, 0 skipped", path
    append_line("unrelated.py", "1")
    assert run_sweep(*argv) == "0 finished, 1 skipped"


def test_source_of_compare_tabular_includes_its_modules_and_g_learning():
    script = find_script("compare_tabular")
    filenames = {path.name for path in follow_imports([script], script.parent)}
    assert {"compare_tabular.py", "g_learning.py", "learners.py"} <= filenames


def test_run_does_not_start_after_an_edit_during_the_sweep(capsys):
    with pytest.raises(SystemExit, match="1"):
        run_main("sweep", *STUB_ARGV, "--seeds=2", "--jobs=1", "--edit")
    assert "changed during the sweep" in capsys.readouterr().err
    assert len(read_run_flags()) == 1


@pytest.mark.parametrize("argv", [["--run-dir=a"], ["--seeds=2", "--seed=5"], ["--k=1", "--k=2"]])
def test_sweep_rejects_a_flag_that_it_would_override(argv):
    assert "is already set" in get_exit_message("sweep", *STUB_ARGV, *argv)


def test_extra_value_of_a_sweep_flag_does_not_join_the_grid(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_main("sweep", *STUB_ARGV, "--hidden", 64, "--seeds", 1, 2)
    assert "unrecognized arguments: 2" in capsys.readouterr().err


def test_sweep_lists_failures_and_passes_values_as_text(capsys):
    values = ["../../../escaped", "$(touch created); `touch created`"]
    with pytest.raises(SystemExit, match="1"):
        run_main("sweep", *STUB_ARGV, "--env", *values, "Good-v0", "--exp-name", "1.1", "1.10")
    output = capsys.readouterr()
    assert "2 finished, 0 skipped, 4 failed" in output.out
    assert all(f"unknown env {value}" in output.err for value in values)
    assert len(list(Path("grid").glob("mine_????????????/*.sweep.log"))) == 6
    assert sorted(os.listdir()) == ["grid", "mine.py"]


def test_each_setting_has_a_wandb_group_and_each_run_an_id(run_sweep, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    argv = ["--track", "--total-timesteps=10", "--eval-episodes=1", "--noise-factor", 2, 3]
    run_sweep("hill_climbing", "--out", "grid", "--seeds", 2, *argv)
    paths = list(Path("wandb").glob("offline-run-*/run-*.wandb"))
    assert len({path.name for path in paths}) == 4
    pattern = rb"hill_climbing=\w{12},[\w=,-]+?_[0-9a-f]{8}"
    assert len({re.search(pattern, path.read_bytes())[0] for path in paths}) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_sweep_leaves_no_process(signal_number):
    with start_sweep(*STUB_ARGV, "--seeds=3", "--jobs=2", "--wait-for=release") as process:
        wait_until(lambda: read_logs().count("locked") == 2)
        process.send_signal(signal_number)
        assert process.wait(timeout=60) == 130
        process_ids = re.findall(r"started (\d+)", read_logs())
        assert [Path("/proc", name).exists() for name in process_ids] == [False, False]
        assert len(list(Path().rglob("*.sweep.log"))) == 2


def test_killed_run_resumes(run_sweep, monkeypatch):
    flags = {"env": get_kill_env_id("dqn"), "total_timesteps": 200, "eval_every": 50}
    argv = ["dqn", "--out=grid", *build_argv("dqn", run_dir=None, **flags)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setenv("KILL_AT", "140")
        run_sweep(*argv)
    (path,) = Path().rglob("metrics.jsonl")
    first_row = path.read_text().splitlines()[0]  # Its wall_seconds would change in a restart.
    assert run_sweep(*argv).endswith("1 finished, 0 skipped")
    assert path.read_text().startswith(first_row)
    train("dqn", **flags)
    assert read_metrics(path.parent) == read_metrics("run")


def test_repeated_sweep_waits_for_the_run_of_a_killed_sweep():
    argv = [*STUB_ARGV, "--jobs=2", "--wait-for=release"]
    with start_sweep(*argv) as killed_process:
        wait_until(lambda: "locked" in read_logs())
        killed_process.kill()
        with start_sweep(*argv, "--seeds=2") as process:
            wait_until(lambda: read_logs().count("locked") == 2)
            Path("release").touch()
            assert "2 finished, 0 skipped, 0 failed" in process.stdout.read()
    assert read_logs().count("started") == 2
