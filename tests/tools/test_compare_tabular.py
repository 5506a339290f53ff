"""The poster's learners and envs, against values computed by hand and stored runs."""

import math

import numpy as np
import pytest
from compare_tabular import Args, resolve_settings, train
from g_learning import Outcome, load_prior
from helpers import ROOT, read_config, read_summary
from noiserl_tabular import learners
from noiserl_tabular.grids import COST_MODELS, Model, build_cliff, build_gridworld

FREE_ENERGY = -math.log((math.exp(-2) + math.exp(-4)) / 2)  # of the costs 2 and 4, at beta 1


def make_agent(**flags):
    args = Args(**flags)
    return learners.build_agent(resolve_settings(args), load_prior(args.prior, shape=(2, 2)))


@pytest.mark.parametrize(
    ("flags", "next_state", "td_error"),
    [
        ({"learner": "g"}, 1, 1 + 0.5 * FREE_ENERGY - 4),
        ({"learner": "q"}, 0, 1 + 0.5 * 2 - 4),
        ({"learner": "psi"}, 1, 1 + 0.5 * FREE_ENERGY - FREE_ENERGY),
        ({"learner": "consistent"}, 0, 1 + 0.5 * 4 - 4),
        ({"learner": "consistent"}, 1, 1 + 0.5 * 2 - 4),
        ({"learner": "q-rho", "prior": "1,3"}, 1, 1 + 0.5 * 3.5 - 4),
        ({"learner": "expected-sarsa", "epsilon": 0.2}, 1, 1 + 0.5 * (0.8 * 2 + 0.2 * 3) - 4),
    ],
)
def test_update_matches_analytic_value(flags, next_state, td_error):
    agent = make_agent(**flags)
    agent.table[:] = [2, 4]
    step = learners.Step(0, 1, Outcome(1, 0.5, next_state), alpha=0.25, beta=1, uniform_sample=0)
    learners.LEARNERS[flags["learner"]](agent, step)
    assert agent.table[0, 1] == pytest.approx(4 + 0.25 * td_error)


def test_double_q_selects_with_one_table_and_evaluates_with_the_other():
    agent = make_agent(learner="double-q")
    for action, cost, uniform_sample in [(0, 2, 0.1), (1, 6, 0.9), (1, 1, 0.1)]:
        step = learners.Step(0, action, Outcome(cost, 0.5, 0), 0, 0, uniform_sample)
        learners.update_double_q(agent, step)
    # A(0) = 2. B selects action 0, so B(1) = 6 + 2/2. A selects action 1, so A(1) = 1 + 7/2.
    assert agent.table[0] == pytest.approx([2 / 2, (7 + 4.5) / 2])


def test_gridworld_has_the_documented_slip_probabilities():
    model = Model(build_gridworld(COST_MODELS["fixed"], run_count=1, seed=0), gamma=0.95)
    expected = np.zeros(64)
    expected[[41, 48, 50, 57]] = 0.15
    expected[[40, 56, 58]] = 0.05
    expected[49] = 0.25  # no slip, or a slip into the wall in cell 42
    assert model.transitions[48, 5] == pytest.approx(expected)  # action 5 moves right, to cell 49


def test_cliff_model_matches_analytic_values():
    model = Model(build_cliff(run_count=1), gamma=0.95)
    assert model.optimal_values[0, 36] == pytest.approx((1 - 0.95**12) / 0.05)  # the 13th is free
    assert model.is_reachable.sum() == 37
    always_right = np.full((1, 48), 2)
    assert model.compute_returns(always_right, time_limit=7) == [-35]
    assert model.compute_policy_values(always_right)[0, 36] == pytest.approx(5 / 0.05)


@pytest.mark.parametrize("name", ["g_learning-finished", "g_learning-cliff"])
def test_stored_run_is_reproduced(name):
    directory = ROOT / "tests/data/0.8.0" / name
    flags = read_config(directory)["args"]
    flags = {name: flags[name] for name in ("env", "runs", "learner", "total_timesteps")}
    policy = train(Args(run_dir="run", **flags))
    assert read_summary() | {"solved_episode": None} == pytest.approx(read_summary(directory))
    for array_name, array in np.load(directory / "policy.npz").items():
        assert policy[array_name] == pytest.approx(array)
    assert read_config()["script"] == read_config()["algorithm"] == "compare_tabular"


def test_g_learning_is_less_optimistic_than_q_learning():
    for learner in ("g", "q"):
        train(Args(learner=learner, runs=10, total_timesteps=10_000, run_dir=learner))
    assert 0 < read_summary("g")["eval/bias"] < 8
    assert read_summary("q")["eval/bias"] > 18


def test_soft_exploration_at_beta_0_acts_with_the_prior():
    flags = {"env": "cliff", "exploration": "soft", "beta": 0, "total_timesteps": 5000}
    visits = train(Args(prior="1,0,3,0", **flags))["visits"]
    assert visits.sum(axis=(1, 2)) / 5000 == pytest.approx([0.25, 0, 0.75, 0], rel=0.1)


@pytest.mark.parametrize("flags", [{"k": 1, "learner": "q"}, {"costs": "fixed", "env": "cliff"}])
def test_flag_without_effect_is_rejected(flags):
    with pytest.raises(ValueError, match=r"--\w+ needs --"):
        Args(**flags)
