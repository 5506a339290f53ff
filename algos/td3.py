# /// script
# requires-python = "==3.11.*"
# dependencies = [
#   "filelock", "gymnasium[classic-control]>=1.4", "moviepy", "pydantic>=2.10", "torch>=2.5",
#   "tqdm", "tyro>=1.0.16", "wandb>=0.32", "pybullet-envs-gymnasium; sys_platform == 'linux'",
# ]
# ///
"""Twin Delayed DDPG (TD3). Fujimoto et al., 2018, arXiv:1802.09477.

An actor that maximizes a critic also maximizes the critic's errors. TD3 reduces this overestimation
with target policy smoothing (1), clipped double Q-learning (2), and delayed policy updates: (4) and
(5) run once for every policy_frequency critic updates. A prime marks a target or the next step.

  (1) a' = clip(actor'(s') + clip(N(0, policy_noise^2), -noise_clip, noise_clip), -1, 1)
  (2) y = r + gamma (1 - terminated) min_i Q_i'(s', a')
  (3) critic loss = mean_i (Q_i(s, a) - y)^2
  (4) actor loss = -Q_1(s, actor(s))
  (5) target parameters <- (1 - tau) target parameters + tau parameters

Departures from the paper are the Args marked "paper", and those under "Extensions".

  python td3.py --env HopperBulletEnv-v0 --expl-noise 0.02
"""

import contextlib
import copy
import inspect
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, flatdim
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from tqdm import tqdm

ALGORITHM = "td3"
ACCEPTS_1E6 = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=lambda tokens: float(tokens[0]),  # pydantic rejects a fraction
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
Steps = Annotated[PositiveInt, ACCEPTS_1E6]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
EnvFactory = Callable[[], gym.Env]
VALIDATION = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


@pydantic.dataclasses.dataclass(config=VALIDATION)
class Args:
    # Experiment
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "Pendulum-v1"  # id or module:id
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: Steps = 500_000  # env steps; a larger value extends a finished run
    stop_when_solved: bool = False  # stop when the policy reaches the env's reward_threshold
    eval_every: Steps = 20_000  # steps between evaluations, and between checkpoints
    eval_episodes: NonNegativeInt = 5  # episodes per evaluation; 0 needs no second env
    run_dir: Path | None = None  # run directory to create or resume; by default under runs/
    evaluate: Path | None = None  # only evaluate this run directory, or this policy file in one
    capture_video: bool = False  # record the episodes of the final evaluation
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory
    device: str = "cpu"  # torch device, such as cuda
    threads: PositiveInt = 1  # CPU threads for torch
    compile: tyro.conf.DisallowNone[bool | None] = None  # torch.compile; by default for long runs

    # Algorithm
    gamma: UnitInterval = 0.99  # discount factor
    learning_rate: NonNegativeFloat = 2e-3  # Adam learning rate (paper: 1e-3)
    hidden: PositiveInt = 128  # units per hidden layer (paper: 400, 300)
    batch_size: PositiveInt = 128  # transitions per batch (paper: 100)
    buffer_size: Steps = 1_000_000  # capacity of the replay buffer
    learning_starts: Annotated[NonNegativeInt, ACCEPTS_1E6] = 5_000  # warm-up (paper: 1e3 or 1e4)
    tau: UnitInterval = 0.005  # Polyak averaging coefficient of the targets
    noise: Literal["gaussian", "ou", "param"] = "gaussian"  # type of exploration noise
    # std of the exploration noise, for actions in [-1, 1] (paper: 0.1)
    expl_noise: Annotated[NonNegativeFloat, tyro.conf.arg(aliases=["--exploration-noise"])] = 0.2
    critics: PositiveInt = 2  # 1 disables clipped double Q-learning
    policy_noise: NonNegativeFloat = 0.1  # std of target policy smoothing (paper: 0.2)
    noise_clip: NonNegativeFloat = 0.5  # bound on the smoothing noise
    policy_frequency: PositiveInt = 2  # critic updates per actor update

    # Extensions
    normalize: bool = True  # standardize observations and scale rewards, to remove their units
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    layer_norm: bool = True  # LayerNorm after a critic's first layer
    actor_norm: bool = True  # LayerNorm after the actor's first layer
    saturation_cost: NonNegativeFloat = 0.02  # penalty on the actor where tanh is saturated


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int, layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential(
        nn.Linear(input_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, output_dim),
    )
    if layer_norm:
        layers.insert(1, nn.LayerNorm(hidden_dim, elementwise_affine=False))
    return layers


class Actor(nn.Sequential):
    """Maps obs [batch, obs_dim] to preactivations [batch, action_dim]. Agent applies the tanh."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__(*build_mlp(obs_dim, args.hidden, action_dim, args.actor_norm))


class Critic(nn.Sequential):
    """Maps obs [batch, obs_dim] and action [batch, action_dim] to Q-values [batch, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__(*build_mlp(obs_dim + action_dim, args.hidden, 1, args.layer_norm))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([obs, action], dim=1))


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_dim]
    action: Tensor  # [batch, action_dim]
    reward: Tensor  # [batch, 1]
    next_obs: Tensor  # [batch, obs_dim]
    terminated: Tensor  # [batch, 1]


class ReplayBuffer:
    """Ring buffer with uniform sampling. A row holds the fields of one transition."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        self.args = args
        self.field_dims = [obs_dim, action_dim, 1, obs_dim, 1]
        row_count = min(args.buffer_size, args.total_timesteps)
        self.storage = np.zeros((row_count, sum(self.field_dims)), dtype=np.float32)
        self.insert_count = 0

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: bool) -> None:
        row = np.concatenate([obs, action, reward, next_obs, terminated], axis=None)
        if len(row) != self.storage.shape[1] or not np.isfinite(row).all():
            raise UsageError(f"NaN, inf or wrong shape: {obs=}, {action=}, {reward=}, {next_obs=}")
        index = self.insert_count % self.args.buffer_size
        if index == len(self.storage):  # preloaded transitions need more than total_timesteps rows
            self.storage = np.vstack([self.storage, self.storage])[: self.args.buffer_size]
        self.storage[index] = row
        self.insert_count += 1

    def get_rows(self) -> Tensor:
        return torch.from_numpy(self.storage[: self.insert_count])

    def sample(self) -> Batch:
        rows = self.get_rows()
        rows = rows.index_select(0, torch.randint(len(rows), size=[self.args.batch_size]))
        return Batch(*rows.to(self.args.device).split_with_sizes(self.field_dims, dim=1))


class Agent(nn.Module):
    """The actor, the critics, their target networks and the update."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.obs_dim = obs_dim
        self.action_dim = action_dim
        self.normalizer = Normalizer(obs_dim, args)
        self.actor = Actor(obs_dim, action_dim, args)
        self.critics = nn.ModuleList(Critic(obs_dim, action_dim, args) for _ in range(args.critics))
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.to(args.device).eval()
        self.optimizers = {
            "actor": torch.optim.Adam(get_trainable_params(self.actor), lr=args.learning_rate),
            "critic": torch.optim.Adam(get_trainable_params(self.critics), lr=args.learning_rate),
        }
        for parameter in get_trainable_params(self):
            parameter.grad = torch.zeros_like(parameter)  # a compiled update writes it in place

    def forward(self, obs: Tensor, actor: nn.Module | None = None) -> Tensor:
        """Return deterministic actions in [-1, 1]. Parameter noise passes its own actor."""
        actor = self.actor if actor is None else actor
        return actor(self.normalizer(obs)).tanh()

    @torch.inference_mode()
    def act(self, obs: Any, actor: nn.Module | None = None) -> np.ndarray:
        obs = torch.from_numpy(np.array(obs, dtype=np.float32).reshape(1, self.obs_dim))
        return self(obs.to(self.args.device), actor).cpu().numpy()[0]

    @torch.inference_mode()
    def predict_values(self, obs: Tensor) -> Tensor:
        """Return Q_1(s, actor(s)) in the units of the env's rewards."""
        return self.normalizer.reward_scale * self.critics[0](self.normalizer(obs), self(obs))

    def update(self, batches: list[Batch]) -> dict[str, Tensor]:
        """Update the critics on each batch, then the actor and the targets once. Return metrics."""
        self.actor.train()
        self.critics.train()
        for raw_batch in batches:
            batch = self.normalizer.normalize_batch(raw_batch)
            td_target = self.compute_td_target(batch)
            q_values = [critic(batch.obs, batch.action) for critic in self.critics]
            critic_loss = torch.stack([F.mse_loss(q, td_target) for q in q_values]).mean()  # (3)
            minimize(critic_loss, self.optimizers["critic"])

        actor_loss = self.compute_actor_loss(batch.obs)
        minimize(actor_loss, self.optimizers["actor"])
        update_target(self.target_actor, self.actor, self.args.tau)
        update_target(self.target_critics, self.critics, self.args.tau)
        self.eval()
        reward_scale = self.normalizer.reward_scale
        return {
            "losses/qf1_values": reward_scale * q_values[0].detach().mean(),
            "losses/qf_loss": reward_scale**2 * critic_loss.detach(),
            "losses/actor_loss": reward_scale * actor_loss.detach(),
        }

    @torch.no_grad()
    def compute_td_target(self, batch: Batch) -> Tensor:
        next_action = self.target_actor(batch.next_obs).tanh()
        if self.args.policy_noise:
            noise = self.args.policy_noise * torch.randn_like(next_action)
            noise = noise.clamp(-self.args.noise_clip, self.args.noise_clip)
            next_action = (next_action + noise).clamp(-1, 1)  # (1)
        next_q_values = [critic(batch.next_obs, next_action) for critic in self.target_critics]
        next_q = torch.stack(next_q_values).amin(dim=0)  # [batch, 1]
        return batch.reward + self.args.gamma * (1 - batch.terminated) * next_q  # (2)

    def compute_actor_loss(self, obs: Tensor) -> Tensor:
        preactivation = self.actor(obs)
        actor_loss = -self.critics[0](obs, preactivation.tanh()).mean()  # (4)
        saturation = (preactivation.abs() - 2).relu()  # beyond 2, tanh passes almost no gradient
        return actor_loss + self.args.saturation_cost * saturation.square().mean()


def get_trainable_params(network: nn.Module) -> list:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def minimize(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Take one gradient step. loss.backward() would split the compiled graph."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad.copy_(gradient)
    optimizer.step()


@torch.no_grad()
def update_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    for target_parameter, parameter in zip(target.parameters(), source.parameters(), strict=True):
        target_parameter.lerp_(parameter, tau)  # (5)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)


class ActionNoise:
    """Gaussian noise, or Ornstein-Uhlenbeck noise with theta 0.15 and the same std."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.scale = agent.args.expl_noise
        self.correlation = 0.85 if agent.args.noise == "ou" else 0

    def reset(self) -> None:
        self.state = torch.randn(self.agent.action_dim).numpy()

    def sample_action(self, obs: np.ndarray) -> np.ndarray:
        innovation = math.sqrt(1 - self.correlation**2) * torch.randn(self.agent.action_dim).numpy()
        self.state = self.correlation * self.state + innovation
        return (self.agent.act(obs) + self.scale * self.state).clip(-1, 1)


class ParameterNoise:
    """Each episode uses an actor with perturbed parameters (Plappert et al., arXiv:1706.01905)."""

    def __init__(self, agent: Agent, buffer: ReplayBuffer) -> None:
        self.agent = agent
        self.buffer = buffer
        self.scale = agent.args.expl_noise / 10

    def reset(self) -> None:
        self.actor = self.perturb_actor()

    def sample_action(self, obs: np.ndarray) -> np.ndarray:
        if self.buffer.insert_count % 50 == 49:  # adapt scale, so that actions change by expl_noise
            states = self.buffer.sample().obs
            distance = F.mse_loss(self.agent(states, self.perturb_actor()), self.agent(states))
            self.scale *= 1.01 if distance.sqrt() < self.agent.args.expl_noise else 1 / 1.01
        return self.agent.act(obs, self.actor)

    def perturb_actor(self) -> nn.Module:
        actor = copy.deepcopy(self.agent.actor)
        for parameter in get_trainable_params(actor):
            parameter.data += self.scale * torch.randn_like(parameter)
        return actor


def run_training_loop(agent: Agent, env: gym.Env, eval_env: gym.Env | None, run: "Run") -> None:
    args = agent.args
    buffer = ReplayBuffer(agent.obs_dim, agent.action_dim, args)
    noise = ParameterNoise(agent, buffer) if args.noise == "param" else ActionNoise(agent)
    load_checkpoint(run, agent, buffer, noise)
    run.start()
    update = compile_update(agent, update_count=args.total_timesteps)

    done = True
    is_checkpoint_due = False
    for step in tqdm(range(run.step + 1, args.total_timesteps + 1), disable=None):
        if run.is_stopped:
            break
        run.step = step
        if done:  # each episode has its own seed, so a checkpoint needs no generator states
            obs, _ = env.reset(seed=seed_generators(hash((args.seed, step))))
            rewards: list = []
            metrics: dict = {}
        if len(rewards) % LONG_EPISODE_STEPS == 0:
            noise.reset()
        if step <= args.learning_starts:
            action = 2 * torch.rand(agent.action_dim).numpy() - 1
        else:
            action = noise.sample_action(obs)
            metrics["charts/noise_scale"] = noise.scale
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated)  # a truncation still bootstraps
        obs = next_obs
        rewards.append(reward)
        done = terminated or truncated

        if step >= args.learning_starts and args.normalize:
            agent.normalizer.fit(buffer)
        if step >= args.learning_starts and step % args.policy_frequency == 0:
            metrics["charts/learning_rate"] = anneal_learning_rates(agent, step)
            metrics |= update([buffer.sample() for _ in range(args.policy_frequency)])
        if done:
            metrics["charts/episodic_return"] = sum(rewards)
            metrics["charts/episodic_length"] = len(rewards)
            run.log(metrics)

        if step % args.eval_every == 0 or step == args.total_timesteps:
            save_policy(run, agent, evaluate_policy(agent, eval_env) if eval_env else {})
            is_checkpoint_due = True
        # An env cannot be saved, so a checkpoint waits for the end of the episode.
        if is_checkpoint_due and (done or len(rewards) >= LONG_EPISODE_STEPS):
            save_checkpoint(run, agent, buffer, noise)
            is_checkpoint_due = False
    save_checkpoint(run, agent, buffer, noise)


def train(args: Args, env_fn: EnvFactory | None = None) -> Agent:
    """Train on args.env or on env_fn(). If args.run_dir holds a run, continue it."""
    with fork_generators(), contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(args, env_fn))
        torch.set_num_threads(args.threads)
        agent = Agent(flatdim(env.observation_space), flatdim(env.action_space), args)
        run = Run(args, env, stack, has_env_fn=env_fn is not None)
        video_directory = run.directory / "videos" if args.capture_video else None
        if args.evaluate or run.is_finished:
            path = args.evaluate or run.directory / "policy.pt"
            agent.load_state_dict(torch.load(path.expanduser(), map_location="cpu"))
            metrics = evaluate_policy(agent, env, video_directory) if args.evaluate else None
            print(json.dumps(metrics) if metrics else f"Already finished: {run.directory}")
            return agent

        eval_env = stack.enter_context(make_env(args, env_fn)) if args.eval_episodes else None
        if eval_env and eval_env.unwrapped is env.unwrapped:
            raise UsageError("env_fn must return a new env on each call, unless eval_episodes is 0")
        stack.enter_context(filelock.FileLock(run.directory / ".lock", timeout=0))
        run_training_loop(agent, env, eval_env, run)
        if video_directory:
            evaluate_policy(agent, env, video_directory)
        run.finish()
    return agent


# Infrastructure: normalization, compilation, envs, evaluation, the run directory, the command line

LONG_EPISODE_STEPS = 10_000  # a longer episode may never end, so checkpoints do not wait for it
MAX_EVAL_STEPS = 50_000  # an evaluation ends with the first episode of this length
RUN_FORMAT = 3
RUNTIME_FLAGS = {"run_dir", "capture_video", "track", "exp_name", "device", "threads", "compile"}
EVALUATION_FLAGS = {"evaluate", "seed", "eval_episodes"}


class UsageError(ValueError):
    """Invalid input, which the command line prints without a traceback."""


class Normalizer(nn.Module):
    """Removes the env's units from observations and rewards."""

    def __init__(self, obs_dim: int, args: Args) -> None:
        super().__init__()
        self.obs_bound = 20 if args.normalize else math.inf
        self.obs_mean = nn.Buffer(torch.zeros(obs_dim))
        self.obs_std = nn.Buffer(torch.ones(obs_dim))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        self.sample_count = nn.Buffer(torch.tensor(0))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.obs_mean) / self.obs_std).clamp(-self.obs_bound, self.obs_bound)

    def normalize_batch(self, batch: Batch) -> Batch:
        reward = torch.where(self.reward_scale > 0, batch.reward / self.reward_scale, 0)
        return batch._replace(obs=self(batch.obs), reward=reward, next_obs=self(batch.next_obs))

    def fit(self, buffer: ReplayBuffer) -> None:
        """Refit the statistics if the data has grown by 5%."""
        if buffer.insert_count < 1.05 * self.sample_count.item():
            return
        obs, _, reward, _, _ = buffer.get_rows().split(buffer.field_dims, dim=1)
        low, high = torch.from_numpy(np.quantile(obs, [0.01, 0.99], axis=0, method="nearest"))
        obs_std, obs_mean = torch.std_mean(obs.clamp(low, high), dim=0, correction=0)  # no outliers
        obs_std = torch.where(high > low, obs_std, obs.std(dim=0, correction=0))  # sparse features
        self.obs_std.copy_(torch.where(obs_std > 0, obs_std, math.inf))  # a constant maps to 0
        self.obs_mean.copy_(obs_mean)
        # A new reward scale would shift every Q-value, so the first nonzero rewards fix it.
        if self.sample_count == 0 or self.reward_scale == 0:
            self.reward_scale.copy_(reward.abs().sum() / reward.count_nonzero().clamp(min=1))
        self.sample_count.fill_(buffer.insert_count)


def anneal_learning_rates(agent: Agent, step: int) -> float:
    decay = 1 - (step - 1) / agent.args.total_timesteps if agent.args.anneal_lr else 1
    for optimizer in agent.optimizers.values():
        for group in optimizer.param_groups:
            learning_rate = decay * group.setdefault("initial_lr", group["lr"])
            # A tensor can change without recompilation. At exactly 0, compiled Adam gives NaN.
            group["lr"] = torch.tensor(max(learning_rate, 1e-20), device=agent.args.device)
    return learning_rate


def compile_update(agent: Agent, update_count: int) -> Callable:
    """Return agent.update, as one graph if the run repays compilation and torch can compile it."""
    if agent.args.compile is False or (agent.args.compile is None and update_count < 20_000):
        return agent.update
    for optimizer in agent.optimizers.values():  # the decorators of step would split the graph
        step = torch.no_grad()(inspect.unwrap(type(optimizer).step))
        optimizer.step = step.__get__(optimizer)  # type: ignore[method-assign]
    torch.compiler.reset()  # or an earlier agent's graphs count toward the recompilation limit
    options: Any = {"fallback_random": True, "size_asserts": False, "realize_reads_threshold": 0}
    options["cpp_wrapper" if agent.args.device == "cpu" else "triton.cudagraphs"] = True
    compiled_update: Any = torch.compile(agent.update, fullgraph=True, options=options)

    def update(batches: Any) -> dict:
        nonlocal compiled_update
        if compiled_update:
            try:
                torch._dynamo.config.trace_autograd_ops = True
                return compiled_update(batches)
            except Exception as error:  # such as no C++ compiler, or torch before 2.11
                if agent.args.compile:
                    raise
                tqdm.write(f"Training eagerly after {type(error).__name__}; --compile shows it")
                compiled_update = None
        return agent.update(batches)

    return update


def seed_generators(seed: int) -> int:
    """Seed the global generators, which an env may use too, and return a seed for env.reset."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)  # 100 times faster than torch.manual_seed
    return seed


@contextlib.contextmanager
def fork_generators() -> Iterator:
    """Restore the global generators after the block."""
    gpu_count = len(torch.cuda.default_generators)  # 0 until CUDA is in use
    with torch.random.fork_rng(devices=range(gpu_count)), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def make_env(args: Args, env_fn: EnvFactory | None = None) -> gym.Env:
    """Create the env as the agent sees it: flat observations, and flat actions in [-1, 1]."""
    module = "pybullet_envs_gymnasium:" if re.fullmatch(r"\w+BulletEnv-v0", args.env) else ""
    options: dict = {"render_mode": "rgb_array"} if args.capture_video else {}
    seed_generators(args.seed)  # a constructor that draws random numbers builds the same env
    env = env_fn() if env_fn else gym.make(module + args.env, **options)
    if env.has_wrapper_attr("update_running_mean"):  # their statistics would not be saved
        raise UsageError("remove NormalizeObservation and NormalizeReward; --normalize does both")
    env.reset(seed=0)  # discard PyBullet's first episode, which is not reproducible
    env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward, float).item())
    box = env.action_space
    if not (isinstance(box, Box) and box.is_bounded() and box.dtype.kind == "f"):
        raise UsageError(f"action_space must be a bounded float Box, got {box}; see dqn.py")

    def rescale_action(action: np.ndarray) -> np.ndarray:
        action = (box.high + box.low + (box.high - box.low) * action.reshape(box.shape)) / 2
        return action.clip(box.low, box.high).astype(box.dtype)

    env = gym.wrappers.TransformAction(env, rescale_action, Box(-1, 1, shape=(box.low.size,)))
    return gym.wrappers.FlattenObservation(env)


@fork_generators()
def evaluate_policy(agent: Agent, env: Any, video_directory: Path | None = None) -> dict:
    """Return the mean return, and the bias of the predicted values against Monte Carlo returns."""
    args = agent.args
    if video_directory:
        env = gym.wrappers.RecordVideo(env, str(video_directory), episode_trigger=lambda _: True)
    episode_returns = []
    observations = []
    true_values = []
    for episode_index in range(args.eval_episodes or Args.eval_episodes):
        obs, _ = env.reset(seed=seed_generators(1000 * args.seed + episode_index))
        rewards: list = []
        terminated = truncated = False
        while not (terminated or truncated or len(rewards) == MAX_EVAL_STEPS):
            observations.append(obs)
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            rewards.append(reward)
        episode_returns.append(sum(rewards))
        true_values += compute_discounted_returns(rewards, args.gamma, terminated)
        if len(rewards) == MAX_EVAL_STEPS:
            break
    if video_directory:
        env.stop_recording()
    obs_batch = torch.tensor(np.array(observations), dtype=torch.float32, device=args.device)
    q_predicted = agent.predict_values(obs_batch).mean().item()
    return {
        "eval/return": np.mean(episode_returns),
        "eval/q_predicted": q_predicted,
        "eval/q_true": np.mean(true_values),
        "eval/bias": q_predicted - np.mean(true_values),
    }


def compute_discounted_returns(rewards: list[float], gamma: float, terminated: bool) -> list[float]:
    """Return each step's return. A truncated episode continues at its second half's mean reward."""
    returns: list = [0.0]
    if not terminated and gamma < 1:  # without this tail, truncation would look like overestimation
        returns = [np.mean(rewards[len(rewards) // 2 :]) / (1 - gamma)]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    return returns[:0:-1]


class Run:
    """A run directory, with its step counter, its metrics log and its W&B run."""

    def __init__(self, args: Args, env: Any, stack: contextlib.ExitStack, has_env_fn: bool) -> None:
        self.args = args
        self.stack = stack  # closes the W&B run
        self.flags = pydantic.TypeAdapter(Args).dump_python(args, mode="json")
        if has_env_fn and args.env == Args.env:
            self.flags["env"] = env.spec.id if env.spec else type(env.unwrapped).__name__
        name = f"{args.exp_name}-{self.flags['env']}-{args.seed}-{time.time_ns():x}"
        self.directory = (args.run_dir or Path("runs", re.sub(r"[^\w-]", "-", name))).expanduser()
        versions = {name: version(name) for name in ("gymnasium", "numpy", "torch")}
        self.config: dict = {
            "format": RUN_FORMAT,
            "script": Path(globals().get("__file__", "notebook")).stem,
            "algorithm": ALGORITHM,
            "id": None,  # of the W&B run
            "env_fn": has_env_fn,
            "args": self.flags,
            "versions": versions | {"noiserl": "0.9.0"},
        }
        self.reward_threshold = np.float64(getattr(env.spec, "reward_threshold", None))  # None: NaN
        self.step = 0
        self.rows: list = []
        self.wandb_run: Any = None
        self.is_stopped = False
        self.is_finished = (self.directory / "summary.json").exists()
        if any(self.directory.glob("[!.]*")):
            self.continue_config(read_config(self.directory))

    def continue_config(self, saved_config: dict) -> None:
        """Adopt the saved run's id, and reject flags that would change its result."""
        self.config["id"] = saved_config["id"]
        if saved_config["env_fn"] and not self.config["env_fn"]:
            raise UsageError(f"{self.directory} was trained with env_fn; call train(args, env_fn)")
        mutable_flags = RUNTIME_FLAGS | (EVALUATION_FLAGS if self.args.evaluate else set())
        for name, value in saved_config["args"].items():
            if name == "total_timesteps" and self.args.total_timesteps > value:
                self.is_finished = False
            elif name not in mutable_flags and self.flags[name] != value:
                raise UsageError(f"{self.directory} has {name} {value}, got {self.flags[name]}")

    def start(self) -> None:
        """Start W&B, and write the config and the log as of the current step."""
        if self.args.track:
            import wandb

            env_id = self.flags["env"]
            self.wandb_run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "noiserl"),
                group=os.environ.get("WANDB_RUN_GROUP", f"{self.args.exp_name}-{env_id}"),
                name=self.directory.name,
                id=self.config["id"],
                config=self.flags | {"algorithm": ALGORITHM, "env_id": env_id},
                save_code=True,
                resume="allow",
                reinit="create_new",
            )
            self.stack.enter_context(self.wandb_run).define_metric("*", step_metric="global_step")
            self.config["id"] = self.wandb_run.id
        (self.directory / "summary.json").unlink(missing_ok=True)
        self.save("config.json", self.config)
        with open(self.directory / "metrics.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in self.rows)
        print(f"Run directory: {self.directory}")
        elapsed_seconds = self.step / self.rows[-1]["charts/SPS"] if self.rows else 0
        self.start_time = time.perf_counter() - elapsed_seconds

    def finish(self) -> None:
        self.save("summary.json", self.rows[-1] | {"solved_episode": self.find_solved_episode()})
        if self.wandb_run:
            import wandb

            for path in self.directory.glob("videos/*.mp4"):
                self.wandb_run.log({path.stem: wandb.Video(str(path), format="mp4")})

    def save(self, filename: str, data: dict) -> None:
        """Replace a file atomically, so that a kill leaves either the old or the new one."""
        temporary_path = self.directory / f".tmp-{filename}"
        with open(temporary_path, "wb") as file:
            if filename.endswith(".json"):
                file.write(json.dumps(data, indent=2).encode())
            else:
                torch.save(data, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.directory / filename)

    def log(self, metrics: dict) -> None:
        seconds = time.perf_counter() - self.start_time
        row = {"global_step": self.step, "wall_seconds": seconds, "charts/SPS": self.step / seconds}
        line = json.dumps(row | metrics, default=float)  # converts tensors and NumPy scalars
        with open(self.directory / "metrics.jsonl", "a") as file:
            print(line, file=file)
        self.rows.append(json.loads(line))
        if self.wandb_run:
            self.wandb_run.log(self.rows[-1])

    def get_values(self, name: str) -> list:
        return [row[name] for row in self.rows if name in row]

    def find_solved_episode(self) -> int | None:
        """Return the first training episode at which the last 100 average reward_threshold."""
        sums = np.cumsum([0, *self.get_values("charts/episodic_return")])
        indices = np.flatnonzero(sums[100:] - sums[:-100] >= 100 * self.reward_threshold)
        return int(indices[0]) + 100 if len(indices) else None


def get_finite_state(agent: Agent) -> dict:
    if not all(parameter.isfinite().all() for parameter in agent.parameters()):
        raise UsageError("the networks have diverged to non-finite values; lower --learning-rate")
    return agent.state_dict()


def save_policy(run: Run, agent: Agent, evaluation: dict) -> None:
    """Log the evaluation, which may be empty, and save the policy that it measured."""
    run.save("policy.pt", get_finite_state(agent))
    run.log(evaluation)
    tqdm.write(f"step {run.step}" + "".join(f"  {key} {x:.5g}" for key, x in evaluation.items()))
    if evaluation and evaluation["eval/return"] == max(run.get_values("eval/return")):
        run.save("best_policy.pt", agent.state_dict())
    if run.args.stop_when_solved and run.find_solved_episode():
        run.is_stopped = evaluation.get("eval/return", math.inf) >= run.reward_threshold


def save_checkpoint(run: Run, agent: Agent, buffer: ReplayBuffer, noise: Any) -> None:
    checkpoint = {
        "step": run.step,
        "is_stopped": bool(run.is_stopped),
        "rows": run.rows,
        "agent": get_finite_state(agent),
        "optimizers": {name: item.state_dict()["state"] for name, item in agent.optimizers.items()},
        "replay": buffer.get_rows(),
        "insert_count": buffer.insert_count,
        "noise_scale": float(noise.scale),
    }
    run.save("checkpoint.pt", checkpoint)


def load_checkpoint(run: Run, agent: Agent, buffer: ReplayBuffer, noise: Any) -> None:
    path = run.directory / "checkpoint.pt"
    if not path.exists() and not (run.directory / "summary.json").exists():
        return
    checkpoint = torch.load(path, map_location="cpu")
    run.step = checkpoint["step"]
    run.is_stopped = checkpoint["is_stopped"]
    run.rows = checkpoint["rows"]
    agent.load_state_dict(checkpoint["agent"])
    for name, optimizer in agent.optimizers.items():
        state = checkpoint["optimizers"][name]  # the saved param_groups may suit another device
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    buffer.insert_count = checkpoint["insert_count"]
    buffer.storage = np.vstack([checkpoint["replay"], buffer.storage[buffer.insert_count :]])
    noise.scale = checkpoint["noise_scale"]


def read_config(directory: Path) -> dict:
    path = directory / "config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    if config.get("algorithm") != ALGORITHM or config.get("format") != RUN_FORMAT:
        raise UsageError(f"{directory} holds no {ALGORITHM} run, or needs tools/migrate.py")
    return config


def load_args(directory: Path | str) -> Args:
    flags = read_config(Path(directory).expanduser())["args"]
    return Args(**flags | {"run_dir": directory})


def parse_args(argv: list[str]) -> Args:
    """Parse the command line. An existing run supplies the flags that are not given."""
    # Sweep tools write booleans as --flag=True and --flag=False.
    argv = [re.sub("(?i)^--(.+)=true$", r"--\1", argument) for argument in argv]
    argv = [re.sub("(?i)^--(.+)=false$", r"--no-\1", argument) for argument in argv]
    args = tyro.cli(Args, args=argv)
    if args.evaluate:
        path = args.evaluate if args.evaluate.suffix == ".pt" else args.evaluate / "policy.pt"
        argv = ["--device=cpu", "--no-capture-video", *argv]  # in place of the saved values
        args = tyro.cli(Args, args=argv, default=load_args(path.parent))
        args.evaluate = path
    elif args.run_dir and (args.run_dir.expanduser() / "config.json").exists():
        args = tyro.cli(Args, args=argv, default=load_args(args.run_dir))
    return args


def main(env_fn: EnvFactory | None = None) -> None:
    sys.path.append("")  # the module of --env module:id may be in the working directory
    try:
        train(parse_args(sys.argv[1:]), env_fn)
    except (UsageError, ModuleNotFoundError, gym.error.Error, filelock.Timeout) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
