"""Hill climbing: its noise rule, its acceptance rule, and what its defaults learn."""

import itertools
import re

import gymnasium as gym
import hill_climbing
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from helpers import ROOT, read_metrics, read_summary, run_main, train
from hill_climbing import Agent, Args, adapt_noise_std, compute_discounted_return
from stub_envs import register_stub_env


class IdentityEnv(gym.Env):
    """The reward is 1 if the action equals the random state. The optimal return is 100."""

    observation_space = Discrete(4)
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states = self.np_random.integers(4, size=101).tolist()
        return self.states[-1], {}

    def step(self, action):
        reward = float(action == self.states.pop())
        return self.states[-1], reward, False, len(self.states) == 1, {}


def make_agent(is_discrete=False, **flags):
    return Agent(obs_dim=3, action_dim=2, args=Args(**flags), is_discrete=is_discrete)


def record_noise_stds(agent, returns, **options):
    noise_stds = []
    for episode_return in returns:
        agent.update([episode_return], **options)
        noise_stds.append(agent.noise_std)
    return noise_stds


def test_discounted_return_matches_analytic_value():
    assert compute_discounted_return([1.0, 2.0, 4.0], gamma=0.5) == 3


@pytest.mark.parametrize(
    ("noise_std", "is_success", "expected"),
    [(1, True, 0.25), (0.2, True, 0.1), (0.2, False, 0.8), (1, False, 3)],
)
def test_noise_rule_scales_the_std_within_its_bounds(noise_std, is_success, expected):
    args = Args(noise_factor=4, noise_min=0.1, noise_max=3)
    assert adapt_noise_std(noise_std, args, is_success=is_success) == expected


def test_documented_command_gives_the_papers_rule():
    page = (ROOT / "docs/hill-climbing.md").read_text()
    command = re.search(r"^python algos/hill_climbing.py (.*--noise-factor 2.*)", page, re.M)
    args = hill_climbing.parse_args(command[1].split())
    agent = Agent(obs_dim=3, action_dim=2, args=args, is_discrete=True)
    first_weights = agent.weights
    assert record_noise_stds(agent, [5]) == [0.005]
    assert np.array_equal(agent.best_weights, first_weights)
    assert (agent.weights != first_weights).all()
    assert record_noise_stds(agent, [5, 1, 6, 6, 6]) == [0.0025, 0.005, 0.0025, 0.00125, 0.001]
    assert not args.antithetic
    assert record_noise_stds(agent, [1] * 50)[-1] == 2
    assert agent.best_return == 6


def test_ties_increase_the_noise_below_the_reward_threshold():
    agent = make_agent(noise_scale=0.25, noise_factor=2)
    noise_stds = record_noise_stds(agent, [0, 0, 3, 3, 3, 5, 5], reward_threshold=5)
    assert noise_stds == [0.125, 0.25, 0.125, 0.25, 0.5, 0.25, 0.125]


@pytest.mark.parametrize("seed", range(5))
def test_defaults_leave_the_plateaus_of_a_deterministic_env(seed):
    agent = Agent(obs_dim=4, action_dim=4, args=Args(seed=seed), is_discrete=True)
    for _ in range(300):
        agent.update([np.sum(agent.weights.argmax(axis=0) == [0, 1, 2, 3])])
    assert agent.best_return == 4


@pytest.mark.parametrize(("gamma", "best_index"), [(0.5, 0), (1.0, 1)])
def test_best_weights_have_the_highest_discounted_return(gamma, best_index):
    agent = make_agent(gamma=gamma)
    candidates = []
    for rewards in ([2, 0], [0, 3], [0, 0], [0, 0]):
        candidates.append(agent.weights.copy())
        agent.update(rewards)
    assert np.array_equal(agent.best_weights, candidates[best_index])


def test_noise_is_zero_mean_antithetic_and_cycles_through_features():
    agent = make_agent(noise_factor=1, reevaluate_after=0)
    perturbations = []
    for episode_return in [1] + [0] * 1199:
        agent.update([episode_return])
        perturbations.append(agent.weights - agent.best_weights)
    noise = np.array(perturbations[::2])
    assert np.array(perturbations[1::2]) == pytest.approx(-noise)
    assert np.array_equal(noise.any(axis=1), np.tile(np.eye(3), (200, 1)))
    assert noise[noise != 0].mean() == pytest.approx(0, abs=0.05)
    assert noise[noise != 0].std() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("is_discrete", "expected"), [(True, 1), (False, 3)])
def test_weights_are_normalized_only_for_discrete_actions(is_discrete, expected):
    agent = make_agent(is_discrete)
    agent.weights = np.full((2, 3), 3.0)
    agent.update([1.0])
    assert (agent.best_weights == expected).all()


def test_reevaluation_discards_a_lucky_return():
    agent = make_agent(reevaluate_after=3)
    lucky_weights = agent.weights
    record_noise_stds(agent, [1e9, 5, 5])
    assert not np.array_equal(agent.weights, lucky_weights)
    record_noise_stds(agent, [5])
    for episode_return in (1, 3):
        assert np.array_equal(agent.weights, lucky_weights)
        agent.update([episode_return])
    assert agent.best_return == 2


@pytest.mark.parametrize(("returns", "best_return"), [([1], 2), ([3, 0], 2), ([5, 1], 3)])
def test_candidate_is_judged_on_its_mean_return(returns, best_return):
    agent = make_agent(reevaluate_after=2)
    record_noise_stds(agent, [9, 0, 0, 2, 2])  # candidates now need two episodes
    candidate = agent.weights
    for episode_return in returns:
        assert agent.weights is candidate
        agent.update([episode_return])
    assert agent.weights is not candidate
    assert agent.best_return == best_return


def test_defaults_solve_an_env_with_random_returns():
    # The agent steps the env directly, which is faster than `train`.
    env = IdentityEnv()
    one_hot = np.eye(4)
    success_count = 0
    for seed in range(1, 21):
        agent = Agent(obs_dim=4, action_dim=4, args=Args(seed=seed), is_discrete=True)
        env.reset(seed=seed)
        for _ in range(100):
            state, _ = env.reset()
            rewards = []
            for _ in range(100):
                state, reward, *_ = env.step(agent.act(one_hot[state]).argmax())
                rewards.append(reward)
            agent.update(rewards)
        success_count += agent.best_weights.argmax(axis=0).tolist() == [0, 1, 2, 3]
    assert success_count >= 18


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
def test_defaults_solve_cartpole_and_stop():
    run_main("hill_climbing", "--env", "CartPole-v0", "--run-dir", "run")
    rows = read_metrics(required_key="charts/episodic_return")
    returns = [row["charts/episodic_return"] for row in rows]
    assert read_summary()["solved_episode"] == len(returns) < 1000
    assert np.mean(returns[-100:]) >= 195
    assert read_summary()["eval/return"] >= 195


def test_run_continues_if_the_saved_policy_does_not_solve_the_env():
    rewards = itertools.chain([1.0] * 100, itertools.repeat(0.0))  # evaluation receives the zeros
    env = register_stub_env(
        "hill_climbing", threshold=1, terminate_at=1, reward_function=lambda t, _: next(rewards)
    )
    train("hill_climbing", env=env, total_timesteps=130)
    assert read_summary()["solved_episode"] == 100
    assert read_summary()["global_step"] == 130
