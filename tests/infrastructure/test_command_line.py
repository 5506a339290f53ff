"""Flags as people type them, and one line of error for invalid input."""

import importlib
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    ALL_SCRIPTS,
    DQN_SCRIPTS,
    EPISODIC_SCRIPTS,
    ROOT,
    TORCH_SCRIPTS,
    build_argv,
    get_exit_message,
    get_known_env_id,
    parametrize_scripts,
    read_summary,
    run_main,
    run_subprocess,
    train,
)
from stub_envs import StubEnv, register_stub_env


def assert_rejected(script, expected_message, **flags):
    assert expected_message in get_exit_message(script, *build_argv(script, **flags))
    assert not Path("run").exists()


@parametrize_scripts(ALL_SCRIPTS)
@pytest.mark.parametrize(
    "command",
    [
        "--env A-v0 --total-timesteps 2500000 --track --run-dir 1e3",
        "--env-id=A-v0 --total_timesteps=2.5e6 --track=True --run_dir=1e3",
        "--env_id A-v0 --total-timesteps 2_500_000 --track true --run-dir=1e3",
    ],
)
def test_equivalent_flag_formats_give_equal_args(script, command):
    args = importlib.import_module(script).parse_args(command.split())
    assert (args.env, args.total_timesteps, args.track) == ("A-v0", 2_500_000, True)
    assert args.run_dir == Path("1e3")


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
@pytest.mark.parametrize(
    ("argument", "name", "expected"),
    [
        ("--exploration-noise=0.02", "expl_noise", 0.02),
        ("--exploration_noise=2e-2", "expl_noise", 0.02),
        ("--anneal_lr=False", "anneal_lr", False),
        ("--compile=False", "compile", False),
        ("--no-compile", "compile", False),
        ("--compile", "compile", True),
    ],
)
def test_flag_sets_its_field(script, argument, name, expected):
    assert getattr(importlib.import_module(script).parse_args([argument]), name) == expected


@parametrize_scripts(TORCH_SCRIPTS)
def test_args_coerce_and_validate_python_values(script):
    train(script, total_timesteps=1e2, seed=np.int64(1), run_dir=Path("run"))
    assert read_summary()["global_step"] == 100
    args_type = importlib.import_module(script).Args
    with pytest.raises(ValueError, match="gamma"):
        args_type().gamma = 2
    with pytest.raises(ValueError, match="gama"):
        args_type(gama=0.9)


@parametrize_scripts(ALL_SCRIPTS)
@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"env": "Nothing-v0"}, "Nothing-v0"),
        ({"env": "no_module:Env-v0"}, "no_module"),
        ({"env": "bad id!"}, "bad id!"),
        ({"env": "a:b:c"}, "a:b:c"),
        ({"env": "Hopper-v2"}, "Hopper-v2"),
        ({"gamma": 1.5}, "--gamma: Input should be less than or equal to"),
        ({"gamma": "nan"}, "got nan"),
        ({"seed": -1}, "--seed"),
        ({"total_timesteps": 0}, "--total-timesteps"),
        ({"total_timesteps": 1.5}, "--total-timesteps"),
        ({"eval_evry": 5}, "--eval-every"),
        ({"run_dir": "/dev/null/run"}, "another --run-dir"),
    ],
)
def test_invalid_args_are_rejected(script, flags, expected_message):
    assert_rejected(script, expected_message, **flags)


@pytest.mark.parametrize(
    ("scripts", "flags", "expected_message"),
    [
        (ACTOR_CRITIC_SCRIPTS, {"env": "CartPole-v1"}, "dqn.py"),
        (ACTOR_CRITIC_SCRIPTS, {"expl_noise": "nan"}, "--expl-noise"),
        (ACTOR_CRITIC_SCRIPTS, {"noise": "OU"}, "'ou'"),
        (ACTOR_CRITIC_SCRIPTS, {"priority": 0.4}, "--priority"),
        (DQN_SCRIPTS, {"env": "Pendulum-v1"}, "td3.py"),
        (DQN_SCRIPTS, {"epsilon_episodes": 0}, "--epsilon-episodes"),
        (TORCH_SCRIPTS, {"device": "abacus"}, "--device cpu"),
        (TORCH_SCRIPTS, {"device": "cuda:99"}, "--device cpu"),
        (TORCH_SCRIPTS, {"hidden": "1e6"}, "8192, got 1000000"),
        (TORCH_SCRIPTS, {"batch_size": "1e9"}, "65536, got 1000000000"),
        (TORCH_SCRIPTS, {"threads": "1e5"}, "1024, got 100000"),
        (TORCH_SCRIPTS, {"capture_video": True, "eval_episodes": 0}, "--eval-episodes"),
        (["td3"], {"critics": "1e6"}, "100, got 1000000"),
        (["hill_climbing"], {"noise_min": 2}, "--noise-min"),
    ],
)
def test_invalid_script_specific_args_are_rejected(scripts, flags, expected_message):
    for script in scripts:
        assert_rejected(script, expected_message, **flags)


@parametrize_scripts(ALL_SCRIPTS)
@pytest.mark.parametrize(
    "space", [Box(-np.inf, np.inf, (1,)), Box(0, 5, (1,), int), MultiDiscrete([2, 2])], ids=str
)
def test_unsupported_action_space_is_rejected(script, space):
    assert_rejected(script, str(space), env=register_stub_env(script, action_space=space))


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(
    ("space", "obs", "expected_message"),
    [
        (Box(0, 1, (1,)), np.ones(2), "shape (1,), got (2,)"),
        (Discrete(1), -1, "Discrete(1), got -1"),
        (Discrete(1), 1, "Discrete(1), got 1"),
        (Tuple([Discrete(2), Discrete(3)]), (0, -1), "Discrete(3), got -1"),
        (Dict(key=Discrete(2)), {"other": 0}, "got {'other': 0}"),
    ],
)
def test_invalid_observation_error_names_space_and_value(script, space, obs, expected_message):
    env = register_stub_env(script, observation_space=space, observation_function=lambda t: obs)
    assert_rejected(script, expected_message, env=env)


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("WrongStepShape", "shape (1,), got (2,)"), ("SequenceObservation", "Sequence(")],
)
def test_invalid_known_env_is_rejected(script, name, expected_message):
    assert_rejected(script, expected_message, env=get_known_env_id(script, name))


@parametrize_scripts(EPISODIC_SCRIPTS)
@pytest.mark.parametrize(
    ("name", "method", "expected_message"),
    [
        ("step", lambda env, action: (np.ones(1), 0.0, False, {}), "5 values, got 4"),
        ("step", lambda env, action: (np.ones(1), np.ones(1), False, False, {}), "scalar"),
        ("reset", lambda env: np.ones(1), "reset must accept seed"),
        ("reset", lambda env, **options: np.ones(1), "reset must return (obs, info)"),
    ],
)
def test_env_that_violates_the_api_is_rejected(script, name, method, expected_message, monkeypatch):
    monkeypatch.setattr(StubEnv, name, method)
    assert_rejected(script, expected_message, env=register_stub_env(script))


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize("error_type", [ValueError, FileNotFoundError, ZeroDivisionError])
def test_bug_in_env_constructor_keeps_its_traceback(script, error_type):
    def make_env():
        raise error_type("the user's bug")

    env_id = f"Buggy{script}{error_type.__name__}-v0"
    gym.register(env_id, make_env)
    with pytest.raises(error_type, match="the user's bug") as error:
        run_main(script, "--env", env_id)
    assert error.traceback[-1].name == "make_env"


@parametrize_scripts(EPISODIC_SCRIPTS)
@pytest.mark.parametrize(
    ("module", "flags", "expected_message"),
    [
        ("wandb", {"track": True}, "--track needs the module wandb"),
        ("moviepy", {"capture_video": True}, "--capture-video needs the module moviepy"),
        ("pybullet_envs_gymnasium", {"env": "HopperBulletEnv-v0"}, "pybullet_envs_gymnasium"),
    ],
)
def test_missing_extra_is_named(script, module, flags, expected_message, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert_rejected(script, expected_message, **flags)
    assert_rejected(script, "pip install", **flags)


def test_checks_remain_under_python_optimization():
    train("dqn")
    result = run_subprocess("-O", ROOT / "algos/double_dqn.py", "--run-dir", "run")
    assert result.returncode == 1
    assert result.stderr == "run holds a run of dqn, not double_dqn; use that script\n"


def test_env_from_the_working_directory_gets_a_legal_directory_name():
    shutil.copy(ROOT / "tests/stub_envs.py", "mine.py")
    argv = build_argv("dqn", env="mine:stubs/KillAtStepCartPole-v1", run_dir=None)
    run_subprocess(ROOT / "algos/dqn.py", *argv, PYTHONPATH="")
    (directory,) = Path("runs").iterdir()
    assert directory.name.startswith("dqn-mine-stubs-KillAtStepCartPole-v1-1-")
    assert read_summary(directory)["global_step"] == 60
