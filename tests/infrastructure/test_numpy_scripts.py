"""The two NumPy scripts in someone else's project: envs, run directories and the command line."""

import importlib
import random
import re
from pathlib import Path
from unittest import mock

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
import wandb
from gymnasium.spaces import Discrete
from helpers import (
    NUMPY_SCRIPTS,
    ROOT,
    build_argv,
    copy_stored_run,
    get_exit_message,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_results,
    read_summary,
    run_main,
    snapshot_directory,
    train,
)
from migrate_numpy import convert_numpy_run
from stub_envs import make_stub_env

for_both_scripts = parametrize_scripts(NUMPY_SCRIPTS)
STORED_RUNS = [
    f"{path.parent.name}/{path.name}"
    for script in NUMPY_SCRIPTS
    for path in sorted(ROOT.glob(f"tests/data/0.[68].0/{script}-*"))
]


def make_factory(script, **overrides):
    return lambda: gym.wrappers.TimeLimit(make_stub_env(script, **overrides), max_episode_steps=4)


def test_shared_code_is_identical():
    sources = [(ROOT / f"algos/{script}.py").read_text() for script in NUMPY_SCRIPTS]
    for pattern in (r"ACCEPTS_1E6 =.*?\nSteps", r"RUN_FORMAT =.*?\n\n", r"class UsageError.*"):
        assert len({re.search(pattern, source, re.DOTALL)[0] for source in sources}) == 1


@for_both_scripts
def test_factory_run_logs_its_episodes_and_rejects_the_command_line(script):
    spaces = {"observation_space": Discrete(2, start=5), "action_space": Discrete(3, start=-1)}
    tensors = {
        "observation_function": lambda t: np.array(6),
        "reward_function": lambda t, action: torch.ones(1),
    }
    train(script, make_factory(script, **spaces, **tensors))
    rows = read_metrics(required_key="charts/episodic_return")
    assert [row["charts/episodic_return"] for row in rows] == [4] * 15
    assert read_summary()["eval/return"] == 4
    assert read_config()["args"]["env"] == "StubEnv"
    assert "has env_fn True, got False" in get_exit_message(script, *build_argv(script))


@for_both_scripts
def test_zero_eval_episodes_needs_one_env(script):
    env_fn = mock.Mock(side_effect=make_factory(script))
    train(script, env_fn, eval_episodes=0)
    assert env_fn.call_count == 1
    assert read_metrics()[-1] == {"global_step": 60}


def test_factory_that_returns_one_instance_is_rejected():
    with pytest.raises(ValueError, match="env_fn must return a new env"):
        train("g_learning", mock.Mock(return_value=make_stub_env("g_learning")))


@for_both_scripts
@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_normalizing_wrapper_is_rejected(script, wrapper):
    env = getattr(gym.wrappers, wrapper)(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match=wrapper):
        train(script, lambda: gym.wrappers.RecordEpisodeStatistics(env))


@pytest.mark.parametrize(
    ("script", "overrides", "expected_message"),
    [
        ("hill_climbing", {"reward_function": lambda t, _: np.nan if t == 2 else 1}, "got nan"),
        ("g_learning", {"reward_function": lambda t, _: np.nan if t == 2 else 1}, "got nan"),
        ("g_learning", {"observation_function": lambda t: -(t == 2)}, r"Discrete\(2\), got -1"),
        ("g_learning", {"observation_function": lambda t: t}, r"Discrete\(2\), got 2"),
    ],
)
def test_invalid_step_is_rejected(script, overrides, expected_message):
    defaults = {"observation_space": Discrete(2), "observation_function": lambda t: 0}
    with pytest.raises(ValueError, match=expected_message):
        train(script, make_factory(script, **defaults | overrides))


def test_nan_observation_within_an_episode_is_rejected():
    observations = np.array([[0], [np.nan], [0], [0], [0]])
    env_fn = make_factory("hill_climbing", observation_function=lambda t: observations[t])
    with pytest.raises(ValueError, match="observation must be finite"):
        train("hill_climbing", env_fn)


@for_both_scripts
def test_global_generators_are_seeded_and_restored(script):
    env_fn = make_factory(script, reward_function=lambda t, _: np.random.randn() + random.random())
    samples = set()
    for index, seed in enumerate([0, 0, 1]):
        flags = {"eval_every": 7 + index} if script == "g_learning" else {}
        train(script, env_fn, seed=seed, run_dir=str(index), **flags)
        samples |= {np.random.uniform(), random.random()}
    assert len(samples) == 6
    assert read_results("0")[0] == read_results("1")[0] != read_results("2")[0]


@for_both_scripts
def test_run_restarts_until_finished_and_is_then_only_loaded(script):
    policy = train(script, run_dir="uninterrupted")
    with mock.patch("numpy.savez", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        train(script)
    with filelock.FileLock("run/.lock"):
        assert "run/.lock" in get_exit_message(script, *build_argv(script))
    train(script)
    assert read_results("run") == read_results("uninterrupted")

    snapshot = snapshot_directory()
    np.testing.assert_equal(train(script, exp_name="other", track=True), policy)
    assert "has seed 1, got 5" in get_exit_message(script, *build_argv(script, seed=5))
    assert "holds no run" in get_exit_message(script, *build_argv(script, run_dir="."))
    assert snapshot_directory() == snapshot


@for_both_scripts
def test_command_line_accepts_a_float_step_count_and_a_boolean_value(script):
    run_main(script, *build_argv(script, total_timesteps="1e2", track="FALSE"))
    assert read_summary()["global_step"] == 100


def test_tracking_sends_videos_and_leaves_the_callers_run_open():
    with wandb.init() as caller_run, mock.patch.object(wandb.Run, "log", autospec=True) as log:
        train("hill_climbing", track=True, capture_video=True)
        assert wandb.run is caller_run
    wandb_runs, rows = zip(*(call.args for call in log.call_args_list), strict=True)
    assert caller_run not in wandb_runs
    assert len(rows) == len(read_metrics()) + 1
    assert isinstance(rows[-2]["rl-video-episode-0"], wandb.Video)


@pytest.mark.parametrize("name", STORED_RUNS)
def test_stored_run_migrates_and_then_loads_or_restarts(name):
    copy_stored_run(name)
    old_config = read_config()
    old_arrays = dict(np.load("run/policy.npz"))
    assert "migrate.py" in get_exit_message(old_config["script"], "--run-dir=run")
    for filename, content in convert_numpy_run(old_config, Path("run"))[1].items():
        Path("run", filename).write_bytes(content)  # as a killed migration leaves it
    run_main("migrate", "run")

    config = read_config()
    is_grid = old_config["args"]["env"] in ("gridworld", "cliff")
    assert config["algorithm"] == ("compare_tabular" if is_grid else old_config["script"])
    arrays = dict(np.load("run/policy.npz"))
    for key, old_array in old_arrays.items():
        if config["algorithm"] == "g_learning":
            runs = old_array if key == "value" else old_array.transpose(1, 2, 0)
            assert np.array_equal(arrays.get(f"all_runs_{key}", runs[:1]), runs)
            old_array = runs[0]
        assert np.array_equal(arrays[key], old_array)

    module = importlib.import_module(config["script"])
    flags = {key: config["args"][key] for key in module.Args.__annotations__}
    snapshot = snapshot_directory()
    module.train(module.Args(**flags | {"run_dir": "run"}))
    assert read_summary()["global_step"] == 600
    assert (snapshot_directory() != snapshot) == name.endswith("interrupted")


@for_both_scripts
def test_format_3_run_loads_without_migration(script):
    copy_stored_run(f"0.9.0/{script}-finished")
    snapshot = snapshot_directory()
    train(script, total_timesteps=600)
    assert snapshot_directory() == snapshot


def test_stored_baseline_is_not_loaded_as_g_learning():
    config = read_config(ROOT / "tests/data/0.8.0/g_learning-frozenlake")
    config["args"]["learner"] = "q"
    config, files, changes = convert_numpy_run(config, Path("run"))
    assert (config["algorithm"], config["args"]["learner"], files) == ("compare_tabular", "q", {})
    assert "cannot restart" in changes[0]
