"""The mathematics of DDPG and TD3."""

import copy
import importlib
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    StubNetwork,
    load_weights,
    make_agent,
    make_batch,
    parametrize_scripts,
    read_metrics,
    read_summary,
    train,
)
from stub_envs import register_stub_env

TRANSITIONS = {
    "obs": [1, 1, 1],
    "action": [1, 1, 1],
    "reward": [1, 2, 3],
    "next_obs": [0.2, -1, 0.6],
    "terminated": [0, 0, 1],
}
BATCH = make_batch("td3", **TRANSITIONS)
HALVING_ACTOR = StubNetwork(lambda obs: (obs / 2).atanh())


def make_linear_critic(obs_weight, action_weight, bias=0.0):
    return StubNetwork(lambda obs, action: obs_weight * obs + action_weight * action + bias)


def set_critics(agent, *critics):
    agent.critic = critics[0]
    agent.critics = torch.nn.ModuleList(critics)


def test_ddpg_target_and_loss_match_analytic_values(monkeypatch):
    agent = make_agent("ddpg")
    agent.actor = agent.target_actor = HALVING_ACTOR
    agent.critic = make_linear_critic(1, 3)
    agent.target_critic = make_linear_critic(10, 4)
    # a' = 0.1, -0.5, 0.3 and Q' = 2.4, -12, 7.2
    assert agent.compute_td_target(BATCH).flatten().tolist() == pytest.approx([2.2, -4, 3])
    monkeypatch.setattr("ddpg.minimize", lambda loss, optimizer: None)
    metrics = agent.update(BATCH)
    assert metrics["losses/qf1_loss"].item() == pytest.approx((1.8**2 + 8**2 + 1) / 3)
    assert metrics["losses/qf1_values"].item() == 4
    assert metrics["losses/actor_loss"].item() == pytest.approx(-2.5)


def test_td3_target_takes_the_minimum_in_each_row(monkeypatch):
    agent = make_agent("td3", policy_noise=0)
    agent.actor = agent.target_actor = HALVING_ACTOR
    set_critics(agent, make_linear_critic(1, 3), make_linear_critic(0, 0))
    target_critics = [make_linear_critic(10, 4), make_linear_critic(0, 0, bias=1)]
    agent.target_critics = torch.nn.ModuleList(target_critics)
    assert agent.compute_td_target(BATCH).flatten().tolist() == pytest.approx([1.5, -4, 3])
    monkeypatch.setattr("td3.minimize", lambda loss, optimizer: None)
    squared_errors = np.square([2.5, 8, 1, 1.5, 4, 3])
    assert agent.update([BATCH])["losses/qf_loss"].item() == pytest.approx(squared_errors.mean())


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
@pytest.mark.parametrize(
    ("preactivation", "expected_penalty"), [(0.5, 0), (-2.0, 0), (3.0, 0.5), (-4.0, 2)]
)
def test_actor_loss_penalizes_only_saturation(script, preactivation, expected_penalty):
    agent = make_agent(script, saturation_cost=0.5)
    agent.actor = StubNetwork(lambda obs: preactivation * obs)
    set_critics(agent, make_linear_critic(1, 3))
    expected_value = 1 + 3 * math.tanh(preactivation)
    assert agent.predict_values(BATCH.obs).mean().item() == pytest.approx(expected_value)
    actor_loss = agent.compute_actor_loss(BATCH.obs).item()
    assert actor_loss == pytest.approx(expected_penalty - expected_value)


def test_actor_maximizes_the_first_critic():
    agent = make_agent("td3")
    set_critics(agent, *(make_linear_critic(0, 0, bias) for bias in (6, 2, 7)))
    assert agent.compute_actor_loss(BATCH.obs).item() == pytest.approx(-6)


@pytest.mark.parametrize(("action", "low", "high"), [(0.0, -0.5, 0.5), (0.9, 0.4, 1.0)])
def test_smoothing_noise_differs_by_row_and_is_clipped_twice(action, low, high):
    agent = make_agent("td3", policy_noise=0.2)
    agent.target_actor = StubNetwork(lambda obs: obs + math.atanh(action))
    agent.target_critics = torch.nn.ModuleList([make_linear_critic(0, 2)])  # y equals a'
    next_action = agent.compute_td_target(make_batch("td3", obs=torch.zeros(20_000)))
    assert [next_action.min().item(), next_action.max().item()] == pytest.approx([low, high])
    assert next_action.quantile(0.1587).item() == pytest.approx(action - 0.2, abs=0.01)


def test_policy_updates_are_delayed():
    agent = train("td3", policy_frequency=3, learning_starts=31, total_timesteps=60)
    assert agent.optimizers["critic"].state_dict()["state"][0]["step"] == 30
    assert agent.optimizers["actor"].state_dict()["state"][0]["step"] == 10


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
def test_update_moves_the_targets_by_tau(script):
    agent = make_agent(script, tau=0.25)
    original = copy.deepcopy(agent)
    agent.update([BATCH, BATCH] if script == "td3" else BATCH)
    initial = dict(original.named_parameters())
    updated = dict(agent.named_parameters())
    for name in (name for name in initial if not name.startswith("target_")):
        assert not updated[name].equal(initial[name])
        expected = 0.75 * initial[name] + 0.25 * updated[name]
        torch.testing.assert_close(updated[f"target_{name}"], expected)


def test_td3_without_its_three_changes_equals_ddpg():
    train("ddpg", run_dir="ddpg")
    train("td3", critics=1, policy_noise=0, policy_frequency=1, noise="ou")
    assert load_weights() == load_weights("ddpg")


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
@pytest.mark.parametrize("layer_norm", [True, False])
def test_layer_norm_bounds_outputs_far_from_the_data(script, layer_norm):
    critic_agent = make_agent(script, layer_norm=layer_norm, normalize=False)
    assert (critic_agent.predict_values(torch.tensor([[1e5]])).abs() < 10) == layer_norm
    actor_agent = make_agent(script, actor_norm=layer_norm, normalize=False)
    assert (abs(actor_agent.act(np.array([1e5]))) < 0.9) == layer_norm


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
def test_constant_noise_scale_is_logged_after_the_warmup(script):
    train(script, env=register_stub_env(script), learning_starts=20, expl_noise=0.02)
    rows = read_metrics(required_key="charts/noise_scale")
    assert rows[0]["global_step"] == 25
    assert {row["charts/noise_scale"] for row in rows} == {0.02}


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
@pytest.mark.parametrize(("noise_type", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_action_noise_has_the_stated_std_and_correlation(script, noise_type, correlation):
    agent = make_agent(script, output_dim=100, noise=noise_type, expl_noise=0.1)
    agent.actor = StubNetwork(lambda obs: torch.zeros(1, 100))
    noise = importlib.import_module(script).ActionNoise(agent)
    noise.reset()
    samples = np.array([noise.sample_action(np.zeros(1)) for _ in range(1000)])
    assert (samples.mean(), samples.std()) == pytest.approx((0, 0.1), abs=0.003)
    lagged_correlation = np.corrcoef(samples[1:].ravel(), samples[:-1].ravel())[0, 1]
    assert lagged_correlation == pytest.approx(correlation, abs=0.01)
    noise.reset()
    assert abs(np.corrcoef(samples[-1], noise.sample_action(np.zeros(1)))[0, 1]) < 0.3


@parametrize_scripts(ACTOR_CRITIC_SCRIPTS)
def test_expl_noise_is_a_fraction_of_the_half_range(script, monkeypatch):
    module = importlib.import_module(script)
    monkeypatch.setattr(module.Actor, "forward", lambda actor, obs: torch.zeros(len(obs), 3))
    monkeypatch.setattr(module.Agent, "update", lambda agent, batch: {})
    actions = []
    env = register_stub_env(script, action_space=Box(10, 14, (3,)), recorded_actions=actions)
    train(script, env=env, noise="gaussian", expl_noise=0.02, total_timesteps=3020, eval_episodes=0)
    assert np.mean(actions[20:], axis=0) == pytest.approx([12] * 3, abs=0.003)
    assert np.std(actions[20:], axis=0) == pytest.approx([0.04] * 3, abs=0.002)
    assert np.corrcoef(np.transpose(actions[20:])) == pytest.approx(np.eye(3), abs=0.06)


@pytest.mark.parametrize(("script", "initial_scale"), [("td3", 1e-3), ("ddpg", 2.0)])
def test_parameter_noise_converges_to_the_action_std(script, initial_scale):
    module = importlib.import_module(script)
    agent = make_agent(script, output_dim=2, batch_size=32, expl_noise=0.1)
    buffer = module.ReplayBuffer(obs_dim=1, action_dim=2, args=agent.args)
    observations = torch.randn(49, 1).numpy()  # at this count, each action adapts the scale
    for obs in observations:
        buffer.add(obs, np.zeros(2), reward=0, next_obs=obs, terminated=False)
    noise = module.ParameterNoise(agent, buffer)
    noise.scale = initial_scale
    noise.reset()
    for _ in range(600):
        noise.sample_action(obs)
    buffer.insert_count = 0
    distances = []
    for _ in range(100):
        noise.reset()
        changes = [noise.sample_action(obs) - agent.act(obs) for obs in observations[:8]]
        distances.append(np.sqrt(np.mean(np.square(changes))))
    assert np.median(distances) == pytest.approx(0.1, rel=0.25)
    assert np.array_equal(noise.sample_action(obs), noise.sample_action(obs))


@parametrize_scripts(["td3", "hill_climbing"])
@pytest.mark.parametrize(
    "box",
    [
        Box(np.float32([0, -10]), np.float32([1, 30])),
        Box(-0.4, 0.4, (2, 3), np.float64),
        Box(np.float32([2, -1]), np.float32([2, 1])),
    ],
    ids=["asymmetric", "matrix", "zero_width"],
)
def test_training_finds_the_optimum_of_any_box(script, box):
    optimum = box.low + 0.7 * (box.high - box.low)
    width = np.maximum(box.high - box.low, 1e-9)

    def compute_reward(t, action):
        return -np.mean(np.square((action - optimum) / width))

    flags = {"learning_starts": 250, "learning_rate": 0.01, "hidden": 32}
    if script == "hill_climbing":
        flags = {"noise_min": 0.01, "noise_scale": 0.1, "noise_max": 0.1}
    env = register_stub_env(
        script, action_space=box, reward_function=compute_reward, terminate_at=1
    )
    train(script, env=env, total_timesteps=500, **flags)
    assert read_summary()["eval/return"] > -0.01  # the center of the box returns -0.02 or -0.04
