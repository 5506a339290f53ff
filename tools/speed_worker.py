"""The code that speed.py runs in its child processes: an env that counts steps, and the baselines.

A script reaches the env through `--env speed_worker:Counted-v0`. As a command, this file trains a
baseline on that env: speed_worker.py env | published CONFIG_JSON | LIBRARY CONFIG_JSON
"""

import importlib
import json
import mmap
import os
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

UNLIMITED_STEPS = 10**9
# The settings of the RL Zoo's TD3 on PyBullet that affect its speed.
PUBLISHED_FLAGS = {"net_arch": [400, 300], "batch_size": 100, "layer_norm": False}


class CountSteps(gym.Wrapper):
    """Counts steps in the memory-mapped file SPEED_COUNTER, which speed.py polls."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        with open(os.environ["SPEED_COUNTER"], "r+b") as file:
            self.counter = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def step(self, action: Any) -> tuple:
        self.counter[0] += 1
        return self.env.step(action)


def make_counted_env() -> gym.Env:
    env_id = os.environ["SPEED_ENV"]
    module = "pybullet_envs_gymnasium:" if "Bullet" in env_id else ""
    return CountSteps(gym.make(module + env_id, disable_env_checker=True))


gym.register("Counted-v0", f"{__name__}:make_counted_env")


def step_env_alone() -> None:
    env = make_counted_env()
    actions = [env.action_space.sample().tolist() for _ in range(1000)]
    env.reset(seed=0)
    for step in range(UNLIMITED_STEPS):
        _, _, terminated, truncated, _ = env.step(actions[step % len(actions)])
        if terminated or truncated:
            env.reset()


def train_baseline(library_name: str, algorithm: str, flags: dict[str, Any]) -> None:
    """Train with the network, batch and update schedule that a script recorded in flags."""
    import torch
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(1)
    os.environ["JAX_PLATFORMS"] = torch.device(flags["device"]).type  # SBX ignores its device
    library = importlib.import_module(library_name)
    env = make_counted_env()
    shared_names = ["learning_starts", "batch_size", "learning_rate", "gamma", "device"]
    settings = {name: flags[name] for name in shared_names}
    settings["policy_kwargs"] = {"net_arch": flags.get("net_arch", [flags["hidden"]] * 2)}
    if "dqn" in algorithm:  # neither library has Double DQN, which costs one more forward pass
        model = library.DQN(
            "MlpPolicy",
            env,
            train_freq=flags["train_frequency"],
            target_update_interval=flags["target_network_frequency"],
            exploration_initial_eps=flags["epsilon_min"],
            exploration_final_eps=flags["epsilon_min"],
            **settings,
        )
    else:
        noise_mean = np.zeros(gym.spaces.flatdim(env.action_space))
        model = getattr(library, algorithm.upper())(
            "MlpPolicy",
            env,
            train_freq=flags.get("policy_frequency", 1),
            gradient_steps=flags.get("policy_frequency", 1),
            tau=flags["tau"],
            action_noise=NormalActionNoise(noise_mean, noise_mean + flags["expl_noise"]),
            **settings,
        )
    # SBX cannot normalize a single layer, so it does less work.
    if flags["layer_norm"] and library_name != "sbx":
        for name, network in list(model.policy.named_modules()):
            if isinstance(network, torch.nn.Sequential) and re.search(r"\.(q_net|qf\d|mu)$", name):
                network.insert(1, torch.nn.LayerNorm(flags["hidden"], elementwise_affine=False))
    model.learn(UNLIMITED_STEPS)


if __name__ == "__main__":
    if sys.argv[1] == "env":
        step_env_alone()
    else:
        config = json.loads(Path(sys.argv[2]).read_text())
        if sys.argv[1] == "published":
            train_baseline("stable_baselines3", "td3", config["args"] | PUBLISHED_FLAGS)
        else:
            train_baseline(sys.argv[1], config["algorithm"], config["args"])
