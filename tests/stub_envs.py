"""Configurable envs for tests."""

import itertools
import os
import signal
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

ENV_COUNTER = itertools.count()


@dataclass(eq=False)
class StubEnv(gym.Env):
    """Returns observation_function(t) and reward_function(t, action), and records every action."""

    action_space: Any
    observation_space: Any
    observation_function: Any
    reward_function: Any = lambda t, action: 1.0
    terminate_at: int | None = None
    truncate_at: int | None = None
    recorded_actions: list = field(default_factory=list)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observation_function(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.t not in (self.terminate_at, self.truncate_at), "stepped after the episode"
        self.recorded_actions.append(np.copy(action))
        self.t += 1
        obs = self.observation_function(self.t)
        reward = self.reward_function(self.t, action)
        return obs, reward, self.t == self.terminate_at, self.t == self.truncate_at, {}


def make_stub_env(script, **overrides):
    """Return a StubEnv with spaces that suit the script."""
    options = {
        "action_space": Box(-1, 1, (1,)) if script in ("ddpg", "td3") else Discrete(2),
        "observation_space": Box(-100, 100, (1,)),
        "observation_function": lambda t: np.ones(1, np.float32),
    }
    if script == "g_learning":
        options["observation_space"] = Discrete(1)
        options["observation_function"] = lambda t: 0
    return StubEnv(**options | overrides)


def register_stub_env(script, max_episode_steps=5, threshold=None, **overrides):
    """Register a StubEnv with spaces that suit the script, and return its id."""
    env_id = f"Stub{next(ENV_COUNTER)}-v0"
    gym.register(
        env_id,
        lambda: make_stub_env(script, **overrides),
        reward_threshold=threshold,
        max_episode_steps=max_episode_steps,
    )
    return env_id


class KillAtStep(gym.Wrapper):
    """Sends SIGKILL to its own process at step KILL_AT."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.env.step(action)


def make_kill_at_step_env(env_id, **options):
    return KillAtStep(gym.make(env_id, **options).unwrapped)


for base_id in ("Pendulum-v1", "CartPole-v1", "FrozenLake-v1"):
    gym.register(
        f"stubs/KillAtStep{base_id}",
        make_kill_at_step_env,
        max_episode_steps=30,
        kwargs={"env_id": base_id},
    )
