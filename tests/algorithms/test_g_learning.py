"""G-learning, against values computed by hand."""

import math
from pathlib import Path

import numpy as np
import pytest
from g_learning import Agent, Args, Outcome, compute_beta, compute_free_energy, load_prior
from gymnasium.spaces import Discrete
from helpers import read_metrics, read_summary, train
from hypothesis import given
from hypothesis import strategies as st
from stub_envs import register_stub_env

BANDIT = "known_answer_envs:TwoArmedBandit-v0"


def make_agent(shape=(2, 2), **flags):
    args = Args(**flags)
    return Agent(load_prior(args.prior, shape), args)


@given(st.lists(st.tuples(st.floats(-1e4, 1e4), st.floats(1e-30, 1)), min_size=1, max_size=9))
def test_free_energy_ranges_from_prior_mean_to_minimum(costs_and_weights):
    costs, weights = np.transpose(costs_and_weights)
    prior = weights / weights.sum()
    for beta, expected in [(0, prior @ costs), (1e-20, prior @ costs), (1e20, min(costs))]:
        assert compute_free_energy(costs, prior, beta) == pytest.approx(expected, abs=1e-9)


def test_update_matches_analytic_value():
    agent = make_agent(shape=(2, 3), prior="0,1,3", omega=0.5)
    agent.table[:] = [[math.inf, 4, 0], [math.inf, 1, 2]]
    agent.visits[0, 1] = 3
    agent.update(0, 1, Outcome(cost=1, discount=0.5, next_state=1), beta=math.log(2))
    free_energy = math.log2(16 / 5)  # the partition is 1/4 * 1/2 + 3/4 * 1/4
    assert agent.table[0, 1] == pytest.approx(4 + (1 + 0.5 * free_energy - 4) / 2)


@pytest.mark.parametrize("scale", [2**-40, 1, 2**40])
def test_auto_beta_matches_analytic_value_at_any_cost_scale(scale):
    agent = make_agent(omega=1)
    for cost in (2, 6, 3):
        agent.update(0, 0, Outcome(cost * scale, discount=0.5, next_state=0), beta=1)
    mean_noise = scale * (4 / 2 + 3 / 3) / 2 / math.sqrt(2)
    assert compute_beta(None, None, step=4, noise=agent.noise) * mean_noise == pytest.approx(0.15)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"epsilon": 0}, [1 / 4, 3 / 4, 0, 0]),
        ({"epsilon": 1}, [1 / 3, 1 / 3, 1 / 3, 0]),
        ({"epsilon": 0, "exploration": "soft"}, [0.2, 0.6, 0.2, 0]),
    ],
)
def test_actions_follow_the_exploration_policy(flags, expected):
    agent = make_agent(shape=(1, 4), prior="1,3,2,0", **flags)
    agent.table[0, :3] = [1, 1, 2]
    actions = [agent.sample_action(0, beta=math.log(2)) for _ in range(3000)]
    assert np.bincount(actions, minlength=4) / 3000 == pytest.approx(expected, rel=0.1)


def test_fixed_beta_converges_to_the_fixed_point():
    env = register_stub_env("g_learning", reward_function=lambda t, action: -1.0 - action)
    policy = train("g_learning", env=env, beta=2, gamma=0.5, epsilon=1, total_timesteps=2000)
    free_energy = -math.log((math.exp(-2) + math.exp(-4)) / 2) / 2 / (1 - 0.5)
    assert policy["table"][0] == pytest.approx(np.add([1, 2], 0.5 * free_energy), abs=1e-3)
    assert policy["value"].tolist() == [policy["table"][0, 0]]
    assert policy["soft_policy"][0, 0] == pytest.approx(1 / (1 + math.exp(-2)), abs=1e-3)


def test_linear_schedule_is_logged():
    train("g_learning", k=0.5, eval_every=20)
    rows = read_metrics(required_key="charts/noise_scale")
    assert [1 / row["charts/noise_scale"] for row in rows] == pytest.approx([10, 20, 30])


@pytest.mark.parametrize(("terminate_at", "expected_value"), [(None, 2), (1, 1)])
def test_truncation_bootstraps_and_termination_does_not(terminate_at, expected_value):
    env = register_stub_env(
        "g_learning", max_episode_steps=1, action_space=Discrete(1), terminate_at=terminate_at
    )
    train("g_learning", env=env, total_timesteps=500, gamma=0.5)
    assert read_summary()["eval/q_true"] == expected_value
    assert read_summary()["eval/bias"] == pytest.approx(0, abs=0.01)


def test_return_comes_from_step_and_not_from_the_inherited_model():
    train("g_learning", env="known_answer_envs:ShapedLake-v0", total_timesteps=5000)
    assert read_summary()["eval/return"] == -5


@pytest.mark.parametrize("seed", range(6))
def test_soft_exploration_finds_the_better_arm(seed):
    train("g_learning", env=BANDIT, exploration="soft", total_timesteps=200, seed=seed)
    assert read_summary()["eval/return"] == 2


@pytest.mark.parametrize(("prior", "expected_return"), [("9,1", 0), ("1,9", 1), ("0,1", 1)])
def test_prior_breaks_ties_in_evaluation(prior, expected_return, capsys):
    rewards = iter([0.0])  # the one training step leaves the table at 0
    env = register_stub_env(
        "g_learning", terminate_at=1, reward_function=lambda t, action: next(rewards, action)
    )
    train("g_learning", env=env, prior=prior, total_timesteps=1)
    assert read_summary()["eval/return"] == expected_return
    assert "--prior only breaks ties" in capsys.readouterr().out


def test_evaluation_without_a_time_limit_ends():
    train("g_learning", env=register_stub_env("g_learning", None), eval_episodes=3)
    assert read_summary()["eval/return"] == 50_000


@pytest.mark.parametrize("prior", ["2, 4, 2", (1, 2, 1), "row.npy", Path("TABLE.CSV")])
def test_prior_accepts_equivalent_formats(prior):
    np.save("row.npy", [1, 2, 1])
    Path("TABLE.CSV").write_bytes("\ufeff0.25,0.5,0.25\r\n3,6,3\r\n".encode())
    assert make_agent(shape=(2, 3), prior=prior).prior.tolist() == [[0.25, 0.5, 0.25]] * 2


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("1,2,1\n1,,1\n", "'' to float64 at row 1, column 2"),
        ("0,1,,1\n1,1,,1\n", "'' to float64 at row 0, column 3"),
        ("right,stay,left\n1,2,1\n1,2,1\n", "'right'"),
        ("# right,stay,left\n1,2,1\n1,2,1\n", "'# right'"),
        ("0,1,2\n1,2,1\n1,2,1\n", r"no header or index column, got shape \(3, 3\)"),
        ("0,1,2,1\n1,1,2,1\n", r"no header or index column, got shape \(2, 4\)"),
        ("1,2,1\n0,0,0\n", "not all 0"),
        ("1,2,1\n1,-1,1\n", "finite weights >= 0"),
        ("1,2,1\n1,inf,1\n", "finite weights >= 0"),
    ],
)
def test_csv_prior_rejects_everything_but_weights(text, expected_message):
    Path("prior.csv").write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        load_prior("prior.csv", shape=(2, 3))
