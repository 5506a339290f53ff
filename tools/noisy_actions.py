"""An env in which every true value is 0, so any positive Q-value is overestimation.

With this directory on PYTHONPATH, pass --env noisy_actions:NoisyActions32-v0, or 2 or 8 actions.
"""

import gymnasium as gym
import numpy as np

OBS_DIM = 8


class NoisyActions(gym.Env):
    """Observations are uniform random, and every action has the reward N(0, 1)."""

    observation_space = gym.spaces.Box(-1, 1, shape=(OBS_DIM,), dtype=np.float64)

    def __init__(self, action_count: int) -> None:
        self.action_space = gym.spaces.Discrete(action_count)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, OBS_DIM), {}

    def step(self, action: int) -> tuple:
        return self.np_random.uniform(-1, 1, OBS_DIM), self.np_random.normal(), False, False, {}


for count in (2, 8, 32):
    gym.register(
        f"NoisyActions{count}-v0",
        f"{__name__}:NoisyActions",
        max_episode_steps=100,
        kwargs={"action_count": count},
    )
