"""Flags as people type them, and errors that name the cause of invalid input."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from helpers import (
    REPRESENTATIVE_SCRIPTS,
    ROOT,
    build_argv,
    get_exit_message,
    parametrize_scripts,
    read_summary,
    run_forked,
    run_main,
    train,
)
from stub_envs import register_stub_env


@pytest.mark.parametrize(
    ("command", "name", "expected"),
    [
        ("--env-id=A-v0", "env", "A-v0"),
        ("--total_timesteps=2.5e6", "total_timesteps", 2_500_000),
        ("--total-timesteps 2_500_000", "total_timesteps", 2_500_000),
        ("--learning-starts 25e3", "learning_starts", 25_000),
        ("--run-dir 1e3", "run_dir", Path("1e3")),
        ("--exploration_noise=2e-2", "expl_noise", 0.02),
        ("--track=True", "track", True),
        ("--track=true", "track", True),
        ("--anneal_lr=False", "anneal_lr", False),
        ("--compile=false", "compile", False),
        ("--compile", "compile", True),
    ],
)
def test_flag_sets_its_field(command, name, expected):
    assert getattr(importlib.import_module("td3").parse_args(command.split()), name) == expected


def test_args_coerce_and_validate_python_values():
    train("td3", total_timesteps=1e2, seed=np.int64(1))
    assert read_summary()["global_step"] == 100
    args_type = importlib.import_module("td3").Args
    with pytest.raises(ValueError, match="gamma"):
        args_type().gamma = 2
    with pytest.raises(ValueError, match="gama"):
        args_type(gama=0.9)


@pytest.mark.parametrize(
    ("script", "flags", "expected_message"),
    [
        ("td3", {"env": "Nothing-v0"}, "Nothing"),
        ("td3", {"env": "no_module:Env-v0"}, "no_module"),
        ("td3", {"env": "CartPole-v1"}, "dqn.py"),
        ("td3", {"gamma": 1.5}, "gamma"),
        ("td3", {"expl_noise": "nan"}, "expl_noise"),
        ("td3", {"total_timesteps": 1.5}, "total_timesteps"),
        ("td3", {"eval_evry": 5}, "--eval-every"),
        ("td3", {"noise": "OU"}, "'ou'"),
        ("dqn", {"env": "Pendulum-v1"}, "td3.py"),
        ("dqn", {"epsilon_episodes": 0}, "epsilon_episodes"),
    ],
)
def test_invalid_flag_is_named(script, flags, expected_message, capsys):
    with pytest.raises(SystemExit) as error:
        run_main(script, *build_argv(script, **flags))
    assert error.value.code
    assert expected_message in f"{error.value.code} {capsys.readouterr().err}"
    assert not Path("run").exists()


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    "space", [Box(-np.inf, np.inf, (1,)), Box(0, 5, (1,), int), MultiDiscrete([2, 2])], ids=str
)
def test_unsupported_action_space_is_named(script, space):
    env = register_stub_env(script, action_space=space)
    assert str(space) in get_exit_message(script, *build_argv(script, env=env))


def test_tilde_in_a_path_is_the_home_directory(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_main("dqn", *build_argv("dqn", run_dir="~/run"))
    run_main("dqn", "--run-dir=~/run", "--total-timesteps=70")
    run_main("dqn", "--evaluate=~/run")
    assert read_summary("run")["global_step"] == 70


def test_env_from_the_working_directory_gets_a_legal_directory_name():
    shutil.copy(ROOT / "tests/stub_envs.py", "mine.py")
    run_forked("dqn", {"env": "mine:stubs/KillAtStepCartPole-v1", "run_dir": None})
    (directory,) = Path("runs").iterdir()
    assert directory.name.startswith("dqn-mine-stubs-KillAtStepCartPole-v1-1-")
    assert read_summary(directory)["global_step"] == 60
