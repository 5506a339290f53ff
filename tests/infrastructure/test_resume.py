"""One seed gives one run, whatever interrupts it."""

import errno
import json
import math
import os
import random
import shlex
from pathlib import Path
from unittest import mock

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    ALL_SCRIPTS,
    DQN_SCRIPTS,
    TORCH_SCRIPTS,
    build_argv,
    get_exit_message,
    get_kill_env_id,
    interrupt_at_step,
    interrupt_save,
    load_replay,
    load_weights,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_results,
    read_summary,
    run_main,
    run_script,
    snapshot_directory,
    train,
)
from stub_envs import make_stub_env, register_stub_env

REPRESENTATIVE_SCRIPTS = ["td3", "dqn"]  # test_copies.py keeps the others identical


def get_evaluation_steps(directory="run"):
    return [row["global_step"] for row in read_metrics(directory, required_key="eval/return")]


def interrupt_run(script, monkeypatch, **flags):
    """Leave a run that was interrupted at step 54 of 60, with a checkpoint from step 40."""
    flags = {"env": register_stub_env(script, terminate_at=5), "eval_every": 18} | flags
    interrupt_at_step(monkeypatch, script, step=54)
    with pytest.raises(KeyboardInterrupt):
        train(script, **flags)
    return flags


@parametrize_scripts(ALL_SCRIPTS)
def test_weights_depend_on_the_seed_and_not_on_evaluation(script):
    flags = {"total_timesteps": 250} | ({"env": "Taxi-v4"} if script == "g_learning" else {})
    train(script, run_dir="infrequent_eval", seed=0, **flags)
    train(script, run_dir="frequent_eval", seed=0, eval_every=100, **flags)
    train(script, run_dir="other_seed", seed=1, **flags)
    assert load_weights("infrequent_eval") == load_weights("frequent_eval")
    assert load_weights("infrequent_eval") != load_weights("other_seed")
    assert get_evaluation_steps("frequent_eval") == [100, 200, 250]
    if script in ACTOR_CRITIC_SCRIPTS:
        assert load_replay("infrequent_eval")[0, 3] != load_replay("other_seed")[0, 3]


@parametrize_scripts(ALL_SCRIPTS)
def test_resume_after_sigkill_is_exact(script, capsys):
    flags = {"env": get_kill_env_id(script), "total_timesteps": 400, "eval_every": 130}
    if script in TORCH_SCRIPTS:
        flags |= {"buffer_size": 150, "noise": "ou" if script == "ddpg" else "param"}
    assert run_script(script, flags, KILL_AT="370").returncode == -9
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"global_step": 3')
    run_main(script, "--run-dir", "run")
    if script in TORCH_SCRIPTS:  # a restart would print the earlier evaluations again
        assert "global_step 260" not in capsys.readouterr().out
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@pytest.mark.parametrize(
    ("script", "env", "call_index"),
    [
        ("td3", "HopperBulletEnv-v0", 5),
        ("ddpg", "HopperBulletEnv-v0", 6),
        ("dqn", "CartPole-v1", 4),
        ("double_dqn", "CartPole-v1", 7),
    ],
)
def test_resume_after_an_interrupted_save_is_exact(script, env, call_index, monkeypatch, capsys):
    flags = {"env": env, "total_timesteps": 400, "eval_every": 100}
    interrupt_save(monkeypatch, call_index)
    with pytest.raises(KeyboardInterrupt):
        train(script, **flags)
    capsys.readouterr()
    train(script, **flags)
    assert "global_step 100" not in capsys.readouterr().out
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@parametrize_scripts(TORCH_SCRIPTS)
def test_resume_repeats_no_step_and_accepts_a_gpu_checkpoint(script, monkeypatch):
    actions = []
    env = register_stub_env(script, terminate_at=5, recorded_actions=actions)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        flags = interrupt_run(script, patch, env=env)
    run_main(script, "--evaluate", "run")
    actions.clear()
    train(script, **flags)
    assert len(actions) == 20 + 2 * 5  # and two evaluations


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    "overrides", [{"threads": 2}, {"device": "cpu:0"}, {"compile": False}, {"exp_name": "other"}]
)
def test_runtime_flags_may_change_on_resume(script, overrides, monkeypatch):
    flags = interrupt_run(script, monkeypatch)
    train(script, **flags | overrides)
    assert overrides.items() <= read_config()["args"].items()


@parametrize_scripts(TORCH_SCRIPTS)
def test_env_that_uses_global_generators_repeats_across_a_resume(script, monkeypatch):
    def sample_obs(t):
        return np.float32([np.random.randn() + random.random()])

    env = register_stub_env(script, terminate_at=5, observation_function=sample_obs)
    flags = interrupt_run(script, monkeypatch, env=env)
    train(script, **flags)
    train(script, run_dir="uninterrupted", **flags)
    train(script, run_dir="infrequent_eval", env=env)
    assert read_results() == read_results("uninterrupted")
    assert load_weights() == load_weights("infrequent_eval")
    assert read_summary() == read_summary("infrequent_eval")


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_endless_episode_gets_checkpoints(script, monkeypatch):
    flags = {"total_timesteps": 10_100, "learning_starts": 10_000, "eval_every": 5_010}
    flags |= {"env": register_stub_env(script, max_episode_steps=None), "eval_episodes": 0}
    interrupt_at_step(monkeypatch, script, step=10_050)
    with pytest.raises(KeyboardInterrupt):
        train(script, **flags)
    assert torch.load("run/checkpoint.pt")["step"] == 10_020
    interrupt_at_step(monkeypatch, script, step=10_010)  # only a restart would reach this step
    train(script, **flags)
    assert read_summary()["global_step"] == 10_100


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_endless_episode_refreshes_its_perturbed_network(script, monkeypatch):
    reset_spy = mock.Mock()
    monkeypatch.setattr(f"{script}.ParameterNoise.reset", reset_spy)
    monkeypatch.setattr(f"{script}.MAX_EPISODE_LENGTH", 25)
    env = register_stub_env(script, max_episode_steps=None)
    train(script, env=env, noise="param", learning_starts=60, eval_episodes=0)
    assert reset_spy.call_count == 3  # before steps 1, 26 and 51


@parametrize_scripts(TORCH_SCRIPTS)
def test_larger_total_timesteps_extends_a_finished_run(script):
    flags = {"env": register_stub_env(script), "eval_every": 30, "anneal_lr": False}
    if script in DQN_SCRIPTS:
        flags["epsilon_episodes"] = 1
    train(script, **flags)
    run_main(script, "--run-dir", "run", "--total-timesteps", "120")
    train(script, run_dir="uninterrupted", total_timesteps=120, **flags)
    assert read_results() == read_results("uninterrupted")
    assert read_config()["args"]["total_timesteps"] == 120
    message = get_exit_message(script, "--run-dir", "run", "--total-timesteps", "90")
    assert "--total-timesteps 120 (got 90)" in message


def test_extension_continues_schedules_and_is_unfinished_until_it_ends(monkeypatch):
    flags = {"env": register_stub_env("td3"), "learning_rate": 0.1}
    train("td3", **flags)
    interrupt_at_step(monkeypatch, "td3", step=70)
    with pytest.raises(KeyboardInterrupt):
        train("td3", total_timesteps=128, **flags)
    assert not Path("run/summary.json").exists()
    run_main("td3", "--run-dir", "run")
    (row,) = (row for row in read_metrics() if row["global_step"] == 65)
    assert row["charts/learning_rate"] == pytest.approx(0.05)  # as set at step 64 of 128
    assert get_evaluation_steps() == [60, 128]


def test_extension_without_a_checkpoint_is_rejected():
    train("dqn")
    Path("run/checkpoint.pt").unlink()
    snapshot = snapshot_directory()
    assert "run/checkpoint.pt" in get_exit_message("dqn", "--run-dir=run", "--total-timesteps=90")
    assert snapshot_directory() == snapshot


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize("is_empty", [True, False])
def test_missing_or_empty_summary_is_written_without_training(script, is_empty, capsys):
    train(script)
    expected = read_results()
    Path("run/summary.json").unlink()
    if is_empty:
        Path("run/summary.json").touch()
    capsys.readouterr()
    train(script)
    assert "global_step" not in capsys.readouterr().out
    assert read_results() == expected


@parametrize_scripts(ALL_SCRIPTS)
def test_finished_run_is_not_modified(script, capsys):
    train(script)
    snapshot = snapshot_directory()
    run_main(script, *build_argv(script, track=True))
    assert "Already finished" in capsys.readouterr().out
    message = get_exit_message(script, *build_argv(script, gamma=0.5, seed=2))
    assert "--gamma 0.9 (got 0.5)" in message
    assert "--seed 1 (got 2)" in message
    assert snapshot_directory() == snapshot


@parametrize_scripts(ALL_SCRIPTS)
def test_incompatible_directory_is_rejected(script):
    train("dqn" if script != "dqn" else "double_dqn")
    assert f"dqn, not {script}" in get_exit_message(script, *build_argv(script))
    Path("thesis").mkdir()
    Path("thesis/notes.txt").write_text("mine")
    assert "holds no run" in get_exit_message(script, *build_argv(script, run_dir="thesis"))
    assert list(snapshot_directory("thesis").values()) == [b"mine"]


def test_locked_directory_is_rejected_before_wandb_starts():
    with filelock.FileLock("run/.lock"):
        message = get_exit_message("dqn", *build_argv("dqn", track=True))
    assert "in use" in message
    assert "delete run/.lock" in message
    assert not Path("run/config.json").exists()
    assert not Path("wandb").exists()


def test_corrupt_checkpoint_error_names_the_file(monkeypatch):
    interrupt_run("dqn", monkeypatch)
    Path("run/checkpoint.pt").write_text("junk")
    assert "cannot resume from run/checkpoint.pt" in get_exit_message("dqn", "--run-dir", "run")


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    "edit_log",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")),
    ],
    ids=["deleted", "shortened", "lengthened"],
)
def test_edited_log_is_rejected(script, edit_log, monkeypatch):
    interrupt_run(script, monkeypatch)
    edit_log(Path("run/metrics.jsonl"))
    snapshot = snapshot_directory()
    assert "run/metrics.jsonl" in get_exit_message(script, "--run-dir", "run")
    assert snapshot_directory() == snapshot


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(errno.ENOSPC, "No space left")])
def test_interruption_prints_the_command_that_resumes(script, error, monkeypatch, capsys):
    interrupt_save(monkeypatch, call_index=4, error=error)
    flags = {"env": register_stub_env(script), "eval_every": 20}
    with pytest.raises(SystemExit) as exit_info:
        run_main(script, *build_argv(script, run_dir="my run", **flags))
    message = capsys.readouterr().err.strip() or exit_info.value.code
    assert "\n" not in message
    _, _, *argv = shlex.split(message.split("resume with: ")[1])
    assert argv == ["--run-dir", "my run"]
    run_main(script, *argv)
    train(script, **flags)
    assert read_results("my run") == read_results()


def test_files_are_synced_before_they_are_renamed(monkeypatch):
    synced_inodes = set()
    renamed_files = set()
    replace = Path.replace

    def check_and_replace(path, target):
        synced_inodes.remove(path.stat().st_ino)
        if target.name == "checkpoint.pt":
            synced_inodes.remove(Path("run/metrics.jsonl").stat().st_ino)
        renamed_files.add(target.name)
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced_inodes.add(os.fstat(file).st_ino))
    monkeypatch.setattr(Path, "replace", check_and_replace)
    train("td3")
    assert renamed_files == {path.name for path in snapshot_directory()} - {"metrics.jsonl"}


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize("name", ["reward", "observation"])
def test_nan_from_the_env_names_its_step_and_keeps_the_checkpoint(script, name):
    actions = []
    value = 1.0 if name == "reward" else np.ones(1)

    def inject_nan(t, action=None):
        return value * (math.nan if len(actions) >= 47 + 5 else 1)  # 5 steps are an evaluation

    options = {f"{name}_function": inject_nan, "recorded_actions": actions}
    env = register_stub_env(script, terminate_at=5, **options)
    message = get_exit_message(script, *build_argv(script, env=env, eval_every=30))
    assert f"at step 47, the {name} must be" in message
    assert torch.load("run/checkpoint.pt")["step"] == 30


@parametrize_scripts(TORCH_SCRIPTS)
def test_divergence_names_its_step_and_keeps_the_checkpoint(script):
    actions = []

    def compute_reward(t, action):
        return 1e38 if len(actions) > 35 else 1.0

    env = register_stub_env(
        script, terminate_at=5, reward_function=compute_reward, recorded_actions=actions
    )
    message = get_exit_message(script, *build_argv(script, env=env, eval_every=30, normalize=False))
    assert message.startswith("at step ")
    assert "must be finite" in message
    assert torch.load("run/checkpoint.pt")["step"] == 30
    assert np.isfinite(load_weights()).all()
    assert not Path("run/summary.json").exists()


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_factory_run_is_labeled_and_needs_its_factory(script):
    train(script, lambda: make_stub_env(script, truncate_at=5), run_dir="unregistered")
    assert read_config("unregistered")["args"]["env"] == "StubEnv"
    train(script, lambda: gym.make(get_kill_env_id(script)), env=get_kill_env_id(script))
    for directory in ("run", "unregistered"):
        assert "train(args, env_fn)" in get_exit_message(script, "--evaluate", directory)


def test_newer_format_is_rejected():
    train("dqn")
    Path("run/config.json").write_text(json.dumps(read_config() | {"format": 3}))
    assert "newer release" in get_exit_message("dqn", "--evaluate", "run")
