"""Faults between an algorithm and its env: termination, time limits, aliasing and spaces."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import (
    REPRESENTATIVE_SCRIPTS,
    TORCH_SCRIPTS,
    get_known_env_id,
    load_replay,
    parametrize_scripts,
    read_summary,
    train,
)
from stub_envs import make_stub_env, register_stub_env


def train_to_convergence(script, step_count, **env_options):
    flags = {"target_network_frequency": 5, "train_frequency": 1}
    if script in ("ddpg", "td3"):
        flags = {"tau": 0.5}
    env = register_stub_env(script, **env_options)
    train(script, env=env, total_timesteps=step_count, learning_rate=0.02, **flags)
    return read_summary()


@parametrize_scripts(TORCH_SCRIPTS)
def test_truncation_bootstraps_target_and_bias_estimate(script):
    summary = train_to_convergence(script, step_count=450, max_episode_steps=5)
    assert summary["eval/return"] == 5
    assert summary["eval/q_predicted"] == pytest.approx(10, abs=0.3)
    assert summary["eval/q_true"] == pytest.approx(10)
    assert summary["eval/bias"] == summary["eval/q_predicted"] - summary["eval/q_true"]


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_termination_at_the_time_limit_does_not_bootstrap(script):
    summary = train_to_convergence(script, step_count=150, max_episode_steps=1, terminate_at=1)
    assert summary["eval/q_predicted"] == pytest.approx(1, abs=0.05)
    assert summary["eval/q_true"] == 1


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    ("env_options", "gamma", "expected"),
    [
        ({"terminate_at": 3}, 0.5, (1.75 + 1.5 + 1) / 3),
        ({"terminate_at": 3}, 1.0, 2),
        ({}, 0.0, 1),
        ({}, 1.0, 3),
        # The rewards 1, 2, 3, 4 continue at 3.5: the returns are 3.6875, 5.375, 6.75 and 7.5.
        ({"max_episode_steps": 4, "reward_function": lambda t, action: t}, 0.5, 23.3125 / 4),
    ],
)
def test_monte_carlo_return_matches_analytic_value(script, env_options, gamma, expected):
    train(script, env=register_stub_env(script, **env_options), gamma=gamma, total_timesteps=1)
    assert read_summary()["eval/q_true"] == pytest.approx(expected)


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_evaluation_stays_within_the_time_limit(script):
    actions = []
    train(script, env=register_stub_env(script, recorded_actions=actions), eval_episodes=2)
    assert len(actions) == 60 + 2 * 5
    train(script, env=get_known_env_id(script, "FiniteData"), run_dir="finite")
    assert read_summary("finite")["eval/return"] < 0


def test_evaluation_scores_a_long_episode_whole():
    train("dqn", env=get_known_env_id("dqn", "LongEpisode"), total_timesteps=1)
    assert read_summary()["eval/return"] == 12_000


def test_evaluation_ends_without_a_time_limit(monkeypatch):
    monkeypatch.setattr("dqn.MAX_EVAL_STEPS", 300)
    actions = []
    env = register_stub_env("dqn", max_episode_steps=None, recorded_actions=actions)
    train("dqn", env=env, total_timesteps=1, eval_episodes=5)
    assert (read_summary()["eval/return"], len(actions)) == (300, 301)


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_replay_buffer_wraps_and_copies_the_envs_arrays(script):
    shared_obs = np.zeros(1, np.float32)
    actions = []

    def write_obs(t):
        shared_obs[0] = t
        return shared_obs

    def overwrite_action(t, action):
        if script == "td3":
            action[:] = 7
        return 1.0

    env = register_stub_env(
        script,
        max_episode_steps=3,
        observation_function=write_obs,
        reward_function=overwrite_action,
        recorded_actions=actions,
    )
    train(script, env=env, buffer_size=4, total_timesteps=32)
    assert load_replay()[:, [0, 3]].tolist() == [[1, 2], [2, 3], [0, 1], [1, 2]]
    assert load_replay()[:, 1] == pytest.approx(np.ravel(actions[28:32]), abs=1e-6)


@parametrize_scripts(["dqn", "hill_climbing", "g_learning"])
def test_discrete_spaces_may_start_anywhere(script):
    actions = []
    env = register_stub_env(
        script,
        max_episode_steps=4,
        action_space=Discrete(3, start=-1),
        observation_space=Discrete(2, start=5),
        observation_function=lambda t: 5 + t % 2,
        reward_function=lambda t, action: float(action == (-1) ** t),
        recorded_actions=actions,
    )
    flags = {"learning_rate": 0.01} if script == "dqn" else {}
    train(script, env=env, total_timesteps=800, gamma=0.1, **flags)
    assert set(np.ravel(actions)) == {-1, 0, 1}
    assert read_summary()["eval/return"] == 4


@parametrize_scripts([*REPRESENTATIVE_SCRIPTS, "hill_climbing"])
@pytest.mark.parametrize(
    ("space", "obs_dim"),
    [
        (Tuple([Discrete(3), Discrete(2)]), 5),
        (Dict(position=Box(0, 1, (2,), np.float64), key=Discrete(2)), 4),
        (Box(0, 255, (3, 4), np.uint8), 12),
    ],
)
def test_observations_are_flattened(script, space, obs_dim):
    env = register_stub_env(
        script, observation_space=space, observation_function=lambda t: space.sample()
    )
    agent = train(script, env=env)
    assert (agent if script == "hill_climbing" else agent.normalizer.obs_mean).shape[-1] == obs_dim


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize("container", [torch.tensor, np.array, list])
@pytest.mark.filterwarnings("ignore")  # Gymnasium's checker expects arrays and floats
def test_observations_and_rewards_may_have_any_container(script, container):
    options = {"observation_function": lambda t: container([float(t)])}
    options["reward_function"] = lambda t, action: container([2.0])
    train(script, env=register_stub_env(script, **options))
    assert load_replay()[1, [0, 2, 3]].tolist() == [1, 2, 2]
    assert read_summary()["eval/return"] == 10


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_act_flattens_its_observation_and_rejects_another_size(script):
    options = {"observation_space": Discrete(3), "observation_function": lambda t: t % 3}
    agent = train(script, env=register_stub_env(script, **options))
    for obs in np.eye(3):
        assert agent.act(obs[:, None]) == agent.act(obs)
    with pytest.raises(ValueError, match="size 1"):
        agent.act(2)


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
)
def test_wrapper_with_unsaved_statistics_is_rejected(script, wrapper):
    with pytest.raises(ValueError, match=wrapper.__name__):
        train(script, lambda: gym.wrappers.TimeLimit(wrapper(make_stub_env(script)), 5))


def test_replay_capacity_is_limited_by_total_timesteps():
    space = Box(0, 255, (84, 84, 4), np.uint8)
    options = {"observation_space": space, "observation_function": lambda t: space.low}
    train("dqn", env=register_stub_env("dqn", **options), buffer_size=10**9)
    assert len(load_replay()) == 60


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(("stop_when_solved", "expected_step"), [(True, 125), (False, 130)])
def test_solved_episode_uses_the_mean_of_100_episodes(script, stop_when_solved, expected_step):
    rewards = itertools.chain([0.0] * 30, itertools.repeat(1.0))
    env = register_stub_env(
        script, threshold=0.9, terminate_at=1, reward_function=lambda t, action: next(rewards)
    )
    train(
        script,
        env=env,
        total_timesteps=130,
        eval_every=25,
        eval_episodes=0,
        stop_when_solved=stop_when_solved,
    )
    assert read_summary()["solved_episode"] == 120
    assert read_summary()["global_step"] == expected_step


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_stop_when_solved_waits_for_a_policy_that_solves_the_env(script):
    eval_rewards = iter([1.0, 0.0, 1.0])  # at steps 60, 120 and 180
    reward_functions = itertools.cycle(
        [lambda t, action: 1.0, lambda t, action: next(eval_rewards)]
    )

    def make_env():
        env = make_stub_env(script, terminate_at=1, reward_function=next(reward_functions))
        env.spec = gym.envs.registration.EnvSpec("Solvable-v0", reward_threshold=0.9)
        return env

    flags = {"total_timesteps": 400, "eval_every": 60, "stop_when_solved": True}
    train(script, make_env, **flags)
    Path("run/summary.json").unlink()  # as after a kill that follows the last checkpoint
    train(script, make_env, **flags)
    assert read_summary()["solved_episode"] == 100
    assert read_summary()["global_step"] == 180
