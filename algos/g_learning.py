# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock", "gymnasium>=1.4", "pydantic>=2.10", "tqdm", "tyro>=1.0.16", "wandb>=0.32",
# ]
# ///
"""G-learning. Fox, Pakman and Tishby, Taming the Noise in Reinforcement Learning via Soft Updates.

The minimum of several noisy cost estimates is biased low, so Q-learning is optimistic early on.
G-learning replaces the minimum with the free energy F, which moves from the mean under a prior
policy rho to the minimum as the inverse temperature beta grows. A cost is minus a reward.

  (1) F(s) = -log(sum_a rho(a|s) exp(-beta G(s, a))) / beta
  (2) pi(a|s) = rho(a|s) exp(-beta G(s, a)) / sum_a' rho(a'|s) exp(-beta G(s, a'))
  (3) G(s, a) <- G(s, a) + alpha (cost + gamma F(s') - G(s, a)), where alpha = visits(s, a)^-omega
  (4) beta = k t
  (5) beta = 0.15 / mean(alpha |y - y_previous| / sqrt 2), where y = cost + gamma min G(s', .)

Departure from the authors' poster: (5), the default, needs no k. Without noise it is Q-learning.

  python g_learning.py --env FrozenLake-v1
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
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import tyro
from gymnasium.spaces import Discrete
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tqdm import tqdm

ALGORITHM = "g_learning"
MIN_BETA = 1e-100  # stands for 0
MAX_BETA = 1e100  # stands for infinity
NOISE_WINDOW = 1000  # samples in the moving average of (5)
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
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "FrozenLake-v1"  # id or module:id
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: Steps = 250_000  # env steps
    eval_every: Steps = 10_000  # steps between evaluations
    eval_episodes: NonNegativeInt = 20  # episodes per evaluation; 0 needs no second env
    run_dir: Path | None = None  # run directory; by default a new one under runs/
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory

    # Algorithm
    gamma: Annotated[float, Field(ge=0, lt=1)] = 0.95  # discount factor
    omega: UnitInterval = 0.6  # exponent in (3)
    k: NonNegativeFloat | Literal["auto"] = "auto"  # slope in (4), or auto for (5)
    beta: NonNegativeFloat | None = None  # fixed inverse temperature, in place of --k
    # uniform, a weight for each action such as 1,2,1,1, or a .npy or .csv table [states, actions]
    prior: Annotated[str, pydantic.BeforeValidator(str)] = "uniform"
    exploration: Literal["epsilon-greedy", "soft"] = "epsilon-greedy"  # soft acts with (2)
    epsilon: UnitInterval = 0.1  # probability of a random action, with either exploration

    def __post_init__(self) -> None:
        if self.beta is not None and self.k != "auto":
            raise ValueError(f"--beta {self.beta} and --k {self.k} both set beta; remove one")


class Outcome(NamedTuple):
    cost: float
    discount: float  # gamma, or 0 on termination
    next_state: int


def compute_free_energy(costs: np.ndarray, prior: np.ndarray, beta: float) -> float:
    """Return F(s), given costs G(s, .) and prior rho(.|s)."""
    beta = max(beta, MIN_BETA)
    min_cost = min(costs)  # subtracted so that exp cannot overflow
    partition = 0.0
    for action in range(len(costs)):  # faster than NumPy for a few actions
        partition += prior[action] * math.exp(-beta * (costs[action] - min_cost))
    if partition < 1 - 1e-6:
        return min_cost - math.log(partition) / beta  # (1)
    # The same value, in a form that stays precise as beta nears 0.
    return min_cost - math.log1p(sum(prior * np.expm1(-beta * (costs - min_cost)))) / beta


def compute_soft_policy(costs: np.ndarray, prior: np.ndarray, beta: float) -> np.ndarray:
    """Return pi(.|s). At MAX_BETA it is the greedy policy, whose ties the prior breaks."""
    weights = prior * np.exp(-beta * (costs - min(costs)))
    return weights / sum(weights)  # (2)


def compute_beta(fixed_beta: float | None, k: float | None, step: int, noise: float) -> float:
    """Return the inverse temperature. A k of None selects (5), whose mean is noise."""
    if fixed_beta is not None:
        beta = fixed_beta
    elif k is not None:
        beta = k * step  # (4)
    else:
        beta = 0.15 / noise if noise > 0 else MAX_BETA  # (5)
    return min(max(beta, MIN_BETA), MAX_BETA)


def measure_noise(table: np.ndarray, outcome: Outcome, previous: Outcome, alpha: float) -> float:
    """Return a sample of the mean in (5). Two targets of one state and action differ by noise."""
    target = outcome.cost + outcome.discount * min(table[outcome.next_state])
    previous_target = previous.cost + previous.discount * min(table[previous.next_state])
    return alpha * abs(target - previous_target) / math.sqrt(2)


class Agent:
    def __init__(self, prior: np.ndarray, args: Args) -> None:
        self.args = args
        self.prior = prior  # rho [states, actions]
        self.table = np.where(prior > 0, 0.0, math.inf)  # G [states, actions]
        self.visits = np.zeros(prior.shape)
        self.rng = random.Random(f"agent {args.seed}")  # independent of the env's generators
        self.previous_outcomes: dict[tuple[int, int], Outcome] = {}
        self.noise = 0.0  # the mean in (5)
        self.noise_sample_count = 0

    def sample_action(self, state: int, beta: float) -> int:
        costs = self.table[state]
        prior = self.prior[state]
        if self.rng.random() < self.args.epsilon:
            weights = prior > 0
        elif self.args.exploration == "soft":
            weights = compute_soft_policy(costs, prior, beta)
        else:
            weights = prior * (costs == min(costs))  # the prior breaks ties
        return self.rng.choices(range(len(costs)), weights.tolist())[0]

    def update(self, state: int, action: int, outcome: Outcome, beta: float) -> None:
        self.visits[state, action] += 1
        alpha = self.visits[state, action] ** -self.args.omega
        self.update_noise(state, action, outcome, alpha)
        cost, discount, next_state = outcome
        free_energy = compute_free_energy(self.table[next_state], self.prior[next_state], beta)
        td_error = cost + discount * free_energy - self.table[state, action]
        self.table[state, action] += alpha * td_error  # (3)

    def update_noise(self, state: int, action: int, outcome: Outcome, alpha: float) -> None:
        if (state, action) in self.previous_outcomes:
            noise = measure_noise(self.table, outcome, self.previous_outcomes[state, action], alpha)
            self.noise_sample_count = min(self.noise_sample_count + 1, NOISE_WINDOW)
            self.noise += (noise - self.noise) / self.noise_sample_count
        self.previous_outcomes[state, action] = outcome


def run_training_loop(agent: Agent, env: Any, eval_env: gym.Env | None, run: "Run") -> None:
    args = agent.args
    k = None if args.k == "auto" else args.k
    state, _ = env.reset(seed=args.seed)
    rewards = []
    for step in range(1, args.total_timesteps + 1):
        beta = compute_beta(args.beta, k, step, agent.noise)
        action = agent.sample_action(state, beta)
        next_state, reward, terminated, truncated, _ = env.step(action)
        if not math.isfinite(reward):
            raise UsageError(f"the reward must be finite, got {reward}")
        discount = 0.0 if terminated else args.gamma  # a truncation still bootstraps
        agent.update(state, action, Outcome(-reward, discount, next_state), beta)
        state = next_state
        rewards.append(reward)

        if terminated or truncated:
            run.log_episode(step, rewards, metrics={})
            state, _ = env.reset()
            rewards = []
        if step % args.eval_every == 0 or step == args.total_timesteps:
            run.log(step, {"charts/noise_scale": 1 / beta if beta < MAX_BETA else 0.0})
            run.log_evaluation(step, evaluate_policy(agent, eval_env) if eval_env else {})

    if args.prior != "uniform" and beta == MAX_BETA:
        tqdm.write(UNUSED_PRIOR_MESSAGE)
    run.save("policy.npz", extract_policy(agent, beta))
    run.save("summary.json", run.summary)


def train(args: Args, env_fn: EnvFactory | None = None) -> dict[str, np.ndarray]:
    """Train on args.env or on env_fn(), and return the arrays of policy.npz."""
    with seed_generators(args.seed), contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(args, env_fn))
        with seed_generators(args.seed):  # a constructor that draws numbers builds the same env
            eval_env = stack.enter_context(make_env(args, env_fn)) if args.eval_episodes else None
        if eval_env and eval_env.unwrapped is env.unwrapped:
            raise UsageError("env_fn must return a new env on each call, or set eval_episodes=0")
        prior = load_prior(args.prior, shape=(env.observation_space.n, env.action_space.n))
        run = Run(build_config(args, factory_env=env if env_fn else None), stack)
        if not run.is_finished():
            run.start()
            run_training_loop(Agent(prior, args), env, eval_env, run)
        return dict(np.load(run.directory / "policy.npz"))


# Infrastructure: envs, the prior, evaluation, the run directory and the command line

MAX_EVAL_STEPS = 50_000  # an evaluation ends with the first episode of this length
UNUSED_PRIOR_MESSAGE = "beta is infinite, so --prior only breaks ties; specify --beta or --k"
RUN_FORMAT = 3
# These keys of config.json and of its args do not affect the result.
MUTABLE_KEYS = {"script", "args", "versions", "run_dir", "capture_video", "track", "exp_name"}


def make_env(args: Args, env_fn: EnvFactory | None = None) -> Any:
    """Create the env as the agent sees it, with states and actions that count from 0."""
    env = env_fn() if env_fn else gym.make(args.env)
    if env.has_wrapper_attr("update_running_mean"):
        raise UsageError("remove NormalizeObservation and NormalizeReward, whose statistics drift")
    env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward, float).item())
    states = env.observation_space
    actions = env.action_space
    if not (isinstance(states, Discrete) and isinstance(actions, Discrete)):
        raise UsageError(f"both spaces must be Discrete, got {states} and {actions}; see dqn.py")
    observations = range(states.start, states.start + states.n)

    def convert_obs(obs: Any) -> int:
        value = np.asarray(obs).item()
        if value not in observations:  # a negative index would silently update another state
            raise UsageError(f"the observation must be in {states}, got {obs}")
        return observations.index(value)

    env = gym.wrappers.TransformObservation(env, convert_obs, Discrete(states.n))
    action_space = Discrete(actions.n)
    return gym.wrappers.TransformAction(env, lambda index: int(actions.start + index), action_space)


def load_prior(prior: str, shape: tuple[int, int]) -> np.ndarray:
    """Return rho [states, actions], given the text of --prior."""
    path = Path(prior).expanduser()
    if prior.lower() == "uniform":
        weights = np.ones(shape)
    elif path.suffix.lower() == ".npy":
        weights = np.array(np.load(path), dtype=float, ndmin=2)
    elif path.suffix.lower() == ".csv":
        weights = np.loadtxt(path, delimiter=",", comments=None, encoding="utf-8-sig", ndmin=2)
    else:
        weights = np.array([prior.strip("[]()").split(",")], dtype=float)
    if weights.shape not in (shape, (1, shape[1])):
        raise UsageError(
            f"--prior {prior} must have 1 or {shape[0]} rows of {shape[1]} weights, with no header "
            f"or index column, got shape {weights.shape}"
        )
    for row in weights:
        if not (row.min() >= 0 and 0 < row.sum() < math.inf):
            raise UsageError(f"--prior {prior} needs finite weights >= 0, not all 0, got {row}")
    return np.broadcast_to(weights / weights.sum(axis=1, keepdims=True), shape)


def extract_policy(agent: Agent, beta: float) -> dict[str, np.ndarray]:
    """Return the arrays of policy.npz: value is [states], and the others are [states, actions]."""
    rows = zip(agent.table, agent.prior, strict=True)
    return {
        "table": agent.table,
        "visits": agent.visits,
        "value": agent.table.min(axis=1),
        "soft_policy": np.array([compute_soft_policy(costs, prior, beta) for costs, prior in rows]),
    }


def select_greedy_actions(table: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return each state's action of least cost. The higher prior wins a tie."""
    is_greedy = table == table.min(axis=-1, keepdims=True)
    return (is_greedy * prior).argmax(axis=-1)


def evaluate_policy(agent: Agent, env: Any) -> dict[str, Any]:
    """Return the greedy policy's mean return, and the bias of its values against Monte Carlo."""
    args = agent.args
    actions = select_greedy_actions(agent.table, agent.prior)
    episode_returns = []
    states = []
    true_values = []
    with seed_generators(1000 * args.seed):  # the training env must not depend on evaluations
        for episode_index in range(args.eval_episodes):
            state, _ = env.reset(seed=1000 * args.seed + episode_index)
            rewards: list[float] = []
            terminated = truncated = False
            while not (terminated or truncated or len(rewards) == MAX_EVAL_STEPS):
                states.append(state)
                state, reward, terminated, truncated, _ = env.step(actions[state])
                rewards.append(reward)
            episode_returns.append(sum(rewards))
            true_values += compute_discounted_returns(rewards, args.gamma, terminated)
            if len(rewards) == MAX_EVAL_STEPS:
                break

    q_predicted = -agent.table.min(axis=1)[states].mean()
    return {
        "eval/return": np.mean(episode_returns),
        "eval/q_predicted": q_predicted,
        "eval/q_true": np.mean(true_values),
        "eval/bias": q_predicted - np.mean(true_values),
    }


def compute_discounted_returns(rewards: list[float], gamma: float, terminated: bool) -> list[float]:
    """Return each step's return. A truncated episode continues at its second half's mean reward."""
    returns = [0.0]
    if not terminated:  # without this tail, truncation would look like overestimation
        returns = [float(np.mean(rewards[len(rewards) // 2 :])) / (1 - gamma)]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    return returns[:0:-1]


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
