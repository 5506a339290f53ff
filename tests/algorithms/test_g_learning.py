"""G-learning and its baselines, against values computed by hand."""

import json
import math
from pathlib import Path

import g_learning
import gymnasium as gym
import numpy as np
import pytest
from g_learning import (
    Args,
    GridTask,
    RunError,
    Transition,
    compute_beta,
    compute_free_energy,
    load_prior,
    sample_random_action,
    sample_soft_action,
)
from gymnasium.spaces import Discrete
from helpers import build_argv, get_exit_message, read_summary, run_main, train
from hypothesis import given
from hypothesis import strategies as st
from stub_envs import make_stub_env, register_stub_env

COST_AND_WEIGHT = st.tuples(st.floats(-1e4, 1e4), st.floats(1e-6, 1))
STATE_ROWS = st.lists(COST_AND_WEIGHT, min_size=1, max_size=9).map(np.transpose)
BETAS = st.floats(-99, 99).map(lambda exponent: 10**exponent)
UNIFORM_GRID = (np.arange(100) + 0.5) / 100  # stands in for uniform samples
BANDIT = "known_answer_envs:TwoArmedBandit-v0"


def compute_checked_free_energy(row, beta):
    costs, weights = row
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        return compute_free_energy(costs, weights / weights.sum(), beta)


@given(STATE_ROWS)
def test_free_energy_ranges_from_prior_mean_to_minimum(row):
    costs, weights = row
    expected_mean = np.average(costs, weights=weights)
    assert compute_checked_free_energy(row, 1e-20) == pytest.approx(expected_mean, abs=1e-9)
    assert compute_checked_free_energy(row, 1e20) == pytest.approx(costs.min(), abs=1e-9)


@given(STATE_ROWS, BETAS, BETAS)
def test_free_energy_decreases_with_beta(row, first_beta, second_beta):
    low_beta, high_beta = sorted([first_beta, second_beta])
    tolerance = 1e-7 * np.abs(row[0]).max() + 1e-12
    upper_bound = compute_checked_free_energy(row, low_beta) + tolerance
    assert compute_checked_free_energy(row, high_beta) <= upper_bound


def test_free_energy_and_soft_policy_match_analytic_values():
    costs = np.array([math.inf, 1.0, 2.0])
    prior = np.array([0, 0.25, 0.75])
    beta = math.log(2)
    # The partition is 1/4 * 1/2 + 3/4 * 1/4 = 5/16.
    assert compute_free_energy(costs, prior, beta) == pytest.approx(math.log2(16 / 5))
    assert compute_free_energy(costs, prior, 1e-100) == 1.75
    actions = [sample_soft_action(costs, prior, beta, uniform) for uniform in UNIFORM_GRID]
    assert np.bincount(actions).tolist() == [0, 40, 60]
    assert sample_soft_action(costs, prior, beta, uniform=0.0) == 1


def test_random_action_is_uniform_over_positive_prior():
    prior = np.array([0, 0.9, 0, 0.1, 0])
    actions = [sample_random_action(prior, uniform) for uniform in UNIFORM_GRID]
    assert np.bincount(actions, minlength=5).tolist() == [0, 50, 0, 50, 0]


def make_agent(shape=(2, 2), **flags):
    args = Args(**flags)
    config = g_learning.make_config(args, defaults={"k": "auto", "omega": 0.6, "epsilon": 0.5})
    return g_learning.make_agent(config, load_prior(args.prior, shape))


@pytest.mark.parametrize(
    ("flags", "expected_counts"),
    [
        ({"epsilon": 0}, [25, 75, 0]),  # the prior breaks the tie
        ({"exploration": "soft"}, [20, 60, 20]),  # 1 : 3 : 2 / 2
    ],
)
def test_select_action_follows_the_exploration_policy(flags, expected_counts):
    agent = make_agent(shape=(1, 3), prior="1,3,2", **flags)
    agent.tables[0, 0] = [1, 1, 2]
    actions = [
        g_learning.compiled_select_action(agent, 0, math.log(2), 0.25, uniform)
        for uniform in UNIFORM_GRID
    ]
    assert np.bincount(actions, minlength=3).tolist() == expected_counts


def train_on_transitions(agent, steps, table_samples=None):
    """Apply (action, cost, next state) steps from state 0, with a discount of 0.5."""
    state = 0
    for index, (action, cost, next_state) in enumerate(steps):
        transition = Transition(state, action, cost, 0.5, next_state)
        table_sample = table_samples[index] if table_samples else 0.0
        g_learning.compiled_update(agent, transition, compute_beta(agent, index + 1), table_sample)
        state = next_state
    return agent.tables[0]


# The first three steps fill in state 1. The fourth updates G(0, 1), which is still 0.
STEPS = [(0, 0.0, 1), (0, 2.0, 1), (1, 4.0, 0), (1, 1.0, 1)]
FIRST_PSI = -math.log((math.exp(-2) + 1) / 2)  # the soft value of state 1 after the second step
SECOND_PSI = -math.log((math.exp(-2) + math.exp(FIRST_PSI - 4)) / 2)


@pytest.mark.parametrize(
    ("flags", "next_value"),
    [
        ({"learner": "q"}, 2),
        ({"learner": "consistent"}, 2),
        ({"learner": "q-rho", "prior": "1,3"}, 0.25 * 2 + 0.75 * 4),
        ({"learner": "expected-sarsa", "epsilon": 0.2}, 0.8 * 2 + 0.2 * 3),
        ({"learner": "psi"}, SECOND_PSI),
        ({"k": 0.25}, -math.log((math.exp(-2) + math.exp(-4)) / 2)),  # beta = 0.25 * 4
        ({"beta": 2}, -math.log((math.exp(-4) + math.exp(-8)) / 2) / 2),
        ({"beta": 0}, 3),
        ({"k": 0}, 3),
    ],
)
def test_update_matches_analytic_value(flags, next_value):
    table = train_on_transitions(make_agent(**flags), STEPS)
    assert table[0, 1] == pytest.approx(1 + 0.5 * next_value)


@pytest.mark.parametrize(
    ("flags", "expected_cost"),
    [
        ({"learner": "q"}, 2 + 2**-0.6 * (6 - 2)),
        ({"learner": "q", "omega": 1}, 2 + (6 - 2) / 2),
        ({"learner": "consistent", "omega": 1}, 2 + (6 + 0.5 * 2 - 2) / 2),
    ],
)
def test_self_loop_update_uses_omega_and_consistent_operator(flags, expected_cost):
    table = train_on_transitions(make_agent(**flags), [(0, 2.0, 0), (0, 6.0, 0)])
    assert table[0, 0] == pytest.approx(expected_cost)


def test_double_q_selects_with_one_table_and_evaluates_with_the_other():
    steps = [(0, 2.0, 0), (1, 6.0, 0), (1, 1.0, 0)]
    table = train_on_transitions(make_agent(learner="double-q"), steps, [0.1, 0.9, 0.1])
    # A(0) = 2. B selects action 0, so B(1) = 6 + 2/2. A selects action 1, so A(1) = 1 + 7/2.
    assert table[0] == pytest.approx([2 / 2, (7 + 4.5) / 2])


@pytest.mark.parametrize("scale", [2**-40, 1, 2**40])
def test_auto_beta_matches_analytic_value_at_any_cost_scale(scale):
    agent = make_agent(omega=1)
    train_on_transitions(agent, [(0, 2.0 * scale, 0), (0, 6.0 * scale, 0), (0, 3.0 * scale, 0)])
    mean_noise = scale * (4 / 2 + 3 / 3) / 2 / math.sqrt(2)
    assert compute_beta(agent, step=4) * mean_noise == pytest.approx(0.15)


def test_fixed_beta_converges_to_the_fixed_point():
    env = register_stub_env("g_learning", reward_function=lambda t, action: -1.0 - action)
    policy = train("g_learning", env=env, beta=2, gamma=0.5, epsilon=1, total_timesteps=3000)
    free_energy = -math.log((math.exp(-2) + math.exp(-4)) / 2) / 2 / (1 - 0.5)
    assert policy["table"].ravel() == pytest.approx(np.add([1, 2], 0.5 * free_energy), abs=1e-3)
    assert policy["soft_policy"][0].item() == pytest.approx(1 / (1 + math.exp(-2)), abs=1e-3)
    assert read_summary()["charts/noise_scale"] == 0.5


def test_soft_exploration_acts_with_the_soft_greedy_policy():
    flags = {"exploration": "soft", "beta": math.log(2), "prior": "3,1"}
    policy = train("g_learning", env=BANDIT, total_timesteps=2000, **flags)
    assert policy["soft_policy"].ravel() == pytest.approx([0.6, 0.4])
    assert policy["visits"].ravel() / 2000 == pytest.approx([0.6, 0.4], abs=0.04)


def test_psi_value_is_the_free_energy_at_beta_one():
    policy = train("g_learning", env=BANDIT, learner="psi", prior="3,1")
    expected = -math.log(np.dot([0.75, 0.25], np.exp(-policy["table"].ravel())))
    assert policy["value"].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", [{}, {"beta": 0}, {"exploration": "soft"}, {"learner": "psi"}, {"learner": "q-rho"}]
)
@pytest.mark.parametrize(("prior", "allowed_action"), [("1,0", 0), ("0,1", 1)])
def test_policy_never_takes_an_action_with_zero_prior(flags, prior, allowed_action, capsys):
    recorded_actions = []
    env = register_stub_env(
        "g_learning",
        reward_function=lambda t, action: -1.0 if action == allowed_action else 1.0,
        recorded_actions=recorded_actions,
    )
    policy = train("g_learning", env=env, prior=prior, **flags)
    run_main("g_learning", "--evaluate", "run")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"eval/return": -5}
    assert set(np.ravel(recorded_actions)) == {allowed_action}
    assert policy["table"].argmin(axis=0).item() == allowed_action


def test_prior_under_auto_beta_breaks_ties_and_explains_its_limit(capsys):
    for prior, expected_visits in [("1e9,1", [1, 0]), ("1,1e9", [0, 1])]:
        flags = {"prior": prior, "epsilon": 0, "total_timesteps": 1, "run_dir": None}
        assert (
            train("g_learning", env=BANDIT, **flags)["visits"].ravel().tolist() == expected_visits
        )
        assert "--k auto measured no noise" in capsys.readouterr().out
    train("g_learning", env="gridworld", k="auto", prior=[*range(1, 10)], total_timesteps=500)
    assert "no noise" not in capsys.readouterr().out


def test_gridworld_model_has_the_documented_slip_probabilities():
    model = GridTask(Args(), cost_seed=0).model
    expected = np.zeros(64)
    expected[[41, 48, 50, 57]] = 0.15
    expected[[40, 56, 58]] = 0.05
    expected[49] = 0.25  # no slip, or a slip into the wall in cell 42
    assert model.transitions[48, 5] == pytest.approx(expected)  # action 5 moves right, to cell 49


def test_gridworld_samples_converge_to_the_model_values():
    flags = {"total_timesteps": 10**6, "eval_every": 10**6}
    train("g_learning", env="gridworld", learner="q", costs="fixed", **flags)
    assert read_summary()["eval/abs_error"] < 0.02 * abs(read_summary()["eval/q_true"])


def test_gridworld_g_learning_is_less_optimistic_than_q_learning():
    flags = {"env": "gridworld", "runs": 10, "gamma": 0.95, "total_timesteps": 10_000}
    train("g_learning", learner="g", run_dir="g", **flags)
    train("g_learning", learner="q", run_dir="q", **flags)
    assert 0 < read_summary("g")["eval/bias"] < 8
    assert read_summary("q")["eval/bias"] > 18


def test_gridworld_is_independent_of_eval_every():
    flags = {"env": "gridworld", "runs": 2, "total_timesteps": 12_000, "run_dir": None}
    first = train("g_learning", eval_every=12_000, **flags)
    second = train("g_learning", eval_every=1234, **flags)
    assert np.array_equal(first["table"], second["table"])
    assert not np.array_equal(first["visits"][:, 0], first["visits"][:, 1])


def test_gridworld_evaluation_keeps_the_training_costs_under_another_seed(capsys):
    train("g_learning", env="gridworld", seed=3)
    run_main("g_learning", "--evaluate", "run", "--seed", "4")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]).items() <= read_summary().items()


def test_cliff_model_matches_analytic_values():
    model = GridTask(Args(env="cliff"), cost_seed=0).model
    assert model.optimal_values[0, 36] == pytest.approx((1 - 0.95**12) / 0.05)  # the 13th is free
    assert model.is_reachable.sum() == 37
    always_right = np.full((1, 48), 2)
    assert model.compute_expected_returns(always_right, time_limit=7) == [-35]


def test_cliff_defaults_reach_the_goal_and_count_falls():
    policy = g_learning.train(Args(env="cliff", runs=20, eval_every=250_000, run_dir="run"))
    summary = read_summary()
    assert summary["eval/return"] == -12
    visits = policy["visits"]
    falls = np.mean(visits[3, :, 25:35].sum(axis=1) + visits[2, :, 36])
    arrivals = visits[3, :, 35].mean()
    assert summary["eval/falls"] == falls
    assert summary["eval/exploration_cost"] == pytest.approx(250_000 + 4 * falls - arrivals)


def make_env_with_model():
    """Action 0 costs 1 and stays, listed in two halves. Action 1 costs 3 and terminates."""
    env = make_stub_env(
        "g_learning",
        observation_space=Discrete(2, start=5),
        observation_function=lambda t: 5,
        action_space=Discrete(2, start=-1),
    )
    outcomes = {-1: [(0.5, 5, -1, False)] * 2, 0: [(1.0, 6, -3, True)]}
    env.P = {5: outcomes, 6: outcomes}
    return gym.wrappers.TimeLimit(env, max_episode_steps=7)


def test_model_metrics_match_analytic_values():
    table = np.array([[[9.0, 0], [1.0, 0]], [[1.5, 0], [9.0, 0]]])  # run 0 terminates; run 1 stays
    policy = {"table": table, "value": table.min(axis=0), "visits": table}
    with g_learning.open_task(Args(gamma=0.5, runs=2), make_env_with_model) as task:
        metrics = g_learning.evaluate_policy(policy, task)
    expected = {
        "eval/return": (-3 - 7) / 2,
        "eval/return_std": 4 / math.sqrt(2),
        "eval/q_true": -2,
        "eval/q_predicted": -1.25,
        "eval/bias": 0.75,
        "eval/abs_error": 0.75,
        "eval/regret": (1 + 0) / 2,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_model_is_ignored_behind_a_wrapper_that_changes_rewards():
    def make_wrapped_env():
        return gym.wrappers.TransformReward(make_env_with_model(), lambda reward: 2 * reward)

    train("g_learning", make_wrapped_env, eval_episodes=None)
    assert read_summary()["eval/return"] == 14
    assert "eval/regret" not in read_summary()


def test_overflowing_values_stop_the_run():
    env = register_stub_env("g_learning", reward_function=lambda t, action: 1.7e308)
    with pytest.raises(RunError, match="at step 60, the mean value must be finite"):
        train("g_learning", env=env)
    assert not Path("run/policy.npz").exists()


@pytest.mark.parametrize(
    "prior", ["2,4,2", "1, 2, 1", "[1;2;1]", "row.npy", Path("table.npy"), (1, 2, 1), "row.csv"]
)
def test_prior_accepts_equivalent_formats(prior):
    np.save("row.npy", [1, 2, 1])
    np.save("table.npy", [[1, 2, 1], [3, 6, 3]])
    Path("row.csv").write_text("left,stay,right\n1,2,1\n")
    assert load_prior(Args(prior=prior).prior, (2, 3)).tolist() == [[0.25, 0.5, 0.25]] * 2


@pytest.mark.parametrize(
    "text",
    [
        "0.25,0.5,0.25\n0,1,3",
        "\ufeff0.25,0.5,0.25\r\n0,1,3\r\n",
        "sep=;\n0,25;0,5;0,25\n0;1;3\n",
        "0.25\t0.5\t0.25\n0\t1\t3\n",
        '"0,25","0,5","0,25"\n0,1,3\n',
        "25%,50%,25%\n0%,25%,0.75\n",
        "My prior,,,\n,,,\nleft,stay,right,\n0.25,0.5,0.25,\n0,1,3,\n,,,\n",
        "state,left,stay,right\nstart,1,2,1\ngoal,0,1,3\n",
        ",0,1,2\n0,1,2,1\n1,0,1,3\n",
    ],
)
def test_csv_prior_accepts_spreadsheet_formats(text):
    Path("PRIOR.CSV").write_bytes(text.encode())
    assert load_prior("PRIOR.CSV", (2, 3)).tolist() == [[0.25, 0.5, 0.25], [0, 0.25, 0.75]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "shape"),
        ("1,2,1\n1,2,1\n1,2,1\n", r"shape \(3, 3\)"),
        ("1,2,1\n1,,1\n", "state 1 has the row"),
        ("1,2,1\n1,x,1\n", "state 1 has the row"),
        ("1,1,2,1\n0,1,2,1\n", "state 0 has the row"),
        ('"1,000",2,1\n1,2,1\n', "thousands or decimals"),
        ("1.000;0,5;1\n1;2;1\n", "thousands or decimals"),
        ("1,2,1\n0,0,0\n", "state 1 needs finite weights"),
    ],
)
def test_csv_prior_rejects_malformed_tables(text, expected_message):
    Path("prior.csv").write_text(text)
    with pytest.raises(RunError, match=expected_message):
        load_prior("prior.csv", (2, 3))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"prior": "1,2"}, "shape (1, 2)); specify 4 weights"),
        ({"prior": "1,-2,1,1"}, "finite weights >= 0"),
        ({"prior": "1,nan,1,1"}, "finite weights >= 0"),
        ({"prior": "absent.npy"}, "absent.npy"),
        ({"prior": "1,1,1,1", "learner": "q"}, "--prior needs --learner g or psi or q-rho, got q"),
        ({"k": 1, "learner": "q"}, "--k needs --learner g"),
        ({"beta": 1, "learner": "psi"}, "--beta needs --learner g"),
        ({"exploration": "soft", "learner": "q"}, "--exploration needs --learner g"),
        ({"beta": 1, "k": "auto"}, "both set beta"),
        ({"costs": "fixed"}, "--costs needs --env gridworld"),
        ({"k": "nan"}, "--k"),
        ({"omega": 2}, "--omega"),
        ({"gamma": 1}, "--gamma"),
        ({"runs": "1e9"}, "--runs: Input should be less than or equal to 100000"),
        ({"env": "CartPole-v1"}, "dqn.py"),
    ],
)
def test_invalid_args_are_rejected(flags, expected_message):
    assert expected_message in get_exit_message("g_learning", *build_argv("g_learning", **flags))
    assert not Path("run").exists()


def test_tables_beyond_memory_are_rejected():
    env = register_stub_env("g_learning", observation_space=Discrete(10**12))
    with pytest.raises(RunError, match="needs 300000 GB"):
        train("g_learning", env=env)
