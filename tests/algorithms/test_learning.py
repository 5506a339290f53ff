"""What the PyTorch scripts learn: the expected return, whatever the units."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    REPRESENTATIVE_SCRIPTS,
    TORCH_SCRIPTS,
    get_known_env_id,
    load_replay,
    make_agent,
    parametrize_scripts,
    read_metrics,
    read_summary,
    train,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from known_answer_envs import RareEvent, Slider
from stub_envs import register_stub_env

EXPONENTS = st.integers(-14, 14)


def train_known_env(script, name, env_fn=None, **overrides):
    flags = {"hidden": 32, "batch_size": 64, "learning_starts": 60, "gamma": 0.8}
    flags |= {"total_timesteps": 800, "eval_episodes": 10, "env": get_known_env_id(script, name)}
    if script == "dqn":
        flags |= {"total_timesteps": 1400, "train_frequency": 1, "target_network_frequency": 50}
    return train(script, env_fn, **flags | overrides)


class DelayedFeatureEnv(Slider):
    """Has a constant feature. Another feature and the reward are 0 until step start_step."""

    def __init__(self, script, start_step, obs_scales=1.0, reward_scale=1.0):
        super().__init__(discrete=script not in ACTOR_CRITIC_SCRIPTS, reward_scale=reward_scale)
        self.observation_space = Box(-np.inf, np.inf, (3,), np.float64)
        self.obs_scales = np.array(obs_scales)
        self.remaining_steps = start_step

    def get_obs(self):
        has_started = self.remaining_steps <= 0
        return self.obs_scales * [self.np_random.normal(), 0.3, has_started * self.position]

    def step(self, action):
        self.remaining_steps -= 1
        obs, reward, _, _, info = super().step(action)
        return obs, reward * (self.remaining_steps <= 0), False, self.step_count == 20, info


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@settings(max_examples=2)
@example(obs_exponents=[14, -14, -14], reward_exponent=-14, start_step=60, use_param_noise=True)
@example(obs_exponents=[-14, 14, 14], reward_exponent=14, start_step=0, use_param_noise=False)
@given(
    obs_exponents=st.lists(EXPONENTS, min_size=3, max_size=3),
    reward_exponent=EXPONENTS,
    start_step=st.sampled_from([0, 60]),
    use_param_noise=st.booleans(),
)
def test_actions_do_not_depend_on_units(
    script, obs_exponents, reward_exponent, start_step, use_param_noise
):
    def train_in_units(obs_scales, reward_scale):
        flags = {"total_timesteps": 80, "run_dir": None, "gamma": 0.5}
        flags |= {"noise": "param"} if use_param_noise else {}
        train(
            script, lambda: DelayedFeatureEnv(script, start_step, obs_scales, reward_scale), **flags
        )
        directory = max(Path("runs").iterdir())  # the names end in the start time
        return load_replay(directory)[:, 3].tolist(), read_summary(directory)["eval/q_predicted"]

    expected_actions, expected_value = train_in_units(1.0, 1.0)
    actions, value = train_in_units(2.0 ** np.array(obs_exponents), 2.0**reward_exponent)
    assert actions == expected_actions
    assert value == expected_value * 2.0**reward_exponent != 0


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_late_feature_and_late_reward_are_learned(script):
    envs = (DelayedFeatureEnv(script, start_step, 1e-4, 1e-4) for start_step in (100, 0))
    train_known_env(script, "Slider", envs.__next__)
    assert read_summary()["eval/return"] / 1e-4 > -4  # standing still returns -10


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_small_observations_are_learned(script):
    """With the test of units above, this covers Slider and its small and large rewards too."""
    flags = {"learning_starts": 1000, "total_timesteps": 3000, "gamma": 0.99}
    if script == "dqn":
        flags = {}
    train_known_env(script, "SmallObs", eval_episodes=5, **flags)
    assert read_summary()["eval/return"] > (-1 if script == "td3" else -2.5)


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
@pytest.mark.parametrize(
    ("name", "return_per_stake", "min_return"), [("RareLoss", -2, -0.3), ("RareWin", 2, 1)]
)
def test_policy_follows_the_mean_of_rare_outcomes(script, name, return_per_stake, min_return):
    """The optimal returns are 0 and 2. A critic that fits the median gets -2 and 0."""
    flags = {"learning_starts": 1000, "total_timesteps": 1400, "batch_size": 256}
    if script == "td3":
        flags |= {"batch_size": 512, "learning_rate": 0.01}
    agent = train_known_env(script, name, **flags)
    actions = agent(torch.linspace(-1, 1, 100)[:, None])
    stakes = (actions + 1) / 2 if script == "td3" else actions / 2
    assert return_per_stake * stakes.mean() > min_return


def train_on_rare_event(name, monkeypatch):
    monkeypatch.setattr(RareEvent, "instance_count", 0)
    train_known_env("dqn", name, learning_starts=40, total_timesteps=1000, eval_every=200)
    return read_metrics(required_key="eval/return")


def test_one_outlier_observation_does_not_erase_its_feature(monkeypatch):
    assert train_on_rare_event("Outlier", monkeypatch)[-1]["eval/return"] > -2.5


def test_one_large_reward_does_not_rescale_the_predicted_values(monkeypatch):
    rows = train_on_rare_event("Bonus", monkeypatch)
    assert max(abs(row["eval/q_predicted"]) for row in rows) < 2.5


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_reward_far_above_the_first_ones_is_learned(script):
    flags = {"noise": "ou", "expl_noise": 0.5} if script == "td3" else {}
    train_known_env(script, "LateGoal", learning_starts=40, gamma=0.99, **flags)
    assert torch.load("run/policy.pt")["normalizer.reward_scale"] < 2e-5
    assert read_summary()["eval/return"] > 0.99


def fit_normalizer(agent, observations, rewards):
    buffer = importlib.import_module("td3").ReplayBuffer(1, 1, agent.args)
    for obs, reward in zip(observations, rewards, strict=True):
        buffer.add(obs, action=0, reward=reward, next_obs=obs, terminated=False)
    normalizer = agent.normalizer
    normalizer.fit(buffer)
    return normalizer.obs_mean.item(), normalizer.obs_std.item(), normalizer.reward_scale.item()


def test_statistics_match_analytic_values():
    agent = make_agent("td3")
    assert fit_normalizer(agent, [0.25] * 3, rewards=[0] * 3) == (0.25, np.inf, 0)
    assert fit_normalizer(agent, [1, 1, 5, 5], rewards=[0, 0, -2, 4]) == (3, 2, 3)
    outlier = [1] * 100 + [5] * 99 + [9999]
    assert fit_normalizer(agent, outlier, rewards=outlier) == pytest.approx((3, 2, 3))
    assert agent.normalizer(torch.tensor([7, 9999])).tolist() == pytest.approx([2, 20])
    sparse = [0] * 399 + [1]
    assert fit_normalizer(agent, sparse, rewards=sparse) == pytest.approx((0, 399**0.5 / 400, 3))


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_no_normalize_keeps_the_units_of_the_env(script):
    env = register_stub_env(script, reward_function=lambda t, action: 7.0)
    normalizer = train(script, env=env, normalize=False).normalizer
    assert (normalizer(torch.tensor([1000.0])), normalizer.reward_scale) == (1000, 1)


@parametrize_scripts(TORCH_SCRIPTS)
def test_losses_are_logged_in_the_units_of_the_env(script):
    for scale in (1, 4):
        env = register_stub_env(script, reward_function=lambda t, action, scale=scale: scale)
        train(script, env=env, run_dir=str(scale))
    rows = [read_metrics(name, required_key="charts/episodic_return")[-1] for name in "14"]
    ratios = {key: rows[1][key] / rows[0][key] for key in rows[0] if key.startswith("losses/")}
    expected = {"losses/q_values": 4, "losses/td_loss": 16}
    if script in ACTOR_CRITIC_SCRIPTS:
        critic_key = "losses/qf_loss" if script == "td3" else "losses/qf1_loss"
        expected = {"losses/qf1_values": 4, critic_key: 16, "losses/actor_loss": 4}
    assert ratios == expected


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(("anneal_lr", "expected"), [(True, 0.1 * 17 / 64), (False, 0.1)])
def test_learning_rate_decays_linearly(script, anneal_lr, expected):
    env = register_stub_env(script, max_episode_steps=48)
    agent = train(script, env=env, total_timesteps=64, learning_rate=0.1, anneal_lr=anneal_lr)
    (row,) = read_metrics(required_key="charts/learning_rate")
    assert row["charts/learning_rate"] == pytest.approx(expected)  # as set at step 48
    for optimizer in agent.optimizers.values():
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 64 if anneal_lr else 0.1)
