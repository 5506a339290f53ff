# /// script
# requires-python = "==3.11.*"
# dependencies = [
#   "filelock", "gymnasium[classic-control]>=1.4", "moviepy", "pydantic>=2.10", "tqdm", "tyro>=1",
#   "wandb>=0.22", "pybullet-envs-gymnasium; sys_platform == 'linux'",
# ]
# ///
"""Hill climbing with adaptive noise. Stekolshchik, Noise, Overestimation and Exploration in Deep
Reinforcement Learning, appendix A.

The policy is linear. Each candidate is the best weights plus noise, and replaces them unless its
discounted return is lower.

  (1) G = sum_k gamma^k reward_k
  (2) std <- std / noise_factor if G >= the best G, else std * noise_factor
  (3) candidate weights = best weights + N(0, std^2)

Departures from the paper: the values that Args marks with "paper", and its group "Extensions".
The paper's listing also modifies the best weights in place, and its noise is never negative.

  python hill_climbing.py --env CartPole-v0
"""

import contextlib
import importlib.util
import inspect
import io
import json
import math
import os
import random
import re
import shlex
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import tyro
from pydantic import Field
from tqdm import tqdm

ALGORITHM = "hill_climbing"
MAX_EPISODE_LENGTH = 10_000  # replaces the time limit of an env that has none

PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=10**12)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
EnvFactory = Callable[[], gym.Env]


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "validate_assignment": True})
class Args:
    """Train a linear policy. Values marked "paper" differ from the paper's, as do extensions."""

    # Experiment

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "CartPole-v1"  # id or module:id
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: PositiveInt = 500_000  # env steps
    stop_when_solved: bool = True  # stop when the policy reaches the env's reward_threshold
    eval_every: PositiveInt = 50_000  # steps between evaluations
    eval_episodes: NonNegativeInt = 5  # episodes per evaluation; 0 needs no second env
    run_dir: Path | None = None  # run directory to create or restart; by default under runs/
    evaluate: Path | None = None  # only evaluate this run directory
    capture_video: bool = False  # record the episodes of the final evaluation
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory

    # Algorithm

    gamma: UnitInterval = 0.99  # discount factor
    noise_scale: NonNegativeFloat = 0.5  # initial std of the noise, and of the weights
    noise_factor: Annotated[float, Field(ge=1, le=10**12)] = 8.0  # 1 fixes the std (paper: 2)
    noise_min: NonNegativeFloat = 0.001  # lower bound on the std
    noise_max: NonNegativeFloat = 4.0  # upper bound on the std (paper: 2)

    # Extensions

    reevaluate_after: NonNegativeInt = (
        25  # rejections in a row that trigger re-evaluation; 0: never
    )
    single_feature: bool = True  # perturb the weights of one observation feature at a time
    antithetic: bool = True  # after a rejection, try the opposite noise
    normalize_weights: bool = True  # for Discrete actions, scale the best weights to an RMS of 1
    escape_plateaus: bool = True  # a tie below the env's reward_threshold increases the std

    def __post_init__(self) -> None:
        if not self.noise_min <= self.noise_scale <= self.noise_max:
            raise ValueError(
                f"--noise-scale must be between --noise-min {self.noise_min} and --noise-max "
                f"{self.noise_max}, got {self.noise_scale}; change one of them"
            )


def compute_discounted_return(rewards: list[float], gamma: float) -> float:
    discounts = gamma ** np.arange(len(rewards))
    return float(np.sum(discounts * rewards))  # (1)


def adapt_noise_std(noise_std: float, args: Args, *, is_success: bool) -> float:
    """The paper's rule (2): search nearby after a success, and farther after a failure."""
    if is_success:
        return max(args.noise_min, noise_std / args.noise_factor)
    return min(args.noise_max, noise_std * args.noise_factor)


class Agent:
    """The best weights so far, and the candidate weights that act in the current episode."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args, *, is_discrete: bool) -> None:
        self.args = args
        self.is_discrete = is_discrete
        self.rng = np.random.default_rng([args.seed, 1])  # independent of the env's generator
        self.noise_std = args.noise_scale
        self.direction = self.rng.standard_normal((action_dim, obs_dim))
        self.feature_index = 0  # the next feature whose weights are perturbed
        self.weights = self.noise_std * self.direction
        self.returns: list[float] = []  # of the candidate's episodes so far
        self.best_weights = self.weights
        self.best_return = -math.inf
        self.required_episodes = 1  # a candidate is accepted on the mean of this many episodes
        self.rejection_count = 0  # since the last accepted candidate

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Return a preference for each Discrete action, or a Box action for the range [-1, 1]."""
        return self.weights.dot(obs)

    def update(self, rewards: list[float], reward_threshold: float = math.inf) -> None:
        """Accept or reject the candidate after an episode, unless it needs more episodes."""
        self.returns.append(compute_discounted_return(rewards, self.args.gamma))
        mean_return = statistics.mean(self.returns)  # exact, so that equal returns stay tied
        is_accepted = mean_return >= self.best_return
        if is_accepted and len(self.returns) < self.required_episodes:
            return

        # Less noise after a tie gives more ties, which suits only a policy that is good enough.
        is_plateau = mean_return == self.best_return and sum(rewards) < reward_threshold
        is_success = is_accepted and not (self.args.escape_plateaus and is_plateau)
        self.noise_std = adapt_noise_std(self.noise_std, self.args, is_success=is_success)
        if is_accepted:
            self.accept_candidate(mean_return)
        else:
            self.rejection_count += 1

        self.returns = []
        if 0 < self.args.reevaluate_after <= self.rejection_count:
            self.start_reevaluation()
        else:
            self.direction = self.sample_direction()
            self.weights = self.best_weights + self.noise_std * self.direction  # (3)

    def accept_candidate(self, mean_return: float) -> None:
        self.best_weights = self.weights
        self.best_return = mean_return
        self.rejection_count = 0
        if self.args.normalize_weights and self.is_discrete and self.weights.any():
            # Scaling preserves the argmax, and keeps the weights from outgrowing the noise.
            self.best_weights = self.weights / np.sqrt(np.mean(self.weights**2))

    def start_reevaluation(self) -> None:
        """Discard best_return, which may be luck, and measure it again over one more episode."""
        self.weights = self.best_weights
        self.best_return = -math.inf
        self.required_episodes += 1

    def sample_direction(self) -> np.ndarray:
        """Return the next candidate's noise, with a std of 1."""
        if self.args.antithetic and self.rejection_count % 2 == 1:
            return -self.direction
        direction = self.rng.standard_normal(self.weights.shape)
        if self.args.single_feature:
            obs_dim = direction.shape[1]
            direction *= np.arange(obs_dim) == self.feature_index
            self.feature_index = (self.feature_index + 1) % obs_dim
        return direction


def run_training_loop(run: "Run", env: "EnvAdapter", eval_env: "EnvAdapter | None") -> np.ndarray:
    args = run.args
    obs_dim = gym.spaces.flatdim(env.observation_space)
    action_dim = gym.spaces.flatdim(env.action_space)
    is_discrete = isinstance(env.env.action_space, gym.spaces.Discrete)
    agent = Agent(obs_dim, action_dim, args, is_discrete=is_discrete)
    episode_log = EpisodeLog(run, env)

    obs, _ = env.reset(seed=args.seed)
    rewards = []
    while run.step < args.total_timesteps:
        run.step += 1
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
        rewards.append(reward)
        if terminated or truncated:
            episode_log.add(rewards, {"charts/noise_scale": agent.noise_std})
            agent.update(rewards, episode_log.reward_threshold)
            obs, _ = env.reset()
            rewards = []

        may_stop = args.stop_when_solved and episode_log.solved_step is not None
        is_first_solved = may_stop and run.step == episode_log.solved_step
        if run.step % args.eval_every == 0 or run.step == args.total_timesteps or is_first_solved:
            if eval_env:
                run.log_evaluation(evaluate_policy(agent.best_weights, eval_env, args))
            run.write_policy({"weights": agent.best_weights})
            if may_stop and confirm_solved(agent.best_weights, eval_env, args):
                break
    return agent.best_weights


def train(args: Args, env_fn: EnvFactory | None = None) -> np.ndarray:
    """Train on args.env or on env_fn(). Return the weights of the policy `weights @ obs`."""
    if args.evaluate:
        return evaluate_saved_policy(args, env_fn)
    with open_envs(args, env_fn) as (env, eval_env):
        run = Run(args, factory_env=env if env_fn else None)
        if run.is_finished():
            print(f"Already finished: {run.directory}")
            return load_weights(run.directory, env)
        with run.lock(), run.start():
            weights = run_training_loop(run, env, eval_env)
            if args.capture_video and eval_env:
                record_videos(weights, eval_env, run)
            run.finish()
    return weights


# ==================================================================================================
# Infrastructure: envs, evaluation, the run directory and the command line.
# ==================================================================================================
SCRIPT_PATH = Path(globals().get("__file__", "notebook"))
RELEASE = "0.8.0"
RUN_FORMAT = 2
RUNTIME_FLAGS = {"run_dir", "evaluate", "track", "exp_name", "capture_video"}
EVALUATION_FLAGS = {"seed", "eval_episodes"}
LIBRARIES = ("gymnasium", "numpy")
SOLVED_WINDOW = 100  # episodes whose mean return is compared with reward_threshold


class RunError(ValueError):
    """Invalid input. The command line prints it as one line, without a traceback."""


class StorageError(OSError):
    """A failed write to the run directory. The run can start again."""


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python and NumPy, which an env may use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def isolate_generators(seed: int) -> Iterator[None]:
    """Seed the global generators for the duration of the block, and then restore them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    seed_generators(seed)
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


# Environments


def adapt_actions(space: gym.Space) -> tuple[gym.Space, Callable]:
    """Return the agent's action space, and the function that maps its actions into space."""
    if isinstance(space, gym.spaces.Discrete):
        preference_space = gym.spaces.Box(-np.inf, np.inf, shape=(int(space.n),))
        return preference_space, lambda preferences: int(space.start + preferences.argmax())
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded() and space.dtype.kind == "f"):
        raise RunError(f"action_space must be Discrete or a bounded float Box, got {space}")
    center = space.high / 2 + space.low / 2
    half_range = space.high / 2 - space.low / 2

    def rescale_action(action: np.ndarray) -> np.ndarray:
        action = center + half_range * np.reshape(action, space.shape)
        return action.clip(space.low, space.high).astype(space.dtype)

    return gym.spaces.Box(-1, 1, shape=(center.size,)), rescale_action


def adapt_observations(space: gym.Space) -> tuple[gym.Space, Callable]:
    """Return the agent's observation space, and the function that maps space into it."""
    if not space.is_np_flattenable:
        raise RunError(f"observation_space must have a fixed size, got {space}")

    def flatten_obs(obs: Any) -> Any:
        check_observation(space, obs)
        return gym.spaces.flatten(space, obs)

    return gym.spaces.flatten_space(space), flatten_obs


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
    """Converts observations and actions, applies time_limit, and validates what the env returns."""

    def __init__(self, env: gym.Env, time_limit: int | None) -> None:
        super().__init__(env)
        self.time_limit = time_limit
        self.step_count = 0
        self.action_space, self.convert_action = adapt_actions(env.action_space)
        self.observation_space, self.convert_obs = adapt_observations(env.observation_space)
        signature = inspect.signature(env.unwrapped.reset)
        try:
            signature.bind(seed=0, options=None)
        except TypeError as error:
            raise RunError(f"reset must accept seed and options, got reset{signature}") from error

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.step_count = 0
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise RunError(f"reset must return (obs, info), got {result!r}")
        obs, info = result
        return self.convert_obs(obs), info

    def step(self, action: Any) -> tuple:
        self.step_count += 1
        result: tuple = self.env.step(self.convert_action(action))
        if len(result) != 5:
            raise RunError(f"step must return Gymnasium's 5 values, got {len(result)}")
        obs, reward, terminated, truncated, info = result
        if np.ndim(reward) > 0 or not math.isfinite(reward):
            raise RunError(f"the reward must be a finite scalar, got {reward!r}")
        truncated = truncated or self.step_count == self.time_limit
        return self.convert_obs(obs), float(reward), bool(terminated), bool(truncated), info


def get_time_limit(env: gym.Env, has_env_fn: bool) -> int | None:
    if env.has_wrapper_attr("_max_episode_steps"):
        return env.get_wrapper_attr("_max_episode_steps")
    return gym.spec(env.spec.id).max_episode_steps if env.spec and not has_env_fn else None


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


def make_env(
    args: Args, env_fn: EnvFactory | None = None, *, evaluation: bool = False
) -> EnvAdapter:
    """Create the env as the agent sees it."""
    needs_video = evaluation and args.capture_video
    render_mode = "rgb_array" if needs_video else None
    base_env = env_fn() if env_fn else make_registered_env(args.env, render_mode)
    try:
        time_limit = get_time_limit(base_env, has_env_fn=env_fn is not None)
        env = EnvAdapter(base_env, time_limit or MAX_EPISODE_LENGTH)
        env.reset(seed=0)  # also discards PyBullet's first episode, which is not reproducible
        trial_action = np.zeros(gym.spaces.flatdim(env.action_space))
        env.step(trial_action)  # finds errors before the run directory exists
        if needs_video:
            check_video_support(env)
    except BaseException:
        base_env.close()
        raise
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
def open_envs(
    args: Args, env_fn: EnvFactory | None
) -> Iterator[tuple[EnvAdapter, EnvAdapter | None]]:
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


def compute_mean_return(weights: np.ndarray, env: gym.Env, seed: int, episode_count: int) -> float:
    """Roll out the policy from fixed seeds, leaving the global generators as they were."""
    total_reward = 0.0
    for episode_seed in range(1000 * seed, 1000 * seed + episode_count):
        with isolate_generators(episode_seed):
            obs, _ = env.reset(seed=episode_seed)
            done = False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(weights.dot(obs))
                total_reward += float(reward)
                done = terminated or truncated
    return total_reward / episode_count


def evaluate_policy(weights: np.ndarray, env: gym.Env, args: Args) -> dict[str, float]:
    return {"eval/return": compute_mean_return(weights, env, args.seed, args.eval_episodes)}


def confirm_solved(weights: np.ndarray, env: gym.Env | None, args: Args) -> bool:
    """Test the weights that are saved, since the training episodes come from other candidates."""
    if env is None:
        return True
    return compute_mean_return(weights, env, args.seed, SOLVED_WINDOW) >= get_reward_threshold(env)


def get_reward_threshold(env: gym.Env) -> float:
    spec = env.unwrapped.spec
    return math.inf if spec is None or spec.reward_threshold is None else spec.reward_threshold


def record_videos(weights: np.ndarray, env: gym.Env, run: "Run") -> None:
    recorder: Any = gym.wrappers.RecordVideo(
        env, str(run.directory / "videos"), episode_trigger=lambda episode_index: True
    )
    evaluate_policy(weights, recorder, run.args)
    recorder.stop_recording()
    if run.args.track:
        import wandb

        for path in run.directory.glob("videos/*"):
            run.wandb_run.log({path.stem: wandb.Video(str(path), format="mp4")})


def load_weights(directory: Path, env: gym.Env) -> np.ndarray:
    shape = (gym.spaces.flatdim(env.action_space), gym.spaces.flatdim(env.observation_space))
    return load_policy(directory, expected_shapes={"weights": shape})["weights"]


def evaluate_saved_policy(args: Args, env_fn: EnvFactory | None) -> np.ndarray:
    """Print the evaluation of the policy in the directory args.evaluate, as JSON."""
    check_evaluation_flags(args)
    seed_generators(args.seed)
    with make_env(args, env_fn, evaluation=True) as env:
        run = Run(args, factory_env=env if env_fn else None)
        weights = load_weights(run.directory, env)
        metrics = evaluate_policy(weights, env, args)
        if args.capture_video:
            record_videos(weights, env, run)
    print(json.dumps(metrics))
    return weights


class EpisodeLog:
    """Logs the training episodes, and records the first one that solves the env."""

    def __init__(self, run: "Run", env: gym.Env) -> None:
        self.run = run
        self.reward_threshold = get_reward_threshold(env)
        self.recent_returns: deque[float] = deque(maxlen=SOLVED_WINDOW)
        self.episode_count = 0
        self.solved_step: int | None = None

    def add(self, rewards: list[float], train_metrics: dict[str, Any]) -> None:
        metrics = {"charts/episodic_return": sum(rewards), "charts/episodic_length": len(rewards)}
        self.run.log_metrics(metrics | train_metrics)
        self.recent_returns.append(sum(rewards))
        self.episode_count += 1
        mean_return = sum(self.recent_returns) / len(self.recent_returns)
        self.run.progress.set_postfix_str(f"return {mean_return:.4g}", refresh=False)
        is_solved = self.episode_count >= SOLVED_WINDOW and mean_return >= self.reward_threshold
        if is_solved and self.solved_step is None:
            self.run.summary["solved_episode"] = self.episode_count
            self.solved_step = self.run.step


# The run directory


def check_evaluation_flags(args: Args) -> None:
    if args.run_dir or args.track:
        raise RunError("--evaluate does not train or log; remove --run-dir and --track")
    if args.eval_episodes == 0:
        raise RunError("--evaluate needs --eval-episodes of at least 1, got 0")


def load_policy(directory: Path, expected_shapes: dict[str, tuple]) -> dict[str, np.ndarray]:
    path = directory / "policy.npz"
    if not path.exists():
        raise RunError(f"{path} does not exist; train the run to its first evaluation")
    try:
        policy = dict(np.load(io.BytesIO(path.read_bytes())))
        shapes = {name: policy[name].shape for name in expected_shapes}
    except Exception as error:
        raise RunError(f"cannot load {path} ({error!r}); restore it or train again") from error
    if shapes != expected_shapes:
        raise RunError(f"{path} must have shapes {expected_shapes}, got {shapes}; use its own env")
    return policy


def convert_to_finite_scalars(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics as Python scalars, none of which is NaN or infinite."""
    scalars = {}
    for name, value in metrics.items():
        scalars[name] = value.item() if hasattr(value, "item") else value
        if isinstance(scalars[name], float) and not math.isfinite(scalars[name]):
            raise RunError(f"{name} must be finite, got {value}; scale the rewards down")
    return scalars


def get_run_directory(args: Args) -> Path:
    if args.evaluate:
        path = args.evaluate.expanduser()
        return path.parent if path.name == "policy.npz" else path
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
    """A run directory, with its step counter, its metrics log, its progress bar and its W&B run."""

    def __init__(self, args: Args, factory_env: gym.Env | None) -> None:
        self.args = args
        self.directory = get_run_directory(args)
        self.log_path = self.directory / "metrics.jsonl"
        self.flags = pydantic.TypeAdapter(Args).dump_python(args, mode="json")
        if factory_env and args.env == Args.env:  # label the run with the env that it really uses
            env = factory_env.unwrapped
            self.flags["env"] = env.spec.id if env.spec else type(env).__name__
        self.config: dict[str, Any] = {
            "format": RUN_FORMAT,
            "script": SCRIPT_PATH.stem,
            "algorithm": ALGORITHM,
            "id": os.environ.get("WANDB_RUN_ID") or f"{time.time_ns():x}",
            "env_fn": factory_env is not None,
            "args": self.flags,
            "versions": {name: version(name) for name in LIBRARIES},
        }
        self.config["versions"]["noiserl"] = RELEASE
        self.saved_config = self.config  # a new run has no saved config
        if args.evaluate or any(self.directory.glob("[!.]*")):
            self.saved_config = read_config(self.directory)
            self.config["id"] = self.saved_config["id"]
            self.check_saved_config()
        self.step = 0  # there are no checkpoints, so an unfinished run starts again
        self.summary: dict[str, Any] = {"solved_episode": None, "wall_seconds": 0}

    def check_saved_config(self) -> None:
        if self.saved_config.get("env_fn") and not self.config["env_fn"]:
            raise RunError(f"{self.directory} was trained with env_fn; call train(args, env_fn)")
        saved_flags = self.saved_config["args"]
        overridable_flags = RUNTIME_FLAGS | (EVALUATION_FLAGS if self.args.evaluate else set())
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

    def is_finished(self) -> bool:
        path = self.directory / "summary.json"
        return path.exists() and path.stat().st_size > 0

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
        with (
            self.start_wandb() as self.wandb_run,
            tqdm(total=self.args.total_timesteps, disable=None) as self.progress,
        ):
            self.write_json("config.json", self.config)
            with self.open_log() as file:
                file.truncate(0)  # discard the rows of an interrupted attempt
            tqdm.write(f"Run directory: {self.directory}")
            self.start_time = time.perf_counter()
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
        except BaseException:
            wandb_run.finish(exit_code=1)
            raise
        wandb_run.finish()

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        elapsed_seconds = time.perf_counter() - self.start_time
        row = {"global_step": self.step} | convert_to_finite_scalars(metrics)
        row["charts/SPS"] = round(self.step / elapsed_seconds, 1)
        with self.open_log() as file:
            file.write(json.dumps(row).encode() + b"\n")
        self.summary["wall_seconds"] = elapsed_seconds
        self.progress.update(self.step - self.progress.n)
        if self.wandb_run:
            self.wandb_run.log(row)

    def log_evaluation(self, metrics: dict[str, Any]) -> None:
        metrics = convert_to_finite_scalars(metrics)
        self.log_metrics(metrics)
        self.summary |= metrics
        items = [f"{name} {value:.5g}" for name, value in metrics.items()]
        tqdm.write("  ".join([f"global_step {self.step}", *items]))

    def finish(self) -> None:
        with self.open_log() as file:
            os.fsync(file.fileno())
        self.write_json("summary.json", self.summary | {"global_step": self.step})

    def open_log(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return open_for_writing(self.log_path, mode="ab")

    def write_json(self, filename: str, data: dict[str, Any]) -> None:
        with open_atomic(self.directory / filename) as file:
            file.write(json.dumps(data, indent=2).encode())

    def write_policy(self, arrays: dict[str, Any]) -> None:
        with open_atomic(self.directory / "policy.npz") as file:
            np.savez(file, **arrays)


@contextlib.contextmanager
def open_for_writing(path: Path, mode: Literal["ab", "wb"]) -> Iterator[BinaryIO]:
    try:
        with open(path, mode) as file:
            yield file
    except OSError as error:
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
        flag_type = int if name == "eval_episodes" else type(getattr(Args, name, None))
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
            for name in RUNTIME_FLAGS:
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
