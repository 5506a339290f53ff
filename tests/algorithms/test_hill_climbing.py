"""Hill climbing: its noise rule, its acceptance rule, and what its defaults learn."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, read_metrics, read_summary, run_main, train
from hill_climbing import Agent, Args, make_env, parse_args, select_action
from stub_envs import register_stub_env


def make_agent(args, **env_options):
    """Return an agent for four one-hot states and, by default, four actions."""
    options = {"observation_space": Discrete(4), "action_space": Discrete(4)} | env_options
    args.env = register_stub_env("hill_climbing", observation_function=lambda t: 0, **options)
    return Agent(make_env(args), args)


def record_noise_stds(agent, returns):
    noise_stds = []
    for episode_index, episode_return in enumerate(returns):
        agent.update(agent.sample_weights(episode_index), [episode_return])
        noise_stds.append(agent.noise_std)
    return noise_stds


def test_documented_command_gives_the_papers_rule():
    page = (ROOT / "docs/hill-climbing.md").read_text()
    flags = re.search(r"--noise-factor 2 .*", page)[0].split()
    assert " ".join(flags) in " ".join((ROOT / "benchmark.sh").read_text().split())
    agent = make_agent(parse_args(Args, flags))
    weights = agent.sample_weights(episode_index=0)
    assert (weights != agent.best_weights).all()
    agent.update(weights, [5])
    assert np.array_equal(agent.best_weights, weights)
    assert record_noise_stds(agent, [5, 1, 6, 6, 6]) == [0.0025, 0.005, 0.0025, 0.00125, 0.001]
    assert record_noise_stds(agent, [1] * 50)[-1] == 2
    assert agent.best_return == 6


def test_ties_increase_the_noise_below_the_reward_threshold():
    agent = make_agent(Args(noise_scale=0.25, noise_factor=2), threshold=5)
    noise_stds = record_noise_stds(agent, [0, 0, 3, 3, 3, 5, 5])
    assert noise_stds == [0.125, 0.25, 0.125, 0.25, 0.5, 0.25, 0.125]


@pytest.mark.parametrize(("space", "expected"), [(Discrete(1), 1), (Box(-1, 1, (1,)), 3)])
def test_best_weights_have_the_highest_discounted_return(space, expected):
    agent = make_agent(Args(gamma=0.5), action_space=space)
    agent.update(np.full((1, 4), 3.0), rewards=[1, 2, 4])
    agent.update(np.full((1, 4), -3.0), rewards=[0, 0, 8])
    assert agent.best_return == 3
    assert (agent.best_weights == expected).all()  # only Discrete actions allow normalization


def test_noise_has_zero_mean_and_cycles_through_features():
    agent = make_agent(Args())
    noise = np.array([agent.sample_weights(index) for index in range(400)]) - agent.best_weights
    assert np.array_equal(noise.any(axis=1), np.tile(np.eye(4), (100, 1)))
    assert noise[noise != 0].mean() == pytest.approx(0, abs=0.05)
    assert noise[noise != 0].std() == pytest.approx(0.5, abs=0.05)


def test_reevaluation_discards_a_lucky_return():
    agent = make_agent(Args(reevaluate_after=3))
    record_noise_stds(agent, [1e9, 5, 5, 5])
    lucky_weights = agent.best_weights
    record_noise_stds(agent, [2])
    assert agent.best_return == 2
    assert agent.best_weights == pytest.approx(lucky_weights)


def test_defaults_solve_a_task_with_random_returns():
    """In each of 100 steps, the reward is 1 if the action equals a random state."""
    success_count = 0
    for seed in range(1, 21):
        agent = make_agent(Args(seed=seed))
        for index, states in enumerate(np.random.default_rng(seed).integers(4, size=(100, 100))):
            weights = agent.sample_weights(index)
            agent.update(weights, (weights.argmax(axis=0)[states] == states).tolist())
        success_count += agent.best_weights.argmax(axis=0).tolist() == [0, 1, 2, 3]
    assert success_count >= 18


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
def test_defaults_solve_cartpole_and_stop():
    run_main("hill_climbing", "--env", "CartPole-v0", "--run-dir", "run")
    rows = read_metrics(required_key="charts/episodic_return")
    returns = [row["charts/episodic_return"] for row in rows]
    assert read_summary()["solved_episode"] == len(returns) < 1000
    assert np.mean(returns[-100:]) >= 195 > np.mean(returns[-101:-1])


def test_box_actions_are_rescaled_and_clipped():
    space = Box(np.float32([0, -10, 2]), np.float32([1, 30, 2]))
    weights = np.array([[7], [0.5], [-1]])
    assert select_action(weights, np.ones(1), space).tolist() == [1, 20, 2]


def test_long_episode_is_evaluated_whole_and_trained_within_the_budget():
    train("hill_climbing", env="known_answer_envs:LongEpisodeBox-v0")
    assert read_summary() == {"global_step": 60, "eval/return": 12_000, "solved_episode": None}
