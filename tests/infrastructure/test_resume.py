"""One seed gives one run, whatever interrupts it."""

import itertools
import math
import random
from pathlib import Path
from unittest import mock

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    REPRESENTATIVE_SCRIPTS,
    TORCH_SCRIPTS,
    build_argv,
    get_exit_message,
    get_kill_env_id,
    load_weights,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_results,
    run_forked,
    run_main,
    snapshot_directory,
    train,
    train_until_interrupted,
)
from stub_envs import make_stub_env, register_stub_env


def get_evaluation_steps(directory="run"):
    return [row["global_step"] for row in read_metrics(directory, required_key="eval/return")]


def interrupt_run(script, **flags):
    """Leave a run that was interrupted at step 54 of 60, with a checkpoint from step 40."""
    flags = {"env": register_stub_env(script, terminate_at=5), "eval_every": 18} | flags
    train_until_interrupted(script, step=54, **flags)
    return flags


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_weights_depend_on_the_seed_and_not_on_evaluation(script):
    train(script, run_dir="infrequent_eval", seed=0)
    train(script, run_dir="frequent_eval", seed=0, eval_every=25)
    train(script, run_dir="other_seed", seed=1)
    assert load_weights("infrequent_eval") == load_weights("frequent_eval")
    assert load_weights("infrequent_eval") != load_weights("other_seed")
    assert get_evaluation_steps("frequent_eval") == [25, 50, 60]


def test_train_restores_the_global_generators():
    samples = []
    for directory in ("first", "second"):
        train("dqn", run_dir=directory)
        samples.append([random.random(), np.random.uniform(), torch.rand(()).item()])
    assert np.not_equal(*samples).all()


@parametrize_scripts(TORCH_SCRIPTS)
def test_resume_after_sigkill_is_exact(script, capsys):
    flags = {"env": get_kill_env_id(script), "total_timesteps": 160, "eval_every": 50}
    flags |= {"buffer_size": 70} | ({"noise": "param"} if script in REPRESENTATIVE_SCRIPTS else {})
    assert run_forked(script, flags, KILL_AT="140") == -9
    Path("run/metrics.jsonl").write_text('{"global_step": 3')  # the checkpoint restores the log
    run_main(script, "--run-dir", "run")
    assert "step 100" not in capsys.readouterr().out  # a restart would print it again
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@pytest.mark.parametrize(
    ("script", "env", "call_index"),
    [("td3", "HopperBulletEnv-v0", 5), ("td3", "HopperBulletEnv-v0", 6), ("dqn", "CartPole-v1", 4)],
)
def test_resume_after_an_interrupted_save_is_exact(script, env, call_index, monkeypatch, capsys):
    call_indices = itertools.count(1)
    save = torch.save

    def save_truncated(state, file):
        save(state, file)
        if next(call_indices) == call_index:
            file.truncate(500)
            raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", save_truncated)
    flags = {"env": env, "total_timesteps": 200, "eval_every": 50}
    with pytest.raises(KeyboardInterrupt):
        train(script, **flags)
    capsys.readouterr()
    train(script, **flags)
    assert "step 50" not in capsys.readouterr().out
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_resume_repeats_no_step_and_accepts_a_gpu_checkpoint(script):
    actions = []
    env = register_stub_env(script, terminate_at=5, recorded_actions=actions)
    with mock.patch.object(torch.serialization, "location_tag", lambda storage: "cuda:0"):
        flags = interrupt_run(script, env=env)
    run_main(script, "--evaluate", "run")
    actions.clear()
    train(script, **flags, compile=False, exp_name="other", device="cpu:0")
    assert len(actions) == 20 + 2 * 5  # and two evaluations


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize("episode_length", [1, 5])
def test_env_that_uses_global_generators_resumes_exactly(script, episode_length):
    def sample_obs(t):
        return np.float32([np.random.randn() + random.random()])

    env = register_stub_env(script, terminate_at=episode_length, observation_function=sample_obs)
    flags = interrupt_run(script, env=env)
    train(script, **flags)
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_endless_episode_gets_checkpoints_and_new_parameter_noise(script, monkeypatch):
    reset_spy = mock.Mock()
    monkeypatch.setattr(f"{script}.ParameterNoise.reset", reset_spy)
    monkeypatch.setattr(f"{script}.LONG_EPISODE_STEPS", 25)
    env = register_stub_env(script, max_episode_steps=None)
    interrupt_run(script, env=env, noise="param", learning_starts=60, eval_episodes=0)
    assert torch.load("run/checkpoint.pt")["step"] == 36
    assert reset_spy.call_count == 3  # before steps 1, 26 and 51


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_larger_total_timesteps_extends_a_finished_run(script):
    flags = {"env": register_stub_env(script), "eval_every": 30, "anneal_lr": False}
    flags |= {"epsilon_episodes": 1} if script == "dqn" else {}
    train(script, **flags)
    train_until_interrupted(script, step=100, total_timesteps=120, **flags)
    assert not Path("run/summary.json").exists()
    run_main(script, "--run-dir", "run")
    train(script, run_dir="uninterrupted", total_timesteps=120, **flags)
    assert read_results() == read_results("uninterrupted")
    message = get_exit_message(script, "--run-dir", "run", "--total-timesteps", "90")
    assert "total_timesteps 120, got 90" in message


def test_finished_run_is_not_modified(capsys):
    train("dqn")
    Path("run/checkpoint.pt").unlink()
    snapshot = snapshot_directory()
    run_main("dqn", *build_argv("dqn", track=True))
    assert "Already finished" in capsys.readouterr().out
    assert "gamma 0.9, got 0.5" in get_exit_message("dqn", *build_argv("dqn", gamma=0.5))
    assert "no double_dqn run" in get_exit_message("double_dqn", "--run-dir=run")
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.pt"):
        train("dqn", total_timesteps=90)
    assert snapshot_directory() == snapshot


def test_directory_with_other_files_or_another_process_is_rejected():
    with filelock.FileLock("run/.lock"):
        assert "run/.lock" in get_exit_message("dqn", *build_argv("dqn", track=True))
    assert not Path("wandb").exists()
    Path("run/notes.txt").write_text("mine")
    assert "holds no dqn run" in get_exit_message("dqn", *build_argv("dqn"))
    assert list(snapshot_directory().values()) == [b"mine"]


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("reward", math.nan, "reward=nan"),
        ("observation", np.float32([math.inf]), "next_obs=array([inf]"),
        ("observation", np.float32([1, 1]), "wrong shape"),
    ],
)
def test_invalid_transition_is_named_and_keeps_the_checkpoint(
    script, name, value, expected_message
):
    actions = []

    def inject_value(t, action=None):
        return value if len(actions) >= 52 else np.ones(1, np.float32)

    options = {f"{name}_function": inject_value, "recorded_actions": actions}
    env = register_stub_env(script, terminate_at=5, **options)
    assert expected_message in get_exit_message(script, *build_argv(script, env=env, eval_every=30))
    assert torch.load("run/checkpoint.pt")["step"] == 30


@pytest.mark.parametrize("eval_every", [20, 15])  # with 15, a checkpoint is due before the NaN
def test_divergence_keeps_the_last_finite_checkpoint(eval_every, monkeypatch):
    steps = itertools.count(20, 4)

    def diverge_at_step_32(loss, optimizer):
        optimizer.param_groups[0]["params"][0].data.fill_(math.nan if next(steps) >= 32 else 1)

    monkeypatch.setattr("dqn.minimize", diverge_at_step_32)
    flags = {"env": register_stub_env("dqn", max_episode_steps=20), "eval_every": eval_every}
    assert "diverged" in get_exit_message("dqn", *build_argv("dqn", **flags))
    assert np.isfinite(torch.load("run/policy.pt")["q.0.weight"].numpy()).all()
    assert torch.load("run/checkpoint.pt")["step"] == 20


def test_factory_run_is_labeled_and_needs_its_factory():
    train("td3", lambda: make_stub_env("td3", truncate_at=5), run_dir="unregistered")
    assert read_config("unregistered")["args"]["env"] == "StubEnv"
    train("td3", lambda: gym.make("Pendulum-v1", g=5))
    assert "train(args, env_fn)" in get_exit_message("td3", "--evaluate", "run")
