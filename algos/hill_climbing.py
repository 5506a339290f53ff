# /// script
# requires-python = "==3.11.*"
# dependencies = [
#   "filelock", "gymnasium[classic-control]>=1.4", "moviepy", "pydantic>=2.10", "tqdm",
#   "tyro>=1.0.16", "wandb>=0.32", "pybullet-envs-gymnasium; sys_platform == 'linux'",
# ]
# ///
"""Hill climbing with adaptive noise. Stekolshchik, arXiv:2006.14167, appendix A.

The policy is linear. Each episode tries the best weights plus noise, and keeps them unless their
discounted return is lower. The noise shrinks after a success, and grows after a failure.

  (1) weights = best weights + N(0, std^2)
  (2) G = sum_k gamma^k reward_k
  (3) std <- std / noise_factor if G >= the best G, else std * noise_factor

Departures from the paper are the Args marked "paper", and those under "Extensions". The paper's
listing also modifies the best weights in place, and its noise is never negative.

  python hill_climbing.py --env CartPole-v0
"""

import contextlib
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import tyro
from gymnasium.spaces import Box, Discrete, flatdim
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tqdm import tqdm

ALGORITHM = "hill_climbing"
ACCEPTS_1E6 = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=lambda tokens: float(tokens[0]),  # pydantic rejects a fraction
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
Steps = Annotated[PositiveInt, ACCEPTS_1E6]
EnvFactory = Callable[[], gym.Env]
VALIDATION = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


@pydantic.dataclasses.dataclass(config=VALIDATION)
class Args:
    # Experiment
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "CartPole-v1"  # id or module:id
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: Steps = 500_000  # env steps
    stop_when_solved: bool = True  # stop when 100 episodes average the env's reward_threshold
    eval_episodes: NonNegativeInt = 5  # episodes of the final evaluation
    run_dir: Path | None = None  # run directory; by default a new one under runs/
    capture_video: bool = False  # record the episodes of the final evaluation
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory

    # Algorithm
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.99  # discount factor
    noise_scale: NonNegativeFloat = 0.5  # initial std of the noise, and of the weights
    noise_factor: Annotated[float, Field(ge=1)] = 8.0  # 1 fixes the std (paper: 2)
    noise_min: NonNegativeFloat = 0.001  # lower bound on the std
    noise_max: NonNegativeFloat = 4.0  # upper bound on the std (paper: 2)

    # Extensions
    single_feature: bool = True  # perturb the weights of one observation feature at a time
    normalize_weights: bool = True  # for Discrete actions, scale the best weights to an RMS of 1
    escape_plateaus: bool = True  # a tie below the env's reward_threshold increases the std
    reevaluate_after: NonNegativeInt = 25  # failures in a row that discard the best G; 0: never

    def __post_init__(self) -> None:
        if not self.noise_min <= self.noise_scale <= self.noise_max:
            raise ValueError(f"--noise-scale must be in [{self.noise_min}, {self.noise_max}]")


class Agent:
    def __init__(self, env: Any, args: Args) -> None:
        self.args = args
        self.is_discrete = isinstance(env.action_space, Discrete)
        threshold = getattr(env.unwrapped.spec, "reward_threshold", None)
        self.reward_threshold = math.inf if threshold is None else threshold
        self.rng = np.random.default_rng([args.seed, 1])  # independent of the env's generator
        self.noise_std = args.noise_scale
        shape = (flatdim(env.action_space), flatdim(env.observation_space))
        self.best_weights = self.rng.normal(scale=self.noise_std, size=shape)
        self.best_return = -math.inf
        self.failure_count = 0  # since the last success

    def sample_weights(self, episode_index: int) -> np.ndarray:
        if 0 < self.args.reevaluate_after <= self.failure_count:
            self.best_return = -math.inf  # it may have been luck, so measure it again
            return self.best_weights
        noise = self.rng.normal(scale=self.noise_std, size=self.best_weights.shape)
        if self.args.single_feature:
            obs_dim = noise.shape[1]
            noise[:, np.arange(obs_dim) != episode_index % obs_dim] = 0
        return self.best_weights + noise  # (1)

    def update(self, weights: np.ndarray, rewards: list[float]) -> None:
        args = self.args
        discounted_return = np.sum(args.gamma ** np.arange(len(rewards)) * rewards)  # (2)
        is_success = discounted_return >= self.best_return
        # Less noise after a tie gives more ties, which suits only a policy that is good enough.
        is_plateau = discounted_return == self.best_return and sum(rewards) < self.reward_threshold
        if is_success and not (args.escape_plateaus and is_plateau):
            self.noise_std = max(self.noise_std / args.noise_factor, args.noise_min)  # (3)
        else:
            self.noise_std = min(self.noise_std * args.noise_factor, args.noise_max)

        self.failure_count += 1
        if is_success:
            self.failure_count = 0
            self.best_return = discounted_return
            self.best_weights = weights
            if args.normalize_weights and self.is_discrete and weights.any():
                # Scaling preserves the argmax, and keeps the weights from outgrowing the noise.
                self.best_weights = weights / np.sqrt(np.mean(weights**2))


def select_action(weights: np.ndarray, obs: np.ndarray, space: Any) -> Any:
    outputs = weights @ obs
    if isinstance(space, Discrete):
        return int(space.start + outputs.argmax())
    action = space.low + (space.high - space.low) * (outputs.reshape(space.shape) + 1) / 2
    return action.clip(space.low, space.high).astype(space.dtype)


def run_episode(
    weights: np.ndarray, env: Any, seed: int | None = None, max_steps: float = math.inf
) -> list[float] | None:
    """Return the rewards of one episode, or None if it is longer than max_steps."""
    obs, _ = env.reset(seed=seed)
    rewards: list[float] = []
    while len(rewards) < max_steps:
        action = select_action(weights, obs, env.action_space)
        obs, reward, terminated, truncated, _ = env.step(action)
        if not (math.isfinite(reward) and np.isfinite(obs).all()):
            raise UsageError(f"the reward and observation must be finite, got {reward} and {obs}")
        rewards.append(reward)
        if terminated or truncated or len(rewards) == MAX_EPISODE_LENGTH:
            return rewards
    return None


def run_training_loop(agent: Agent, env: gym.Env, run: "Run") -> tuple[int, int | None]:
    """Return the number of steps taken, and the episode that solved the env."""
    args = agent.args
    step = 0
    episode_returns: list[float] = []
    solved_episode = None
    while not (args.stop_when_solved and solved_episode):
        weights = agent.sample_weights(episode_index=len(episode_returns))
        rewards = run_episode(weights, env, max_steps=args.total_timesteps - step)
        if rewards is None:
            return args.total_timesteps, solved_episode
        step += len(rewards)
        run.log_episode(step, rewards, {"charts/noise_scale": agent.noise_std})
        agent.update(weights, rewards)

        episode_returns.append(sum(rewards))
        mean_return = np.mean(episode_returns[-100:])
        if len(episode_returns) >= 100 and mean_return >= agent.reward_threshold:
            solved_episode = solved_episode or len(episode_returns)
    return step, solved_episode


def train(args: Args, env_fn: EnvFactory | None = None) -> np.ndarray:
    """Train on args.env or on env_fn(). Return the weights of the policy `weights @ obs`."""
    with seed_generators(args.seed), contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(args, env_fn))
        run = Run(build_config(args, factory_env=env if env_fn else None), stack)
        if not run.is_finished():
            run.start()
            agent = Agent(env, args)
            step, solved_episode = run_training_loop(agent, env, run)
            run.save("policy.npz", {"weights": agent.best_weights})
            run.log_evaluation(step, evaluate_policy(agent, env, run) if args.eval_episodes else {})
            run.save("summary.json", run.summary | {"solved_episode": solved_episode})
        return np.load(run.directory / "policy.npz")["weights"]


# Infrastructure: envs, evaluation, the run directory and the command line

MAX_EPISODE_LENGTH = 50_000  # replaces the time limit of an env that has none
RUN_FORMAT = 3
# These keys of config.json and of its args do not affect the result.
MUTABLE_KEYS = {"script", "args", "versions", "run_dir", "capture_video", "track", "exp_name"}


def make_env(args: Args, env_fn: EnvFactory | None = None) -> gym.Env:
    module = "pybullet_envs_gymnasium:" if re.fullmatch(r"\w+BulletEnv-v0", args.env) else ""
    options: dict[str, Any] = {"render_mode": "rgb_array"} if args.capture_video else {}
    env = env_fn() if env_fn else gym.make(module + args.env, **options)
    if env.has_wrapper_attr("update_running_mean"):
        raise UsageError("remove NormalizeObservation and NormalizeReward, whose statistics drift")
    env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward, float).item())
    space = env.action_space
    is_box = isinstance(space, Box) and space.is_bounded() and space.dtype.kind == "f"
    if not (is_box or isinstance(space, Discrete)):
        raise UsageError(f"action_space must be Discrete or a bounded float Box, got {space}")
    env.reset(seed=args.seed)  # also discards PyBullet's first episode, which is not reproducible
    return gym.wrappers.FlattenObservation(env)


def evaluate_policy(agent: Agent, env: Any, run: "Run") -> dict[str, Any]:
    """Return the mean return of the best weights, and with --capture-video record the episodes."""
    args = agent.args
    if args.capture_video:
        env = gym.wrappers.RecordVideo(env, str(run.directory / "videos"), lambda _: True)
    episode_returns = []
    for episode_index in range(args.eval_episodes):
        rewards = run_episode(agent.best_weights, env, seed=1000 * args.seed + episode_index) or []
        episode_returns.append(sum(rewards))
        if len(rewards) == MAX_EPISODE_LENGTH:
            break
    if args.capture_video:
        env.stop_recording()
    if run.wandb_run:
        import wandb

        for path in run.directory.glob("videos/*.mp4"):
            run.wandb_run.log({path.stem: wandb.Video(str(path), format="mp4")})
    return {"eval/return": np.mean(episode_returns)}


class UsageError(ValueError):
    """Invalid input, which the command line prints without a traceback."""


@contextlib.contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators, which an env may use, and restore them after the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def build_config(args: Any, factory_env: gym.Env | None = None) -> dict[str, Any]:
    flags = pydantic.TypeAdapter(type(args)).dump_python(args, mode="json")
    if factory_env and args.env == Args.env:  # label the run with the env that it really uses
        env = factory_env.unwrapped
        flags["env"] = env.spec.id if env.spec else type(env).__name__
    return {
        "format": RUN_FORMAT,
        "script": Path(globals().get("__file__", "notebook")).stem,
        "algorithm": ALGORITHM,
        "env_fn": factory_env is not None,
        "args": flags,
        "versions": {"gymnasium": gym.__version__, "numpy": np.__version__, "noiserl": "0.9.0"},
    }


class Run:
    """A run directory with its log, its progress bar and its W&B run, all of which stack closes."""

    def __init__(self, config: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self.config = config
        self.flags = flags = config["args"]
        self.stack = stack
        self.wandb_run: Any = None
        name = f"{flags['exp_name']}-{flags['env']}-{flags['seed']}-{time.time_ns():x}"
        self.directory = Path(flags["run_dir"] or "runs/" + re.sub(r"[^\w-]", "-", name))
        self.directory = self.directory.expanduser()
        if not self.is_finished():  # a finished run is only read
            stack.enter_context(filelock.FileLock(self.directory / ".lock", timeout=0))
        if any(self.directory.glob("[!.]*")):
            self.check_saved_config()
        print(f"{'Already finished' if self.is_finished() else 'Run directory'}: {self.directory}")

    def is_finished(self) -> bool:
        return (self.directory / "summary.json").exists()

    def check_saved_config(self) -> None:
        """Reject a directory that holds anything but a run with the same result."""
        path = self.directory / "config.json"
        saved_config = json.loads(path.read_bytes()) if path.exists() else {}
        if saved_config.get("format") != RUN_FORMAT:
            raise UsageError(f"{self.directory} holds no run, or one that needs tools/migrate.py")
        saved_values = saved_config | saved_config["args"]
        for name, value in (self.config | self.flags).items():
            if name not in MUTABLE_KEYS and saved_values.get(name) != value:
                raise UsageError(f"{path} has {name} {saved_values.get(name)}, got {value}")

    def start(self) -> None:
        """Start at step 0, also in the directory of an interrupted run."""
        if self.flags["track"]:
            import wandb

            env_id = self.flags["env"]
            self.wandb_run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "noiserl"),
                group=os.environ.get("WANDB_RUN_GROUP", f"{self.flags['exp_name']}-{env_id}"),
                name=self.directory.name,
                config=self.flags | {"algorithm": self.config["algorithm"], "env_id": env_id},
                save_code=True,
                resume="allow",
                reinit="create_new",  # leaves a run of the caller open
            )
            self.stack.enter_context(self.wandb_run).define_metric("*", step_metric="global_step")
        self.save("config.json", self.config)
        self.log_file = (self.directory / "metrics.jsonl").open("w", buffering=1)
        self.stack.enter_context(self.log_file)
        self.progress = tqdm(total=self.flags["total_timesteps"], disable=None)
        self.stack.enter_context(self.progress)
        self.start_time = time.perf_counter()

    def log(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        seconds = time.perf_counter() - self.start_time
        row = {"global_step": step, "wall_seconds": seconds, "charts/SPS": step / seconds} | metrics
        self.log_file.write(json.dumps(row, default=float) + "\n")
        self.progress.update(step - self.progress.n)
        if self.wandb_run:
            self.wandb_run.log(row)
        return row

    def log_episode(self, step: int, rewards: list[float], metrics: dict[str, Any]) -> None:
        episode = {"charts/episodic_return": sum(rewards), "charts/episodic_length": len(rewards)}
        self.log(step, episode | metrics)

    def log_evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        self.summary = self.log(step, metrics)
        tqdm.write(f"step {step}" + "".join(f"  {name} {metrics[name]:.5g}" for name in metrics))

    def save(self, filename: str, data: dict[str, Any]) -> None:
        """Replace a file atomically, so that a kill leaves either the old or the new one."""
        temporary_path = self.directory / f".tmp-{filename}"
        with open(temporary_path, "wb") as file:
            if filename.endswith(".json"):
                file.write(json.dumps(data, indent=2, default=float).encode())
            else:
                np.savez(file, **data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.directory / filename)


def parse_args(args_type: type, argv: list[str]) -> Any:
    # Sweep tools write booleans as --flag=True and --flag=False.
    argv = [re.sub("(?i)^--(.+)=true$", r"--\1", argument) for argument in argv]
    argv = [re.sub("(?i)^--(.+)=false$", r"--no-\1", argument) for argument in argv]
    return tyro.cli(args_type, args=argv)


def main(env_fn: EnvFactory | None = None) -> None:
    sys.path.append("")  # the module of --env module:id may be in the working directory
    try:
        train(parse_args(Args, sys.argv[1:]), env_fn)
    except (UsageError, ModuleNotFoundError, gym.error.Error, filelock.Timeout) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
