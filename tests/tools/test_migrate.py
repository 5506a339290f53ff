"""Stored runs of the PyTorch scripts evaluate, resume and extend after migration."""

import json
from pathlib import Path

import filelock
import pytest
import torch
from helpers import (
    ROOT,
    copy_stored_run,
    get_exit_message,
    read_config,
    read_metrics,
    read_printed_json,
    read_results,
    read_summary,
    run_main,
    snapshot_directory,
)

DATA_DIRECTORY = ROOT / "tests/data"
STORED_RUNS = sorted(  # of formats 1 and 2
    str(path.parent.relative_to(DATA_DIRECTORY))
    for path in DATA_DIRECTORY.glob("0.[1-8].0/*/checkpoint.pt")
)


def list_adam_tensors(state):
    """Return the tensors of torch's Adam state in the order of format 2."""
    moments = [entry[key] for key in ("exp_avg", "exp_avg_sq") for entry in state.values()]
    return [state[0]["step"], *moments]


@pytest.mark.parametrize("name", STORED_RUNS)
def test_migrated_run_keeps_its_state_and_continues(name, capsys):
    copy_stored_run(name)
    script = read_config()["script"]
    old = torch.load("run/checkpoint.pt")
    old_log = Path("run/metrics.jsonl").read_bytes()[: (old | old["run"])["log_size"]]
    last_evaluation = read_metrics(required_key="eval/return")[-1]
    assert "tools/migrate.py" in get_exit_message(script, "--evaluate=run")

    run_main("migrate", "run")
    run_main(script, "--evaluate=run")
    evaluation = read_printed_json(capsys)
    assert evaluation["eval/return"] == pytest.approx(last_evaluation["eval/return"], rel=1e-3)
    expected_value = last_evaluation["eval/q_predicted"]
    assert evaluation["eval/q_predicted"] == pytest.approx(expected_value, rel=1e-3)

    new = torch.load("run/checkpoint.pt")
    assert all(new["agent"][key].equal(old["agent"][key]) for key in old["agent"] if "." in key)
    assert new["replay"].equal(old["replay"][:, : new["replay"].shape[1]])
    old_optimizers = old.get("optimizers") or {
        key.split("_")[0].replace("optimizer", "q"): list_adam_tensors(adam["state"])
        for key, adam in old["adam"].items()
    }
    new_optimizers = {key: list_adam_tensors(state) for key, state in new["optimizers"].items()}
    torch.testing.assert_close(new_optimizers, old_optimizers, rtol=0, atol=0)

    run_main(script, "--run-dir=run", "--total-timesteps=620")
    assert read_summary()["global_step"] == 620
    assert Path("run/metrics.jsonl").read_bytes().startswith(old_log)
    final = torch.load("run/checkpoint.pt")
    assert final["agent"]["normalizer.reward_scale"] == old["agent"].get("reward_scale", 1)
    for key, state in final["optimizers"].items():
        assert state[0]["step"] > old_optimizers[key][0]


@pytest.mark.parametrize("name", ["td3-interrupted", "ddpg-finished", "dqn-interrupted"])
def test_format_3_run_evaluates_and_continues_without_migration(name, capsys):
    copy_stored_run(f"0.9.0/{name}")
    script = read_config()["script"]
    old_rows = read_metrics(required_key="eval/return")
    run_main(script, "--evaluate=run")
    expected_value = old_rows[-1]["eval/q_predicted"]
    assert read_printed_json(capsys)["eval/q_predicted"] == pytest.approx(expected_value, rel=1e-3)

    run_main(script, "--run-dir=run", "--total-timesteps=620")
    assert read_summary()["global_step"] == 620
    assert read_metrics(required_key="eval/return")[: len(old_rows)] == old_rows


def edit_config(**changes):
    Path("run/config.json").write_text(json.dumps(read_config() | changes))


def test_migration_reports_and_ends_a_removed_noise_schedule(capsys):
    copy_stored_run("0.8.0/td3-interrupted")
    edit_config(args=read_config()["args"] | {"first_noise": 0.2, "expl_noise": 0.05})
    run_main("migrate", "run")
    assert "changed algorithm: the exploration std is constant" in capsys.readouterr().out
    run_main("td3", "--run-dir=run")
    assert read_metrics(required_key="charts/noise_scale")[-1]["charts/noise_scale"] == 0.05


@pytest.mark.parametrize("filename", ["best_policy.pt", "checkpoint.pt", "config.json"])
def test_interrupted_migration_completes_when_repeated(filename, monkeypatch):
    replace = Path.replace

    def interrupt(path, target):
        if target.name == filename:
            raise KeyboardInterrupt
        return replace(path, target)

    for directory in ("run", "uninterrupted"):
        copy_stored_run("0.6.0/td3-finished", directory)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        run_main("migrate", "run")
    run_main("migrate", "run", "uninterrupted", "run")
    for directory in ("run", "uninterrupted"):
        run_main("td3", "--run-dir", directory, "--total-timesteps", "620")
    assert read_results() == read_results("uninterrupted")


def test_run_of_a_renamed_script_needs_its_algorithm(capsys):
    copy_stored_run("0.6.0/dqn-finished")
    edit_config(script="mine")
    Path("run/checkpoint.pt").unlink()
    assert "--algorithm" in get_exit_message("migrate", "run")
    run_main("migrate", "run", "--algorithm=dqn")
    run_main("dqn", "--evaluate=run")
    assert read_printed_json(capsys)["eval/return"] == read_summary()["eval/return"]
    assert read_config()["script"] == "mine"


def test_failed_migration_changes_nothing_and_does_not_stop_the_others():
    for directory in ("run", "valid"):
        copy_stored_run("0.6.0/dqn-finished", directory)
    with filelock.FileLock("run/.lock"):
        assert "run/.lock" in get_exit_message("migrate", "run")
    Path("run/metrics.jsonl").write_text("")
    snapshot = snapshot_directory()
    assert "run/metrics.jsonl must have at least" in get_exit_message("migrate", "run", "valid")
    assert snapshot_directory() == snapshot
    assert read_config("valid")["format"] == 3
