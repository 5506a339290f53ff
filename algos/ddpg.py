# /// script
# requires-python = "==3.11.*"
# dependencies = [
#   "filelock", "gymnasium[classic-control]>=1.4", "moviepy", "psutil", "pydantic>=2.10",
#   "torch>=2.13", "tqdm", "tyro>=1", "wandb>=0.22",
#   "pybullet-envs-gymnasium; sys_platform == 'linux'",
# ]
# ///
"""Deep Deterministic Policy Gradient (DDPG). Lillicrap et al., 2015, arXiv:1509.02971.

Q-learning needs the action with the highest value, which cannot be enumerated in a continuous
space. DDPG trains an actor to output it. An actor that maximizes a critic also maximizes the
critic's errors, so DDPG overestimates.
A prime marks a target network or the next step.

  (1) a' = actor'(s')
  (2) y = r + gamma (1 - terminated) Q'(s', a')
  (3) critic loss = (Q(s, a) - y)^2
  (4) actor loss = -Q(s, actor(s))
  (5) target parameters <- (1 - tau) target parameters + tau parameters

Exploration has three options, of which the paper uses the second:

  (6) Gaussian or Ornstein-Uhlenbeck noise, with correlation rho: z <- rho z + N(0, 1 - rho^2)
  (7) parameter noise grows by 1% if it changes the action by less than expl_noise, else shrinks

Departures from the paper: the Args fields marked "paper", and those under "Extensions", which
match td3.py so that the two can be compared; a warm-up of random actions; no weight decay or
batch normalization; torch's initialization instead of U(-3e-3, 3e-3) in the last layer; the action
enters the critic's first layer.

  python ddpg.py --env Pendulum-v1 --total-timesteps 20000
"""

import contextlib
import copy
import importlib.util
import inspect
import io
import json
import logging
import math
import os
import random
import re
import shlex
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import torch.nn.functional as F
import tyro
from pydantic import Field
from torch import Tensor, nn
from tqdm import tqdm

ALGORITHM = "ddpg"
MAX_PREACTIVATION = 2.0  # beyond this input, tanh has almost no gradient
OU_THETA = 0.15  # mean-reversion rate of Ornstein-Uhlenbeck noise
PARAM_NOISE_INTERVAL = 50  # steps between adaptations of the parameter noise
MAX_NORMALIZED_VALUE = 20  # bound on normalized observations and rewards, as of the latest fit
STATISTICS_GROWTH = 1.05  # the normalization is refitted when the step has grown by this factor
MAX_EPISODE_LENGTH = 10_000  # a longer episode is treated as one that may never end

PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=10**12)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
EnvFactory = Callable[[], gym.Env]


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "validate_assignment": True})
class Args:
    """Train DDPG. Values marked "paper" differ from the paper's, and so do the extensions."""

    # Experiment

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "Pendulum-v1"  # id or module:id
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: PositiveInt = 500_000  # env steps, and the length of every schedule
    stop_when_solved: bool = False  # stop when the policy reaches the env's reward_threshold
    eval_every: PositiveInt = 20_000  # steps between evaluations, and between checkpoints
    eval_episodes: NonNegativeInt = 5  # episodes per evaluation; 0 disables evaluation
    run_dir: Path | None = None  # run directory to create or resume; by default under runs/
    evaluate: Path | None = None  # only evaluate this run directory, or this policy file in one
    capture_video: bool = False  # record the episodes of the final evaluation
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory
    device: str = "cpu"  # torch device, such as cuda
    threads: Annotated[int, Field(ge=1, le=1024)] = 1  # CPU threads for torch
    compile: tyro.conf.DisallowNone[bool | None] = None  # torch.compile; by default for long runs

    # Algorithm

    gamma: UnitInterval = 0.99  # discount factor
    learning_rate: NonNegativeFloat = 2e-3  # Adam learning rate (paper: actor 1e-4, critic 1e-3)
    hidden: Annotated[int, Field(ge=1, le=8192)] = 128  # units per hidden layer (paper: 400, 300)
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 128  # transitions per batch (paper: 64)
    buffer_size: PositiveInt = 1_000_000  # capacity of the replay buffer
    learning_starts: NonNegativeInt = 5_000  # steps of random actions before training
    tau: UnitInterval = 0.005  # Polyak averaging coefficient of the targets (paper: 0.001)
    noise: Literal["gaussian", "ou", "param"] = "ou"  # type of exploration noise
    # std of the exploration noise, for actions in [-1, 1] (paper: 0.38)
    expl_noise: Annotated[NonNegativeFloat, tyro.conf.arg(aliases=["--exploration-noise"])] = 0.2

    # Extensions

    normalize: bool = True  # standardize observations and scale rewards, to remove their units
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    layer_norm: bool = True  # LayerNorm after the critic's first layer
    actor_norm: bool = True  # LayerNorm after the actor's first layer
    saturation_cost: NonNegativeFloat = 0.02  # penalty on the actor where tanh is saturated
    first_noise: NonNegativeFloat = 0.0  # exploration std that decays to expl_noise by mid-run


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int, layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(input_dim, hidden_dim))
    if layer_norm:
        layers.append(nn.LayerNorm(hidden_dim, elementwise_affine=False))
    layers.append(nn.ReLU(inplace=True))
    layers.append(nn.Linear(hidden_dim, hidden_dim))
    layers.append(nn.ReLU(inplace=True))
    layers.append(nn.Linear(hidden_dim, output_dim))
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
        capacity = min(args.buffer_size, args.total_timesteps)
        self.storage = allocate_storage(capacity, sum(self.field_dims))
        self.insert_count = 0

    def __len__(self) -> int:
        return min(self.insert_count, len(self.storage))

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        row = np.concatenate([obs, action, reward, next_obs, terminated], axis=None)
        self.storage[self.insert_count % len(self.storage)] = row
        self.insert_count += 1

    def sample(self) -> Batch:
        indices = torch.randint(len(self), size=[self.args.batch_size])
        rows = torch.from_numpy(self.storage).index_select(0, indices).to(self.args.device)
        return Batch(*rows.split_with_sizes(self.field_dims, dim=1))

    def get_all(self) -> Batch:
        rows = torch.from_numpy(self.storage[: len(self)])
        return Batch(*rows.split_with_sizes(self.field_dims, dim=1))


class Agent(nn.Module):
    """The actor, the critic, their target networks and the update."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.obs_dim = obs_dim
        self.action_dim = action_dim
        self.actor = Actor(obs_dim, action_dim, args)
        self.critic = Critic(obs_dim, action_dim, args)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critic = copy.deepcopy(self.critic)

        # Buffers are saved with the policy, and can change without recompiling the update.
        self.gamma = nn.Buffer(torch.tensor(args.gamma))
        self.learning_rate = nn.Buffer(torch.tensor(args.learning_rate))
        self.obs_mean = nn.Buffer(torch.zeros(obs_dim))
        self.obs_std = nn.Buffer(torch.ones(obs_dim))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        self.statistics_step = nn.Buffer(torch.tensor(0))

        self.to(args.device)
        self.eval()  # if you add dropout or BatchNorm, it trains only inside training_mode
        self.optimizers = {"actor": Adam(self.actor), "critic": Adam(self.critic)}

    def forward(self, obs: Tensor, actor: nn.Module | None = None) -> Tensor:
        """Return deterministic actions in [-1, 1]. Parameter noise passes its own actor."""
        actor = self.actor if actor is None else actor
        return actor(self.normalize_obs(obs)).tanh()

    @torch.inference_mode()
    def act(self, obs: np.ndarray, actor: nn.Module | None = None) -> np.ndarray:
        """Return the deterministic action for one observation."""
        obs_batch = torch.from_numpy(np.array(obs, dtype=np.float32, ndmin=2))
        return self(obs_batch.to(self.args.device), actor).cpu().numpy()[0]

    @torch.inference_mode()
    def predict_values(self, obs: Tensor) -> Tensor:
        """Return Q(s, actor(s)) in the units of the env's rewards."""
        return self.reward_scale * self.critic(self.normalize_obs(obs), self(obs))

    def update(self, raw_batch: Batch) -> dict[str, Tensor]:
        """Update the critic, the actor and the targets. Return metrics."""
        batch = self.normalize_batch(raw_batch)
        td_target = self.compute_td_target(batch)
        with training_mode(self.critic):
            q_values = self.critic(batch.obs, batch.action)
        critic_loss = F.mse_loss(q_values, td_target)  # (3)
        self.optimizers["critic"].minimize(critic_loss, self.learning_rate)

        actor_loss = self.compute_actor_loss(batch.obs)
        self.optimizers["actor"].minimize(actor_loss, self.learning_rate)

        update_target(self.target_actor, self.actor, self.args.tau)
        update_target(self.target_critic, self.critic, self.args.tau)
        return {
            "losses/qf1_values": self.reward_scale * q_values.detach().mean(),
            "losses/qf1_loss": self.reward_scale**2 * critic_loss.detach(),
            "losses/actor_loss": self.reward_scale * actor_loss.detach(),
        }

    @torch.no_grad()
    def compute_td_target(self, batch: Batch) -> Tensor:
        next_action = self.target_actor(batch.next_obs).tanh()  # (1)
        next_q = self.target_critic(batch.next_obs, next_action)  # [batch, 1]
        return batch.reward + self.gamma * (1 - batch.terminated) * next_q  # (2)

    def compute_actor_loss(self, obs: Tensor) -> Tensor:
        with training_mode(self.actor):
            preactivation = self.actor(obs)
        actor_loss = -self.critic(obs, preactivation.tanh()).mean()  # (4)
        # Once tanh saturates, no gradient from the critic can bring the action back.
        saturation = (preactivation.abs() - MAX_PREACTIVATION).relu()
        return actor_loss + self.args.saturation_cost * saturation.square().mean()

    def normalize_obs(self, obs: Tensor) -> Tensor:
        return (obs - self.obs_mean) / self.obs_std

    def normalize_batch(self, batch: Batch) -> Batch:
        has_seen_reward = self.reward_scale > 0
        return batch._replace(
            obs=self.normalize_obs(batch.obs),
            reward=torch.where(has_seen_reward, batch.reward / self.reward_scale, 0),
            next_obs=self.normalize_obs(batch.next_obs),
        )


@torch.no_grad()
def update_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    for target_parameter, parameter in zip(target.parameters(), source.parameters(), strict=True):
        target_parameter.lerp_(parameter, tau)  # (5)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)


def update_statistics(agent: Agent, transitions: Batch, step: int) -> None:
    """Fit the normalization, so that learning does not depend on the units of the env."""
    obs_std, obs_mean = torch.std_mean(transitions.obs, dim=0, correction=0)
    obs_range = transitions.obs.amax(dim=0) - transitions.obs.amin(dim=0)
    obs_std = obs_std.clamp(min=obs_range / MAX_NORMALIZED_VALUE)
    agent.obs_mean.copy_(obs_mean)
    agent.obs_std.copy_(torch.where(obs_range > 0, obs_std, math.inf))  # a constant maps to 0

    # A new reward scale shifts every Q-value, so it is set once, by the first nonzero rewards.
    # After that it grows only to keep an outlier within MAX_NORMALIZED_VALUE.
    magnitudes = transitions.reward.abs()
    is_first_fit = agent.statistics_step == 0
    if is_first_fit or agent.reward_scale == 0:
        agent.reward_scale.copy_(magnitudes.sum() / magnitudes.count_nonzero().clamp(min=1))
    agent.reward_scale.clamp_(min=magnitudes.max().item() / MAX_NORMALIZED_VALUE)
    agent.statistics_step.fill_(step)


class ActionNoise:
    """Ornstein-Uhlenbeck noise whose stationary std is scale. With theta=1 it is Gaussian."""

    def __init__(self, agent: Agent, scale: float, theta: float) -> None:
        self.agent = agent
        self.scale = scale
        self.correlation = 1 - theta
        self.state = np.zeros(agent.action_dim)

    def reset(self) -> None:
        self.state = torch.randn(self.agent.action_dim).numpy()

    def sample_action(self, obs: np.ndarray) -> np.ndarray:
        innovation = math.sqrt(1 - self.correlation**2) * torch.randn(self.agent.action_dim).numpy()
        self.state = self.correlation * self.state + innovation  # (6)
        return (self.agent.act(obs) + self.scale * self.state).clip(-1, 1)

    def update_scale(self, action_std: float, buffer: ReplayBuffer, step: int) -> None:
        self.scale = action_std  # only ParameterNoise needs buffer and step


class ParameterNoise:
    """Each episode uses an actor with perturbed parameters (Plappert et al., arXiv:1706.01905)."""

    def __init__(self, agent: Agent, scale: float) -> None:
        self.agent = agent
        self.scale = scale

    def reset(self) -> None:
        self.perturbed_actor = perturb_network(self.agent.actor, self.scale)

    def sample_action(self, obs: np.ndarray) -> np.ndarray:
        return self.agent.act(obs, self.perturbed_actor)

    def update_scale(self, action_std: float, buffer: ReplayBuffer, step: int) -> None:
        """Adapt scale, so that the root mean square change of the action approaches action_std."""
        if step % PARAM_NOISE_INTERVAL == 0:
            obs = buffer.sample().obs
            perturbed_action = self.agent(obs, perturb_network(self.agent.actor, self.scale))
            distance = F.mse_loss(perturbed_action, self.agent(obs)).sqrt()
            self.scale *= 1.01 if distance < action_std else 1 / 1.01  # (7)


@torch.no_grad()
def perturb_network(network: nn.Module, std: float) -> nn.Module:
    perturbed_network = copy.deepcopy(network)
    for parameter in get_trainable_parameters(perturbed_network):
        parameter += std * torch.randn_like(parameter)
    return perturbed_network


Noise = ActionNoise | ParameterNoise


def make_noise(agent: Agent, args: Args) -> Noise:
    if args.noise == "param":
        # Plappert et al. start at the action std itself.
        return ParameterNoise(agent, scale=max(args.expl_noise, args.first_noise) / 10)
    return ActionNoise(agent, scale=args.expl_noise, theta=OU_THETA if args.noise == "ou" else 1)


def sample_random_action(agent: Agent) -> np.ndarray:
    return 2 * torch.rand(agent.action_dim).numpy() - 1


def train_step(
    run: "Run", agent: Agent, update: Callable, buffer: ReplayBuffer, noise: Noise
) -> dict[str, Any]:
    """Apply the schedules, and update the agent. Return the metrics to log."""
    args = run.args
    if args.normalize and run.step >= STATISTICS_GROWTH * agent.statistics_step.item():
        update_statistics(agent, buffer.get_all(), run.step)

    progress = run.step / args.total_timesteps
    decay = max(0, 1 - 2 * progress)  # from 1 at the start to 0 at mid-run
    extra_std = decay * max(0, args.first_noise - args.expl_noise)
    noise.update_scale(args.expl_noise + extra_std, buffer, run.step)
    metrics = {"charts/noise_scale": noise.scale}

    learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
    agent.learning_rate.fill_(learning_rate)
    agent.gamma.fill_(args.gamma)  # an older checkpoint may hold a smaller discount
    metrics["charts/learning_rate"] = learning_rate
    metrics |= update(buffer.sample())
    return metrics


def run_training_loop(
    run: "Run", agent: Agent, buffer: ReplayBuffer, env: gym.Env, eval_env: "EnvAdapter | None"
) -> None:
    args = run.args
    noise = make_noise(agent, args)
    load_checkpoint(run, agent, buffer, noise)
    warmup_steps = max(args.learning_starts, 1)  # the statistics need at least one transition
    with (
        run.start(),
        compile_update(agent, update_count=args.total_timesteps) as update,
    ):
        done = True
        while not run.should_stop():
            if done:
                obs, _ = env.reset(seed=int(torch.randint(2**31, size=())))
                rewards: list[float] = []
            if len(rewards) % MAX_EPISODE_LENGTH == 0:  # a new episode, or a very long one
                noise.reset()

            run.step += 1
            if run.step <= warmup_steps:
                action = sample_random_action(agent)
            else:
                action = noise.sample_action(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            # A truncated episode still bootstraps, so only `terminated` is stored.
            buffer.add(obs, action, float(reward), next_obs, terminated)
            obs = next_obs
            rewards.append(float(reward))
            done = terminated or truncated
            if done:
                run.log_episode(rewards)

            if run.step >= warmup_steps:  # the last warm-up step fits the normalization
                run.train_metrics |= train_step(run, agent, update, buffer, noise)
            if run.is_evaluation_due():
                evaluate_and_save_policy(run, agent, eval_env)
            # An env cannot be saved, so a checkpoint waits for the end of the episode.
            can_save = done or len(rewards) >= MAX_EPISODE_LENGTH or run.should_stop()
            if run.is_checkpoint_due and can_save:
                save_checkpoint(run, agent, buffer, noise)

        if args.capture_video and eval_env:
            record_videos(agent, eval_env, run.directory)
        run.finish()


def train(args: Args, env_fn: EnvFactory | None = None) -> Agent:
    """Train on args.env or on env_fn(). Resume if args.run_dir has a checkpoint."""
    if args.evaluate:
        return evaluate_saved_policy(args.evaluate.expanduser(), args, env_fn)
    with open_envs(args, env_fn) as (env, eval_env):
        agent = make_agent(env, args)
        run = Run(args, env, has_env_fn=env_fn is not None)
        if run.is_finished():
            print(f"Already finished: {run.directory}")
            load_policy(agent, run.directory / "policy.pt")
            return agent
        buffer = ReplayBuffer(agent.obs_dim, agent.action_dim, args)
        with run.lock():
            run_training_loop(run, agent, buffer, env, eval_env)
    return agent


# ==================================================================================================
# Infrastructure: the optimizer, envs, evaluation, the run directory and the command line.
# ==================================================================================================
SCRIPT_PATH = Path(globals().get("__file__", "notebook"))
RELEASE = "0.8.0"
RUN_FORMAT = 2
MIN_COMPILED_UPDATES = 20_000  # fewer updates do not repay compilation
MAX_EXTRA_EVAL_STEPS = 5_000
SOLVED_WINDOW = 100  # episodes whose mean return is compared with reward_threshold
RUNTIME_FLAGS = {"run_dir", "evaluate", "track", "exp_name", "device", "threads", "compile"}
EVALUATION_FLAGS = {"seed", "eval_episodes", "capture_video"}
MIGRATION_HINT = "if an earlier release wrote it, run tools/migrate.py (noiserl-migrate) on it"


class RunError(ValueError):
    """Invalid input. The command line prints it as one line, without a traceback."""


class StorageError(OSError):
    """A failed write to the run directory. The run can resume from its last checkpoint."""


class Adam:
    """Adam (Kingma and Ba, arXiv:1412.6980). torch.optim.Adam would break the compiled graph."""

    def __init__(self, network: nn.Module, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self.betas = betas
        self.parameters = get_trainable_parameters(network)
        self.step = self.parameters[0].new_zeros(())
        self.exp_avgs = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.exp_avg_sqs = [torch.zeros_like(parameter) for parameter in self.parameters]

    def get_state(self) -> list[Tensor]:
        return [self.step, *self.exp_avgs, *self.exp_avg_sqs]

    def minimize(self, loss: Tensor, learning_rate: Tensor) -> None:
        """Take one gradient step on loss."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        beta1, beta2 = self.betas
        self.step.add_(1)
        # 1 - beta**step, written with exp, as Inductor would recompute pow for every element.
        correction1 = 1 - torch.exp(self.step * math.log(beta1))
        correction2 = 1 - torch.exp(self.step * math.log(beta2))
        signed_step_size: Any = -learning_rate * correction2.sqrt() / correction1
        epsilon = 1e-8 * correction2.sqrt()
        with torch.no_grad():
            for parameter, gradient, exp_avg, exp_avg_sq in zip(
                self.parameters, gradients, self.exp_avgs, self.exp_avg_sqs, strict=True
            ):
                exp_avg.lerp_(gradient, 1 - beta1)
                exp_avg_sq.lerp_(gradient * gradient, 1 - beta2)
                parameter.addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(epsilon), value=signed_step_size)


def get_trainable_parameters(network: nn.Module) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


@contextlib.contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    network.train()
    yield
    network.eval()


@contextlib.contextmanager
def compile_update(agent: Agent, update_count: int) -> Iterator[Callable]:
    """Yield agent.update, compiled if args.compile says so or if the run is long."""
    is_forced = agent.args.compile is True
    if agent.args.compile is False or (not is_forced and update_count < MIN_COMPILED_UPDATES):
        yield agent.update
        return
    option = "triton.cudagraphs" if agent.learning_rate.is_cuda else "cpp_wrapper"
    update = torch.compile(  # type: ignore[call-overload]
        agent.update,
        fullgraph=is_forced,
        dynamic=False,
        options={option: True},
        isolate_recompiles=True,  # a process may train many agents
    )
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        try:
            with contextlib.nullcontext() if is_forced else allow_eager_fallback():
                yield update
        except (torch._dynamo.exc.BackendCompilerFailed, torch._dynamo.exc.Unsupported) as error:
            raise RunError(f"--compile failed; try --no-compile ({error})") from error


@contextlib.contextmanager
def allow_eager_fallback() -> Iterator[None]:
    """Let torch run what it cannot compile, and replace its logged tracebacks with one line."""
    config = torch._dynamo.config

    def report_fallback(record: logging.LogRecord) -> bool:
        if not config.disable:
            tqdm.write("Training without compilation; --compile shows the cause.", sys.stderr)
        config.disable = True  # otherwise torch attempts each callee in turn
        return False

    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(suppress_errors=True, disable=config.disable))
        for name, level in [
            ("torch._dynamo.convert_frame", logging.WARNING),
            ("torch._dynamo.symbolic_convert.__graph_breaks", logging.DEBUG),
        ]:
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeFilter, report_fallback)
            logger.setLevel(level)
            logger.addFilter(report_fallback)
        yield


def make_agent(env: gym.Env, args: Args) -> Agent:
    try:
        torch.zeros(1, device=args.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RunError(f"cannot use --device {args.device}; try --device cpu ({error})") from error
    torch.set_num_threads(args.threads)
    seed_generators(args.seed)
    obs_dim = gym.spaces.flatdim(env.observation_space)
    return Agent(obs_dim, gym.spaces.flatdim(env.action_space), args)


def allocate_storage(row_count: int, column_count: int) -> np.ndarray:
    required_bytes = 4 * row_count * column_count
    if required_bytes > psutil.virtual_memory().total:
        raise RunError(
            f"a replay buffer of {row_count} transitions needs {required_bytes / 1e9:.0f} GB, "
            "which exceeds this machine's memory; lower --buffer-size"
        )
    return np.zeros((row_count, column_count), dtype=np.float32)


def seed_generators(seed: int) -> None:
    """Seed torch's generator, and the global ones of Python and NumPy, which an env may use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_generator_states() -> dict[str, Any]:
    name, key, *counters = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *counters),  # torch.load rejects arrays
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


# Environments


def adapt_actions(space: gym.Space) -> tuple[gym.Space, Callable]:
    """Return the agent's action space, and the function that maps its actions into space."""
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded() and space.dtype.kind == "f"):
        raise RunError(
            f"action_space must be a bounded float Box, got {space}; use dqn.py for Discrete"
        )
    center = space.high / 2 + space.low / 2
    half_range = space.high / 2 - space.low / 2

    def rescale_action(action: np.ndarray) -> np.ndarray:
        if not np.isfinite(action).all():
            raise RunError(f"the action must be finite, got {action}; lower --learning-rate")
        action = center + half_range * np.reshape(action, space.shape)
        return action.clip(space.low, space.high).astype(space.dtype)

    return gym.spaces.Box(-1, 1, shape=(center.size,)), rescale_action


def check_observation(space: gym.Space, obs: Any) -> None:
    """Reject an observation that does not fit space. The bounds of a Box are not enforced."""
    if isinstance(space, gym.spaces.Box):
        if np.size(obs) != space.low.size:
            raise RunError(f"the observation must have shape {space.shape}, got {np.shape(obs)}")
        if not np.isfinite(obs).all():
            raise RunError(f"the observation must be finite, got {obs}")
    elif isinstance(space, gym.spaces.Dict) and isinstance(obs, dict) and set(space) <= set(obs):
        for key, subspace in space.items():
            check_observation(subspace, obs[key])
    elif (
        isinstance(space, gym.spaces.Tuple) and isinstance(obs, Sequence) and len(obs) == len(space)
    ):
        for subspace, part in zip(space, obs, strict=True):
            check_observation(subspace, part)
    elif not space.contains(obs):
        raise RunError(f"the observation must be in {space}, got {obs!r}")


class EnvAdapter(gym.Wrapper):
    """Flattens observations, converts the agent's actions, and validates what the env returns."""

    def __init__(self, env: gym.Env, time_limit: int | None) -> None:
        super().__init__(env)
        self.time_limit = time_limit or MAX_EPISODE_LENGTH  # steps that an evaluation scores
        self.action_space, self.convert_action = adapt_actions(env.action_space)
        self.raw_space = env.observation_space
        if not self.raw_space.is_np_flattenable:
            raise RunError(f"observation_space must have a fixed size, got {self.raw_space}")
        self.observation_space = gym.spaces.flatten_space(self.raw_space)
        signature = inspect.signature(env.unwrapped.reset)
        try:
            signature.bind(seed=0, options=None)
        except TypeError as error:
            raise RunError(f"reset must accept seed and options, got reset{signature}") from error

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise RunError(f"reset must return (obs, info), got {result!r}")
        obs, info = result
        return self.flatten_obs(obs), info

    def step(self, action: Any) -> tuple:
        result: tuple = self.env.step(self.convert_action(action))
        if len(result) != 5:
            raise RunError(f"step must return Gymnasium's 5 values, got {len(result)}")
        obs, reward, terminated, truncated, info = result
        if np.ndim(reward) > 0 or not math.isfinite(reward):
            raise RunError(f"the reward must be a finite scalar, got {reward!r}")
        return self.flatten_obs(obs), float(reward), bool(terminated), bool(truncated), info

    def flatten_obs(self, obs: Any) -> Any:
        check_observation(self.raw_space, obs)
        return gym.spaces.flatten(self.raw_space, obs)  # a copy, as an env may reuse its array


def require_module(name: str, flag: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise RunError(f"{flag} needs the module {name}, which was not found; pip install it")


def make_registered_env(env_id: str, render_mode: str | None) -> gym.Env:
    """Create the env without its registered time limit."""
    if re.fullmatch(r"\w+BulletEnv-v0", env_id):
        env_id = f"pybullet_envs_gymnasium:{env_id}"
    if not re.fullmatch(r"([^:]+:)?[^:]+", env_id):
        raise RunError(f"--env must have the form id or module:id, got {env_id!r}")
    sys.path.append("")  # the module of module:id may be in the working directory
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    try:
        return gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        if isinstance(error, ImportError) and error.name:  # an import in the env's own code
            raise
        raise RunError(
            f"cannot create --env {env_id} ({error}); pip install its package, "
            "specify module:id, or call train(args, env_fn)"
        ) from error


def make_env(args: Args, env_fn: EnvFactory | None = None, *, evaluation: bool = False) -> Any:
    """Create the env as the agent sees it. An evaluation env ignores a registered time limit."""
    needs_video = evaluation and args.capture_video
    env: Any
    if env_fn:
        env = env_fn()
        has_limit = env.has_wrapper_attr("_max_episode_steps")
        time_limit = env.get_wrapper_attr("_max_episode_steps") if has_limit else None
    else:
        env = make_registered_env(args.env, render_mode="rgb_array" if needs_video else None)
        time_limit = gym.spec(env.spec.id).max_episode_steps
    try:
        env = EnvAdapter(env, time_limit)
        env.reset(seed=0)  # also discards PyBullet's first episode, which is not reproducible
        trial_action = np.zeros(env.action_space.shape)
        env.step(trial_action)  # finds errors before the run directory exists
        if needs_video:
            check_video_support(env)
    except BaseException:
        env.close()
        raise
    if time_limit and not evaluation:
        return gym.wrappers.TimeLimit(env, time_limit)
    return env


def check_video_support(env: gym.Env) -> None:
    require_module("moviepy", flag="--capture-video")
    if env.render_mode != "rgb_array":
        raise RunError(f"--capture-video needs render_mode 'rgb_array', got {env.render_mode!r}")
    try:
        env.render()
    except gym.error.DependencyNotInstalled as error:
        raise RunError(f"--capture-video cannot render the env: {error}") from error


@contextlib.contextmanager
def open_envs(args: Args, env_fn: EnvFactory | None) -> Iterator[tuple[gym.Env, EnvAdapter | None]]:
    """Yield the training env and the evaluation env, and close them afterward."""
    if args.capture_video and args.eval_episodes == 0:
        raise RunError("--capture-video needs --eval-episodes of at least 1, got 0")
    seed_generators(args.seed)
    with make_env(args, env_fn) as env:
        if args.eval_episodes == 0:
            yield env, None
            return
        seed_generators(args.seed)  # a constructor that draws random numbers builds the same env
        with make_env(args, env_fn, evaluation=True) as eval_env:
            if eval_env.unwrapped is env.unwrapped:
                raise RunError("env_fn must return a new env on each call, or set eval_episodes=0")
            yield env, eval_env


# Evaluation


class Episode(NamedTuple):
    observations: list[np.ndarray]
    rewards: list[float]
    terminated: bool


def run_episodes(agent: Agent, env: gym.Env, count: int, max_steps: int) -> Iterator[Episode]:
    """Roll out the deterministic policy from fixed seeds, leaving the generators as they were."""
    first_seed = 1000 * agent.args.seed
    for seed in range(first_seed, first_seed + count):
        generator_states = get_generator_states()
        seed_generators(seed)
        obs, _ = env.reset(seed=seed)
        observations = []
        rewards = []
        for _ in range(max_steps):
            observations.append(obs)
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            rewards.append(float(reward))
            if terminated or truncated:
                break
        set_generator_states(generator_states)
        yield Episode(observations, rewards, terminated)


def compute_discounted_returns(rewards: list[float], gamma: float) -> list[float]:
    returns = list(rewards)
    for index in reversed(range(len(returns) - 1)):
        returns[index] += gamma * returns[index + 1]
    return returns


def evaluate_policy(agent: Agent, env: EnvAdapter) -> dict[str, Any]:
    """Return the mean return, and the bias of the predicted values against Monte Carlo returns."""
    gamma = float(agent.gamma)
    # A truncated return looks like overestimation, so continue until gamma**horizon <= 0.01.
    horizon = math.ceil(math.log(0.01) / math.log(np.clip(gamma, 1e-9, 1 - 1e-9)))
    max_steps = env.time_limit + min(horizon, MAX_EXTRA_EVAL_STEPS)
    episode_returns = []
    value_pairs = []  # for each episode, the predicted value and the return of each valid state
    for episode in run_episodes(agent, env, agent.args.eval_episodes, max_steps):
        episode_returns.append(sum(episode.rewards[: env.time_limit]))
        obs = torch.from_numpy(np.array(episode.observations, dtype=np.float32))
        values = agent.predict_values(obs.to(agent.args.device)).tolist()
        pairs = np.column_stack([values, compute_discounted_returns(episode.rewards, gamma)])
        # Without termination, a state is valid if at least `horizon` rewards follow it.
        valid_count = len(pairs) if episode.terminated else max(0, len(pairs) + 1 - horizon)
        value_pairs.append(pairs[: min(valid_count, env.time_limit)])

    q_predicted = q_true = bias = None
    if all(len(pairs) > 0 for pairs in value_pairs):
        q_predicted, q_true = np.vstack(value_pairs).mean(axis=0).tolist()
        bias = q_predicted - q_true
    return {
        "eval/return": sum(episode_returns) / len(episode_returns),
        "eval/q_predicted": q_predicted,
        "eval/q_true": q_true,
        "eval/bias": bias,
    }


def is_solved(run: "Run", agent: Agent, env: EnvAdapter | None) -> bool:
    """Return whether the training episodes, and then the current policy, reach the threshold."""
    if run.state["solved_step"] is None:
        return False
    if env is None:
        return True
    if run.state["summary"]["eval/return"] < run.reward_threshold:
        return False
    episodes = run_episodes(agent, env, SOLVED_WINDOW, env.time_limit)
    return sum(sum(episode.rewards) for episode in episodes) / SOLVED_WINDOW >= run.reward_threshold


def evaluate_and_save_policy(run: "Run", agent: Agent, env: EnvAdapter | None) -> None:
    convert_to_finite_scalars(run.train_metrics)  # raises, so a diverged policy is not saved
    if env:
        metrics = evaluate_policy(agent, env)
        run.log_evaluation(metrics)
        if metrics["eval/return"] > run.state["best_return"]:
            run.state["best_return"] = metrics["eval/return"]
            run.write_torch("best_policy.pt", agent.state_dict())
    run.write_torch("policy.pt", agent.state_dict())
    run.state["is_stopped"] = run.args.stop_when_solved and is_solved(run, agent, env)
    run.is_checkpoint_due = True


def record_videos(agent: Agent, env: EnvAdapter, directory: Path) -> None:
    recorder: Any = gym.wrappers.RecordVideo(
        env, str(directory / "videos"), episode_trigger=lambda episode_index: True
    )
    for _ in run_episodes(agent, recorder, agent.args.eval_episodes, env.time_limit):
        recorder.stop_recording()


def evaluate_saved_policy(path: Path, args: Args, env_fn: EnvFactory | None) -> Agent:
    """Print the evaluation of a policy file or of a run directory's policy, as JSON."""
    if args.run_dir or args.track or args.compile:
        raise RunError("--evaluate does not train or log; remove --run-dir, --track and --compile")
    if args.eval_episodes == 0:
        raise RunError("--evaluate needs --eval-episodes of at least 1, got 0")
    seed_generators(args.seed)
    with make_env(args, env_fn, evaluation=True) as env:
        run = Run(args, env, has_env_fn=env_fn is not None)
        agent = make_agent(env, args)
        load_policy(agent, path / "policy.pt" if path.is_dir() else path)
        metrics = evaluate_policy(agent, env)
        if args.capture_video:
            record_videos(agent, env, run.directory)
    print(json.dumps(metrics))
    return agent


# The run directory


def load_policy(agent: Agent, path: Path) -> None:
    """Load the weights. A buffer that the file lacks keeps its initial value."""
    if not path.exists():
        raise RunError(f"{path} does not exist; train the run to its first evaluation")
    try:
        state = torch.load(path, map_location="cpu")
        agent.load_state_dict(dict(agent.named_buffers(recurse=False)) | state)
    except Exception as error:
        raise RunError(f"cannot load {path}; {MIGRATION_HINT} ({error!r})") from error


def save_checkpoint(run: "Run", agent: Agent, buffer: ReplayBuffer, noise: Noise) -> None:
    checkpoint = {
        "agent": agent.state_dict(),
        "optimizers": {name: adam.get_state() for name, adam in agent.optimizers.items()},
        "replay": torch.from_numpy(buffer.storage[: len(buffer)]),
        "noise_scale": noise.scale,
        "generators": get_generator_states(),
        "step": run.step,
        "train_metrics": convert_to_finite_scalars(run.train_metrics),
        "run": run.state,
    }
    run.sync_log()
    run.write_torch("checkpoint.pt", checkpoint)
    run.is_checkpoint_due = False


def load_checkpoint(run: "Run", agent: Agent, buffer: ReplayBuffer, noise: Noise) -> None:
    path = run.directory / "checkpoint.pt"
    if not path.exists():
        if run.has_summary():
            raise RunError(f"cannot extend the run without {path}; restore it")
        return
    try:
        checkpoint = torch.load(path, map_location="cpu", mmap=True)
        agent.load_state_dict(checkpoint["agent"])
        for name, adam in agent.optimizers.items():
            for tensor, saved in zip(adam.get_state(), checkpoint["optimizers"][name], strict=True):
                tensor.copy_(saved)
        run.step = checkpoint["step"]
        run.train_metrics = checkpoint["train_metrics"]
        run.state = checkpoint["run"]
        buffer.insert_count = run.step
        buffer.storage[: len(buffer)] = checkpoint["replay"].numpy()
        noise.scale = checkpoint["noise_scale"]
        set_generator_states(checkpoint["generators"])
    except Exception as error:
        raise RunError(
            f"cannot resume from {path} ({error!r}); restore it and the networks that wrote it, "
            "or delete it to start again"
        ) from error


def convert_to_finite_scalars(metrics: dict[str, Any]) -> dict[str, Any]:
    scalars = {}
    for name, value in metrics.items():
        scalars[name] = value.item() if hasattr(value, "item") else value
        if isinstance(scalars[name], float) and not math.isfinite(scalars[name]):
            raise RunError(f"{name} must be finite, got {value}; lower --learning-rate")
    return scalars


def get_run_directory(args: Args) -> Path:
    if args.evaluate:
        path = args.evaluate.expanduser()
        return path.parent if path.suffix == ".pt" else path
    name = f"{args.exp_name}-{args.env}-{args.seed}-{time.time_ns():x}"
    return (args.run_dir or Path("runs", re.sub(r"[^\w-]", "-", name))).expanduser()


def read_config(directory: Path) -> dict[str, Any]:
    try:
        config = json.loads((directory / "config.json").read_bytes())
        algorithm = config.get("algorithm", config["script"])
        is_supported = config["format"] <= RUN_FORMAT and isinstance(config["args"], dict)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{directory} holds no run ({error}); specify another directory") from error
    if algorithm not in (ALGORITHM, SCRIPT_PATH.stem):
        raise RunError(f"{directory} holds a run of {algorithm}, not {ALGORITHM}; use that script")
    if not is_supported:
        raise RunError(f"{directory} has format {config['format']}; use a newer release")
    return config


def load_args(directory: Path | str) -> Args:
    """Return the flags of the run in directory. A saved flag that Args lacks is ignored."""
    saved_flags = read_config(Path(directory).expanduser())["args"]
    flags = {name: saved_flags[name] for name in saved_flags.keys() & Args.__annotations__.keys()}
    flags |= {"run_dir": directory, "evaluate": None}
    try:
        return Args(**flags)
    except pydantic.ValidationError as error:
        raise RunError(f"in {directory}/config.json, {format_validation_error(error)}") from error


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_validation_error(error: pydantic.ValidationError) -> str:
    return "; ".join(
        f"{format_flag(str(item['loc'][0]))}: {item['msg']}, got {item['input']}"
        if item["loc"]
        else item["msg"]
        for item in error.errors()
    )


class Run:
    """A run directory, with its counters, its metrics log, its progress bar and its W&B run."""

    def __init__(self, args: Args, env: gym.Env, has_env_fn: bool) -> None:
        self.args = args
        self.directory = get_run_directory(args)
        self.log_path = self.directory / "metrics.jsonl"
        self.reward_threshold: Any = env.spec.reward_threshold if env.spec else None
        self.flags = pydantic.TypeAdapter(Args).dump_python(args, mode="json")
        if has_env_fn and args.env == Args.env:  # label the run with the env that it really uses
            self.flags["env"] = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.config: dict[str, Any] = {
            "format": RUN_FORMAT,
            "script": SCRIPT_PATH.stem,
            "algorithm": ALGORITHM,
            "id": os.environ.get("WANDB_RUN_ID") or f"{time.time_ns():x}",
            "env_fn": has_env_fn,
            "args": self.flags,
            "versions": {name: version(name) for name in ("gymnasium", "numpy", "torch")},
        }
        self.config["versions"]["noiserl"] = RELEASE
        self.saved_config = self.config  # a new run has no saved config
        if args.evaluate or any(self.directory.glob("[!.]*")):
            self.saved_config = read_config(self.directory)
            self.config["id"] = self.saved_config["id"]
            self.check_saved_config()

        self.step = 0
        self.train_metrics: dict[str, Any] = {}  # the latest values, logged with each episode
        self.is_checkpoint_due = False
        self.state: dict[str, Any] = {  # the rest of what a checkpoint restores
            "summary": {"solved_episode": None, "wall_seconds": 0},
            "episode_count": 0,
            "recent_returns": [],
            "best_return": -math.inf,
            "solved_step": None,
            "is_stopped": False,
            "log_size": 0,
            "log_checksum": 0,
        }

    def check_saved_config(self) -> None:
        if self.saved_config.get("env_fn") and not self.config["env_fn"]:
            raise RunError(f"{self.directory} was trained with env_fn; call train(args, env_fn)")
        saved_flags = self.saved_config["args"]
        overridable_flags = RUNTIME_FLAGS | (EVALUATION_FLAGS if self.args.evaluate else set())
        if self.is_extension() and not self.args.evaluate:
            overridable_flags.add("total_timesteps")
        differences = [
            f"{format_flag(name)} {saved_flags[name]} (got {value})"
            for name, value in self.flags.items()
            if name not in overridable_flags and saved_flags.get(name, value) != value
        ]
        if differences:
            raise RunError(
                f"{self.directory} was created with {', '.join(differences)}; "
                "use the saved values or another directory"
            )
        is_read_only = self.args.evaluate or self.is_finished()
        if self.saved_config["format"] < RUN_FORMAT and not is_read_only:
            raise RunError(
                f"{self.directory} has format {self.saved_config['format']}; to continue it, "
                "run tools/migrate.py (noiserl-migrate) on it"
            )

    def is_extension(self) -> bool:
        return self.args.total_timesteps > self.saved_config["args"]["total_timesteps"]

    def has_summary(self) -> bool:
        path = self.directory / "summary.json"
        return path.exists() and path.stat().st_size > 0

    def is_finished(self) -> bool:
        return self.has_summary() and not self.is_extension()

    def should_stop(self) -> bool:
        return self.state["is_stopped"] or self.step >= self.args.total_timesteps

    def is_evaluation_due(self) -> bool:
        may_stop = self.args.stop_when_solved and self.step == self.state["solved_step"]
        return self.step % self.args.eval_every == 0 or self.should_stop() or may_stop

    def lock(self) -> contextlib.AbstractContextManager:
        """Create the directory, and keep other processes out of it."""
        if self.args.track:
            require_module("wandb", flag="--track")
        path = self.directory / ".lock"
        try:
            return filelock.FileLock(path, timeout=0).acquire()
        except filelock.Timeout as error:
            message = f"{self.directory} is in use; if no process is running, delete {path}"
            raise RunError(message) from error
        except OSError as error:
            raise RunError(f"cannot write {path} ({error}); specify another --run-dir") from error

    @contextlib.contextmanager
    def start(self) -> Iterator[None]:
        """Write config.json, and open the logs for the duration of the block."""
        saved_log = self.log_path.read_bytes() if self.log_path.exists() else b""
        if zlib.crc32(saved_log[: self.state["log_size"]]) != self.state["log_checksum"]:
            raise RunError(f"{self.log_path} was edited or deleted; restore it to resume the run")
        with (
            self.start_wandb() as self.wandb_run,
            tqdm(total=self.args.total_timesteps, initial=self.step, disable=None) as self.progress,
        ):
            (self.directory / "summary.json").unlink(missing_ok=True)  # an extended run has one
            self.write_json("config.json", self.config)
            with self.open_log() as file:
                file.truncate(self.state["log_size"])  # discard the rows that follow the checkpoint
            tqdm.write(f"Run directory: {self.directory}")
            self.start_time = time.perf_counter() - self.state["summary"]["wall_seconds"]
            try:
                yield
            except RunError as error:
                raise RunError(f"at step {self.step}, {error}") from error

    @contextlib.contextmanager
    def start_wandb(self) -> Iterator[Any]:
        if not self.args.track:
            yield None
            return
        import wandb

        env_id = self.flags["env"]
        try:
            wandb_run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "noiserl"),
                group=os.environ.get("WANDB_RUN_GROUP", f"{self.args.exp_name}-{env_id}"),
                id=self.config["id"],
                name=self.directory.name,
                config=self.flags | {"algorithm": ALGORITHM, "env_id": env_id},
                resume="allow",
            )
        except wandb.Error as error:
            raise RunError(f"cannot --track ({error}); log in or set WANDB_MODE=offline") from error
        try:
            wandb_run.define_metric("*", step_metric="global_step")
            if SCRIPT_PATH.is_file() and not wandb_run.disabled:
                # Save a copy, or an offline run would upload later edits.
                wandb_run.save(shutil.copy(SCRIPT_PATH, wandb_run.dir), base_path=wandb_run.dir)
            yield wandb_run
            for path in self.directory.glob("videos/*"):
                wandb_run.log({path.stem: wandb.Video(str(path), format="mp4")})
        except BaseException:
            wandb_run.finish(exit_code=1)
            raise
        wandb_run.finish()

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        elapsed_seconds = time.perf_counter() - self.start_time
        row = {"global_step": self.step} | convert_to_finite_scalars(metrics)
        row["charts/SPS"] = round(self.step / elapsed_seconds, 1)
        line = json.dumps(row).encode() + b"\n"
        with self.open_log() as file:
            file.write(line)
        self.state["log_size"] += len(line)
        self.state["log_checksum"] = zlib.crc32(line, self.state["log_checksum"])
        self.state["summary"]["wall_seconds"] = elapsed_seconds
        self.progress.update(self.step - self.progress.n)
        if self.wandb_run:
            self.wandb_run.log(row)

    def log_episode(self, rewards: list[float]) -> None:
        """Log a training episode, and record the first one that solves the env."""
        metrics = {"charts/episodic_return": sum(rewards), "charts/episodic_length": len(rewards)}
        self.log_metrics(metrics | self.train_metrics)
        recent_returns = [*self.state["recent_returns"], sum(rewards)][-SOLVED_WINDOW:]
        self.state["recent_returns"] = recent_returns
        self.state["episode_count"] += 1
        mean_return = sum(recent_returns) / len(recent_returns)
        self.progress.set_postfix_str(f"return {mean_return:.4g}", refresh=False)
        if self.reward_threshold is None or self.state["solved_step"]:
            return
        if len(recent_returns) == SOLVED_WINDOW and mean_return >= self.reward_threshold:
            self.state["summary"]["solved_episode"] = self.state["episode_count"]
            self.state["solved_step"] = self.step

    def log_evaluation(self, metrics: dict[str, Any]) -> None:
        metrics = convert_to_finite_scalars(metrics)
        self.log_metrics(metrics)
        self.state["summary"] |= metrics
        items = [f"{name} {value:.5g}" for name, value in metrics.items() if value is not None]
        tqdm.write("  ".join([f"global_step {self.step}", *items]))

    def finish(self) -> None:
        self.write_json("summary.json", self.state["summary"] | {"global_step": self.step})

    def open_log(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return open_for_writing(self.log_path, mode="ab")

    def sync_log(self) -> None:
        with self.open_log() as file:
            os.fsync(file.fileno())

    def write_json(self, filename: str, data: dict[str, Any]) -> None:
        with open_atomic(self.directory / filename) as file:
            file.write(json.dumps(data, indent=2).encode())

    def write_torch(self, filename: str, data: dict[str, Any]) -> None:
        with open_atomic(self.directory / filename) as file:
            torch.save(data, file)


@contextlib.contextmanager
def open_for_writing(path: Path, mode: Literal["ab", "wb"]) -> Iterator[BinaryIO]:
    try:
        with open(path, mode) as file:
            yield file
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        raise StorageError(f"cannot write {path} ({error}); check the free disk space") from error


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Replace path, so that a kill or a power cut leaves either the old file or the new one."""
    temporary_path = path.with_name(f".tmp-{path.name}")
    try:
        with open_for_writing(temporary_path, mode="wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


# The command line


def normalize_argv(argv: list[str]) -> list[str]:
    """Rewrite `--flag=True` and `--count=1e6`, which W&B sweeps emit and tyro rejects."""
    tokens: list[str] = []
    for argument in argv:
        tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
        if len(tokens) < 2 or not tokens[-2].startswith("--"):
            continue
        name = tokens[-2].removeprefix("--").replace("-", "_")
        value = tokens[-1].lower()
        flag_type = bool if name == "compile" else type(getattr(Args, name, None))
        if flag_type is bool and value in ("true", "false"):
            tokens[-2:] = [format_flag(name if value == "true" else f"no_{name}")]
        elif flag_type is int and re.fullmatch(r"\d+(\.\d*)?(e\+?\d+)?", value):
            tokens[-1] = f"{float(value):.15g}"
    return tokens


def parse_flags(argv: list[str], defaults: Args) -> Args:
    """Run tyro, and turn its multi-line error box into a RunError."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            return tyro.cli(Args, args=normalize_argv(argv), default=defaults)
    except SystemExit as error:
        if isinstance(error.__context__, pydantic.ValidationError):
            raise RunError(format_validation_error(error.__context__)) from None
        if error.code:
            raise RunError(re.sub("[─│╭╮╰╯]", " ", stderr.getvalue())) from None
        raise


def parse_args(argv: list[str]) -> Args:
    """Parse the command line. An existing run supplies the flags that are not given."""
    args = parse_flags(argv, defaults=Args())
    directory = get_run_directory(args)
    if args.evaluate or (directory / "config.json").exists():
        defaults = load_args(directory)
        if args.evaluate:
            for name in RUNTIME_FLAGS | {"capture_video"}:
                setattr(defaults, name, getattr(Args, name))
            defaults.eval_episodes = defaults.eval_episodes or Args.eval_episodes
        return parse_flags(argv, defaults)
    args.run_dir = directory
    return args


def format_resume_hint(directory: Path | None) -> str:
    if directory is None or not (directory / "config.json").expanduser().exists():
        return ""
    command = [sys.executable, sys.argv[0], "--run-dir", str(directory)]
    return f"; resume with: {shlex.join(command)}"


def main(env_fn: EnvFactory | None = None) -> None:
    run_dir = None
    try:
        args = parse_args(sys.argv[1:])
        run_dir = args.run_dir
        train(args, env_fn)
    except KeyboardInterrupt:
        print(f"interrupted{format_resume_hint(run_dir)}", file=sys.stderr)
        sys.exit(130)
    except StorageError as error:
        sys.exit(f"{error}{format_resume_hint(run_dir)}")
    except RunError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main()
