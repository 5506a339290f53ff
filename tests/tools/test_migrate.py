"""Run directories of earlier releases evaluate as they are, and continue after migration."""

import json
from pathlib import Path

import filelock
import migrate
import pytest
import torch
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    NUMPY_SCRIPTS,
    TORCH_SCRIPTS,
    copy_stored_run,
    filter_eval_metrics,
    get_exit_message,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_printed_json,
    read_results,
    read_summary,
    run_main,
    snapshot_directory,
)

STORED_RUNS = [f"0.6.0/{script}-interrupted" for script in TORCH_SCRIPTS]
STORED_RUNS += [f"0.6.0/{script}-finished" for script in TORCH_SCRIPTS]
OLDER_RUNS = ["0.1.0/td3-interrupted", "0.2.0/ddpg-interrupted", "0.4.0/td3-interrupted"]


def assert_evaluates_to_stored_values(capsys):
    run_main(read_config()["script"], "--evaluate", "run")
    evaluations = [filter_eval_metrics(row) for row in read_metrics()]
    expected = [metrics for metrics in evaluations if metrics][-1]
    assert read_printed_json(capsys) == pytest.approx(expected, rel=1e-3)  # CPUs round differently


@pytest.mark.parametrize("name", STORED_RUNS)
def test_format_1_evaluates_without_migration(name, capsys):
    copy_stored_run(name)
    snapshot = snapshot_directory()
    assert_evaluates_to_stored_values(capsys)
    message = get_exit_message(read_config()["script"], "--run-dir=run", "--total-timesteps=800")
    assert "tools/migrate.py" in message
    assert snapshot_directory() == snapshot


@pytest.mark.parametrize("name", STORED_RUNS + OLDER_RUNS)
def test_migrated_run_continues_from_its_stored_state(name, monkeypatch, capsys):
    copy_stored_run(name)
    script = read_config()["script"]
    old = torch.load("run/checkpoint.pt")
    old_log = Path("run/metrics.jsonl").read_bytes()[: old["log_size"]]
    run_main("migrate", "run")
    assert "changed algorithm" in capsys.readouterr().out
    assert_evaluates_to_stored_values(capsys)

    def check_state(run, agent, update, buffer, noise):
        assert run.step == old["run"]["step"] + 1
        assert all(agent.state_dict()[key].equal(old["agent"][key]) for key in old["agent"])
        column_count = buffer.storage.shape[1]
        assert torch.from_numpy(buffer.storage[: run.step - 1]).equal(
            old["replay"][:, :column_count]
        )
        for optimizer, saved in zip(agent.optimizers.values(), saved_states, strict=True):
            assert optimizer.step == saved[0]["step"] > 0
            assert optimizer.exp_avgs[1].equal(saved[1]["exp_avg"])
            assert optimizer.exp_avg_sqs[2].equal(saved[2]["exp_avg_sq"])
        raise InterruptedError

    saved_states = [old["adam"][key]["state"] for key in sorted(old["adam"])]
    argv = ["--run-dir", "run", "--total-timesteps", "800"]
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(f"{script}.train_step", check_state)
        run_main(script, *argv)
    run_main(script, *argv)
    assert read_summary()["global_step"] == 800
    assert Path("run/metrics.jsonl").read_bytes().startswith(old_log)
    assert torch.load("run/policy.pt")["reward_scale"] == 1


def test_migration_reports_the_removed_flags(capsys):
    copy_stored_run("0.6.0/td3-interrupted")  # its actor_critics is 2, and its gamma_power is 3
    run_main("migrate", "run")
    output = capsys.readouterr().out
    assert "the actor maximizes only the first critic" in output
    assert "the discount is constant" in output
    assert not {"actor_critics", "gamma_power"} & read_config()["args"].keys()


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
def test_checkpoint_with_a_scheduled_discount_continues_with_gamma(script):
    copy_stored_run(f"0.7.0/{script}-interrupted")
    checkpoint = torch.load("run/checkpoint.pt")
    checkpoint["agent"]["gamma"].fill_(0.5)
    torch.save(checkpoint, "run/checkpoint.pt")
    run_main(script, "--run-dir", "run")
    assert torch.load("run/policy.pt")["gamma"] == pytest.approx(read_config()["args"]["gamma"])


@parametrize_scripts(["ddpg", "td3", "dqn"])
def test_format_2_evaluates_and_resumes_without_migration(script, capsys):
    copy_stored_run(f"0.7.0/{script}-interrupted")
    old_log = Path("run/metrics.jsonl").read_bytes()
    assert_evaluates_to_stored_values(capsys)
    run_main(script, "--run-dir", "run")
    assert read_summary()["global_step"] == 600
    log_size = old_log.index(b'"global_step": 400, "eval/return"')
    assert Path("run/metrics.jsonl").read_bytes().startswith(old_log[:log_size])


@parametrize_scripts(NUMPY_SCRIPTS)
def test_migrated_numpy_run_evaluates(script, capsys):
    copy_stored_run(f"0.6.0/{script}-finished")
    run_main("migrate", "run")
    assert read_config()["format"] == 2
    assert_evaluates_to_stored_values(capsys)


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
        run_main("td3", "--run-dir", directory, "--total-timesteps", "700")
    assert read_results() == read_results("uninterrupted")


def test_run_of_a_renamed_script_keeps_its_name():
    copy_stored_run("0.6.0/dqn-finished")
    Path("run/config.json").write_text(json.dumps(read_config() | {"script": "mine"}))
    run_main("migrate", "run")
    assert (read_config()["script"], read_config().get("algorithm")) == ("mine", None)


def test_optimizer_without_state_gets_zeros():
    state = migrate.convert_optimizer({}, [torch.ones(2), torch.ones(3)])
    assert [tensor.tolist() for tensor in state] == [0, [0, 0], [0, 0, 0], [0, 0], [0, 0, 0]]


def test_failed_migration_changes_nothing_and_does_not_stop_the_others():
    for directory in ("run", "valid"):
        copy_stored_run("0.6.0/dqn-finished", directory)
    with filelock.FileLock("run/.lock"):
        assert "in use" in get_exit_message("migrate", "run")
    assert "config.json" in get_exit_message("migrate", "absent")
    Path("run/metrics.jsonl").write_text("")
    snapshot = snapshot_directory()
    assert "run/metrics.jsonl must have at least" in get_exit_message("migrate", "run", "valid")
    assert snapshot_directory() == snapshot
    assert read_config("valid")["format"] == 2
