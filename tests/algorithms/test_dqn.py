"""The mathematics of DQN and Double DQN."""

import copy
import importlib
import math

import numpy as np
import pytest
import torch
from helpers import (
    DQN_SCRIPTS,
    StubNetwork,
    make_agent,
    make_batch,
    parametrize_scripts,
    read_metrics,
    train,
)
from stub_envs import register_stub_env


@pytest.mark.parametrize(
    ("script", "expected_target"), [("dqn", 1 + 8 / 2), ("double_dqn", 1 + 4 / 2)]
)
def test_target_and_loss_match_analytic_values(script, expected_target, monkeypatch):
    agent = make_agent(script, output_dim=3)
    agent.q = StubNetwork(lambda obs: torch.tensor([[9.0, 1, 2], [1, 2, 3]]))
    agent.target_q = StubNetwork(lambda obs: torch.tensor([[4.0, 8, 6], [7, 7, 7]]))
    monkeypatch.setattr(f"{script}.minimize", lambda loss, optimizer: None)
    batch = make_batch(script, action=[1, 2], reward=[1, 2], terminated=[0, 1])
    assert agent.compute_td_target(batch).tolist() == [[expected_target], [2]]
    metrics = agent.update(batch)
    assert metrics["losses/td_loss"] == ((1 - expected_target) ** 2 + (3 - 2) ** 2) / 2
    assert metrics["losses/q_values"] == 2
    assert agent.predict_values(batch.obs).tolist() == [9, 3]
    assert agent(batch.obs).tolist() == [0, 2]


@parametrize_scripts(DQN_SCRIPTS)
@pytest.mark.parametrize("count", [2, 5, 20])
def test_target_bias_matches_thrun_and_schwartz(script, count):
    """Actions are worth 0, with uniform errors in [-2, 2]. Only DQN's target is biased."""
    agent = make_agent(script, output_dim=count)
    agent.q = agent.target_q = StubNetwork(lambda obs: 4 * torch.rand(len(obs), count) - 2)
    expected = 0.5 * 2 * (count - 1) / (count + 1) if script == "dqn" else 0
    td_target = agent.compute_td_target(make_batch(script, obs=torch.zeros(100_000)))
    assert td_target.mean() == pytest.approx(expected, abs=0.01)


@parametrize_scripts(DQN_SCRIPTS)
def test_update_changes_only_the_online_network(script):
    agent = make_agent(script, output_dim=2)
    original = copy.deepcopy(agent)
    agent.update(make_batch(script, reward=[1, 2]))
    assert not agent.q[-1].bias.equal(original.q[-1].bias)
    assert agent.target_q[-1].bias.equal(original.q[-1].bias)


@parametrize_scripts(DQN_SCRIPTS)
def test_epsilon_matches_the_papers_table(script):
    env = register_stub_env(script, terminate_at=1)
    train(script, env=env, total_timesteps=250, epsilon_episodes=100)
    rows = read_metrics(required_key="charts/epsilon")
    logged = {row["global_step"] - 1: row["charts/epsilon"] for row in rows}
    expected = {20: 0.802, 21: 0.7921, 98: 0.0298, 99: 0.0199, 100: 0.01, 119: 0.01}
    assert {episode: logged[episode] for episode in expected} == pytest.approx(expected)


@parametrize_scripts(DQN_SCRIPTS)
def test_epsilon_reaches_its_floor_by_half_of_an_endless_episode(script):
    actions = []
    env = register_stub_env(
        script,
        max_episode_steps=None,
        recorded_actions=actions,
        reward_function=lambda t, action: float(action),
    )
    train(script, env=env, total_timesteps=1000, epsilon_min=0, gamma=0, eval_episodes=0)
    assert 0 in actions[200:300]
    assert set(np.ravel(actions[500:])) == {1}


@parametrize_scripts(DQN_SCRIPTS)
def test_epsilon_is_the_probability_of_a_random_action(script):
    agent = make_agent(script, output_dim=3)
    agent.q = StubNetwork(lambda obs: torch.tensor([[0.0, 1, 0]]))
    noise = importlib.import_module(script).EpsilonGreedy(agent)
    actions = [noise.sample_action(np.zeros(1), epsilon=0.3) for _ in range(4000)]
    assert np.bincount(actions) / 4000 == pytest.approx([0.1, 0.8, 0.1], abs=0.02)


@parametrize_scripts(DQN_SCRIPTS)
def test_target_update_is_independent_of_train_frequency(script, monkeypatch):
    copy_steps = []
    actions = []
    monkeypatch.setattr(
        f"{script}.QNetwork.load_state_dict", lambda *_: copy_steps.append(len(actions))
    )
    flags = {"env": register_stub_env(script, recorded_actions=actions), "total_timesteps": 1100}
    train(script, train_frequency=10, target_network_frequency=501, **flags)
    assert copy_steps == [501, 1002]


@pytest.mark.parametrize(("script", "initial_scale"), [("dqn", 2e-3), ("double_dqn", 5.0)])
def test_parameter_noise_converges_to_the_kl_of_epsilon_greedy(script, initial_scale):
    module = importlib.import_module(script)
    agent = make_agent(script, output_dim=3, batch_size=32)
    buffer = module.ReplayBuffer(obs_dim=1, action_dim=1, args=agent.args)
    observations = torch.randn(49, 1)  # at this count, each action adapts the scale
    for obs in observations.numpy():
        buffer.add(obs, action=0, reward=0, next_obs=obs, terminated=False)
    noise = module.ParameterNoise(agent, buffer)
    noise.scale = initial_scale
    noise.reset()
    for _ in range(700):
        noise.sample_action(obs, epsilon=0.1)
    policy = torch.distributions.Categorical(logits=agent.q(observations))
    divergences = []
    for _ in range(200):
        noise.reset()
        perturbed_policy = torch.distributions.Categorical(logits=noise.q(observations))
        divergences.append(
            torch.distributions.kl_divergence(policy, perturbed_policy).mean().item()
        )
    assert np.median(divergences) == pytest.approx(-math.log(1 - 0.1 + 0.1 / 3), rel=0.3)


def test_double_dqn_overestimates_less_under_the_defaults():
    """Every true value is 0, so the predicted value is the bias."""
    flags = {"env": "noisy_actions:NoisyActions32-v0", "gamma": 0.9, "eval_episodes": 1}
    flags |= {"total_timesteps": 5_000, "eval_every": 1_000}
    bias = {}
    for script in DQN_SCRIPTS:
        module = importlib.import_module(script)
        module.train(module.Args(run_dir=script, **flags))
        rows = read_metrics(script, required_key="eval/q_predicted")
        bias[script] = np.mean([row["eval/q_predicted"] for row in rows])
    assert 0 < bias["double_dqn"] < 0.85 * bias["dqn"]
