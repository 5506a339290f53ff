"""Faults between an algorithm and its env: termination, time limits, aliasing and spaces."""

import importlib
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    DQN_SCRIPTS,
    EPISODIC_SCRIPTS,
    TORCH_SCRIPTS,
    load_replay,
    parametrize_scripts,
    read_metrics,
    read_summary,
    train,
)
from stub_envs import make_stub_env, register_stub_env

DISCRETE_SCRIPTS = [*DQN_SCRIPTS, "hill_climbing", "g_learning"]


def train_to_convergence(script, **env_options):
    flags = {"target_network_frequency": 5, "train_frequency": 1}
    if script in ACTOR_CRITIC_SCRIPTS:
        flags = {"tau": 0.5}
    env = register_stub_env(script, **env_options)
    train(script, env=env, total_timesteps=700, learning_rate=0.02, **flags)
    return read_summary()


@parametrize_scripts(TORCH_SCRIPTS)
def test_truncation_bootstraps_target_and_bias_estimate(script):
    summary = train_to_convergence(script, max_episode_steps=5)
    assert summary["eval/return"] == 5
    assert summary["eval/q_predicted"] == pytest.approx(10, abs=0.3)
    assert summary["eval/q_true"] == pytest.approx(10, rel=0.01)
    assert summary["eval/bias"] == summary["eval/q_predicted"] - summary["eval/q_true"]


@parametrize_scripts(["td3", "dqn"])
def test_termination_at_the_time_limit_does_not_bootstrap(script):
    summary = train_to_convergence(script, max_episode_steps=1, terminate_at=1)
    assert summary["eval/q_predicted"] == pytest.approx(1, abs=0.05)
    assert summary["eval/q_true"] == 1


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(
    ("env_options", "gamma", "expected"),
    [
        ({"terminate_at": 3}, 0.5, (1.75 + 1.5 + 1) / 3),
        ({"terminate_at": 3}, 1.0, 2),
        ({}, 0.0, 1),
        ({"max_episode_steps": None, "truncate_at": 8}, 0.5, 2 - (0.5**7 + 0.5**6) / 2),
        ({"max_episode_steps": None, "truncate_at": 8}, 0.9, None),
        ({}, 1.0, None),
    ],
)
def test_monte_carlo_return_matches_analytic_value(script, env_options, gamma, expected):
    train(script, env=register_stub_env(script, **env_options), gamma=gamma, total_timesteps=1)
    assert read_summary()["eval/q_true"] == pytest.approx(expected)
    assert (read_summary()["eval/bias"] is None) == (expected is None)


@parametrize_scripts(TORCH_SCRIPTS)
def test_factory_time_limit_counts_as_truncation(script):
    def make_env():
        return gym.wrappers.TimeLimit(make_stub_env(script), max_episode_steps=8)

    train(script, make_env, gamma=0.5, total_timesteps=1)
    assert read_summary()["eval/return"] == 8
    assert read_summary()["eval/q_true"] == pytest.approx(2 - (0.5**7 + 0.5**6) / 2)


@parametrize_scripts(TORCH_SCRIPTS)
def test_replay_buffer_wraps_and_copies_the_envs_arrays(script):
    shared_obs = np.zeros(1, np.float32)
    actions = []

    def write_obs(t):
        shared_obs[0] = t
        return shared_obs

    def overwrite_action(t, action):
        if script in ACTOR_CRITIC_SCRIPTS:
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


@parametrize_scripts(DISCRETE_SCRIPTS)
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
    flags = {"learning_rate": 0.01} if script in DQN_SCRIPTS else {}
    train(script, env=env, total_timesteps=800, gamma=0.1, **flags)
    assert set(np.ravel(actions)) == {-1, 0, 1}
    assert read_summary()["eval/return"] == 4


@parametrize_scripts(EPISODIC_SCRIPTS)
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
    assert (agent if script == "hill_climbing" else agent.obs_mean).shape[-1] == obs_dim


@parametrize_scripts(["dqn", "hill_climbing", "g_learning"])
def test_evaluation_ends_without_a_time_limit(script):
    train(script, env=register_stub_env(script, max_episode_steps=None), total_timesteps=1)
    assert read_summary()["eval/return"] == 10_000


@parametrize_scripts(TORCH_SCRIPTS)
def test_replay_capacity_is_limited_by_total_timesteps_and_memory(script):
    space = Box(0, 255, (84, 84, 4), np.uint8)
    env = register_stub_env(
        script, observation_space=space, observation_function=lambda t: space.low
    )
    with pytest.raises(ValueError, match="lower --buffer-size"):
        train(script, env=env, buffer_size=10**8, total_timesteps=10**8)
    assert not Path("run").exists()
    module = importlib.import_module(script)
    buffer = module.ReplayBuffer(obs_dim=1, action_dim=1, args=module.Args(total_timesteps=30))
    assert len(buffer.storage) == 30


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(("stop_when_solved", "expected_step"), [(True, 120), (False, 130)])
def test_solved_episode_uses_the_mean_of_100_episodes(script, stop_when_solved, expected_step):
    rewards = itertools.chain([0.0] * 30, itertools.repeat(1.0))
    env = register_stub_env(
        script, threshold=0.9, terminate_at=1, reward_function=lambda t, action: next(rewards)
    )
    train(script, env=env, total_timesteps=130, stop_when_solved=stop_when_solved)
    assert read_summary()["solved_episode"] == 120
    assert read_summary()["global_step"] == expected_step
    assert "eval/return" in read_metrics()[-1]


@parametrize_scripts(TORCH_SCRIPTS)
def test_stop_when_solved_waits_for_a_policy_that_solves_the_env(script):
    # The evaluation at step 100 fails. The one at step 110 passes, but not its 100 test episodes.
    eval_rewards = itertools.chain([0.0, 1.0], [0.0] * 100, itertools.repeat(1.0))
    reward_functions = iter([lambda t, action: 1.0, lambda t, action: next(eval_rewards)])

    def make_env():
        env = make_stub_env(script, terminate_at=1, reward_function=next(reward_functions))
        env.spec = gym.envs.registration.EnvSpec("Solvable-v0", reward_threshold=0.9)
        return env

    train(script, make_env, total_timesteps=400, eval_every=110, stop_when_solved=True)
    assert read_summary()["solved_episode"] == 100
    assert read_summary()["global_step"] == 220
