# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock", "gymnasium>=1.4", "numba>=0.61", "psutil", "pydantic>=2.10", "tqdm", "tyro>=1",
#   "wandb>=0.22",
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

Departures from the authors' poster: (5), which is `--k auto` and the default outside the gridworld.
The poster does not give the layout of the gridworld, k or omega, so those are this script's own.

  python g_learning.py --env gridworld --runs 100 --learner g
"""

import contextlib
import csv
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
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, get_args

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's other threads would only busy-wait

import filelock
import gymnasium as gym
import numba
import numpy as np
import psutil
import pydantic
import tyro
from numba.extending import register_jitable
from pydantic import Field
from tqdm import tqdm

ALGORITHM = "g_learning"
MIN_BETA = 1e-100  # stands for 0
MAX_BETA = 1e100  # stands for infinity
NOISE_WINDOW = 1000.0  # samples in the moving average of (5)
MAX_BLOCK_STEPS = 10_000  # steps whose random numbers are generated at once
MAX_EPISODE_LENGTH = 10_000  # ends an evaluation episode in an env without a time limit

PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=10**12)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
EnvFactory = Callable[[], gym.Env]
Algorithm = Literal["g", "q", "double-q", "psi", "consistent", "q-rho", "expected-sarsa"]

# Compiled code compares integers, since strings are slow.
ALGORITHM_NAMES = get_args(Algorithm)
G = ALGORITHM_NAMES.index("g")
DOUBLE_Q = ALGORITHM_NAMES.index("double-q")
PSI = ALGORITHM_NAMES.index("psi")
CONSISTENT = ALGORITHM_NAMES.index("consistent")
Q_RHO = ALGORITHM_NAMES.index("q-rho")
EXPECTED_SARSA = ALGORITHM_NAMES.index("expected-sarsa")

JIT_OPTIONS: dict[str, Any] = {
    "_nrt": False,  # no reference counting, which is slow; compiled code cannot allocate arrays
    "forceinline": True,
    "error_model": "numpy",  # no check for division by zero
    "no_cfunc_wrapper": True,  # shortens compilation
}
jit = numba.njit(**JIT_OPTIONS)  # compiles a function that Python calls
jitable = register_jitable(**JIT_OPTIONS)  # a Python function that compiled code can call too


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "validate_assignment": True})
class Args:
    """Train G-learning, or one of the tabular algorithms that its poster compares it with."""

    # Experiment

    # gridworld, cliff, or a Gymnasium id or module:id with Discrete spaces
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "gridworld"
    costs: Literal["random", "noisy", "fixed"] = "random"  # cost model of the gridworld
    runs: Annotated[int, Field(ge=1, le=100_000)] = 1  # independent runs, reported as their mean
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: PositiveInt = 250_000  # env steps of each run
    eval_every: PositiveInt = 10_000  # steps between evaluations
    # episodes per evaluation, or 0 for none; by default the model gives the return, else 20
    eval_episodes: NonNegativeInt | None = None
    run_dir: Path | None = None  # run directory to create or restart; by default under runs/
    evaluate: Path | None = None  # only evaluate this run directory
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory

    # Algorithm

    learner: Algorithm = "g"  # update rule
    gamma: Annotated[float, Field(ge=0, le=0.999)] = 0.95  # discount factor
    omega: UnitInterval | None = None  # exponent in (3); by default 0.8, and 0.6 for Gymnasium
    # slope in (4), or auto for (5); by default auto, but set by --costs in the gridworld
    k: NonNegativeFloat | Literal["auto"] | None = None
    beta: NonNegativeFloat | None = None  # fixed inverse temperature, in place of --k
    # uniform, a weight for each action such as 1,2,1,1, or a .csv or .npy table [states, actions]
    prior: Annotated[str, pydantic.BeforeValidator(str)] = "uniform"
    exploration: Literal["epsilon-greedy", "soft"] = "epsilon-greedy"  # soft acts with (2)
    # probability of a random action; by default 0.1, but 1 in the gridworld and 0 with soft
    epsilon: UnitInterval | None = None

    def __post_init__(self) -> None:
        if self.beta is not None and self.k is not None:
            raise ValueError(f"--beta {self.beta} and --k {self.k} both set beta; remove one")
        for name, required_name, supported_values in [
            ("costs", "env", ["gridworld"]),
            ("k", "learner", ["g"]),
            ("beta", "learner", ["g"]),
            ("exploration", "learner", ["g"]),
            ("prior", "learner", ["g", "psi", "q-rho"]),
        ]:
            value = getattr(self, required_name)
            if getattr(self, name) != getattr(Args, name) and value not in supported_values:
                raise ValueError(
                    f"--{name} needs --{required_name} {' or '.join(supported_values)}, "
                    f"got {value}; remove --{name}"
                )


class Config(NamedTuple):
    """The flags in a form that compiled code can read, with every default resolved."""

    algorithm: int
    gamma: float
    omega: float
    epsilon: float
    soft_exploration: bool
    auto_beta: bool
    k: float
    initial_beta: float


class Agent(NamedTuple):
    """The state of one run. Table 0 holds G; for Double-Q, it is the mean of tables 1 and 2."""

    config: Config
    prior: np.ndarray  # [states, actions]
    tables: np.ndarray  # [3, states, actions]; infinite where the prior is 0
    visits: np.ndarray  # [3, states, actions]
    previous_outcomes: np.ndarray  # [states, actions, 3]: cost, discount and next state, for (5)
    noise_statistics: np.ndarray  # [2]: the moving average in (5), and its sample count


class Transition(NamedTuple):
    state: int
    action: int
    cost: float
    discount: float  # gamma, or 0 on termination
    next_state: int


# In the next six functions, `costs` is G(s, .) and `prior` is rho(.|s) for one state s.


@jitable
def compute_min_cost(costs: np.ndarray) -> float:
    min_cost = math.inf
    for action in range(len(costs)):
        if costs[action] < min_cost:
            min_cost = costs[action]
    return min_cost


@jitable
def compute_mean_cost(costs: np.ndarray, prior: np.ndarray) -> float:
    mean_cost = 0.0
    for action in range(len(costs)):
        if prior[action] > 0:
            mean_cost += prior[action] * costs[action]
    return mean_cost


@jitable
def compute_policy_weight(cost: Any, prior: Any, beta: Any, min_cost: Any) -> Any:
    """Return the numerator of (2). Subtracting min_cost keeps exp from overflowing."""
    return prior * np.exp(-beta * (cost - min_cost))


@jitable
def compute_partition(costs: np.ndarray, prior: np.ndarray, beta: float, min_cost: float) -> float:
    """Return the sum in (1) and (2)."""
    partition = 0.0
    for action in range(len(costs)):
        partition += compute_policy_weight(costs[action], prior[action], beta, min_cost)
    return partition


@jitable
def compute_free_energy(costs: np.ndarray, prior: np.ndarray, beta: float) -> float:
    min_cost = compute_min_cost(costs)
    partition = compute_partition(costs, prior, beta, min_cost)
    if partition > 1 - 1e-8:  # rounding would dominate the logarithm, so use the limit beta -> 0
        return compute_mean_cost(costs, prior)
    return min_cost - math.log(partition) / beta  # (1)


@jitable
def sample_soft_action(costs: np.ndarray, prior: np.ndarray, beta: float, uniform: float) -> int:
    """Sample from the soft-greedy policy (2), given a uniform sample from [0, 1)."""
    min_cost = compute_min_cost(costs)
    threshold = uniform * compute_partition(costs, prior, beta, min_cost)
    cumulative_weight = 0.0
    for action in range(len(costs)):
        cumulative_weight += compute_policy_weight(costs[action], prior[action], beta, min_cost)
        if cumulative_weight > threshold:
            return action
    return 0  # reached only if a cost has overflowed, which the next evaluation reports


@jitable
def sample_random_action(prior: np.ndarray, uniform: float) -> int:
    """Sample uniformly from the actions whose prior is positive."""
    allowed_count = 0
    for action in range(len(prior)):
        allowed_count += prior[action] > 0
    skip_count = int(uniform * allowed_count)
    if allowed_count == len(prior):  # the common case, which needs no search
        return skip_count
    action = -1
    while skip_count >= 0:
        action += 1
        skip_count -= prior[action] > 0
    return action


@jitable
def compute_beta(agent: Agent, step: int) -> float:
    if agent.config.auto_beta:
        noise = agent.noise_statistics[0]
        return 0.15 / noise if noise > 1 / MAX_BETA else MAX_BETA  # (5)
    return agent.config.initial_beta + agent.config.k * step  # (4)


@jitable
def select_action(
    agent: Agent, state: int, beta: float, epsilon_sample: float, action_sample: float
) -> int:
    if epsilon_sample < agent.config.epsilon:
        return sample_random_action(agent.prior[state], action_sample)
    if not agent.config.soft_exploration:
        beta = MAX_BETA  # (2) is then the greedy policy, whose ties the prior breaks
    return sample_soft_action(agent.tables[0, state], agent.prior[state], beta, action_sample)


@jitable
def compute_next_value(
    agent: Agent, transition: Transition, beta: float, table_index: int
) -> float:
    """Return F(s') in (3), or what each of the other algorithms uses in its place."""
    algorithm = agent.config.algorithm
    costs = agent.tables[table_index, transition.next_state]
    prior = agent.prior[transition.next_state]
    if algorithm in (G, PSI):
        return compute_free_energy(costs, prior, beta)
    if algorithm == Q_RHO:
        return compute_mean_cost(costs, prior)
    if algorithm == CONSISTENT and transition.next_state == transition.state:
        return costs[transition.action]
    min_cost = compute_min_cost(costs)
    if algorithm == EXPECTED_SARSA:
        epsilon = agent.config.epsilon
        return (1 - epsilon) * min_cost + epsilon * compute_mean_cost(costs, prior)
    if algorithm == DOUBLE_Q:  # one table selects the action, and the other evaluates it
        greedy_action = 0
        while costs[greedy_action] > min_cost:
            greedy_action += 1
        return agent.tables[3 - table_index, transition.next_state, greedy_action]
    return min_cost  # Q-learning


@jitable
def update_noise_estimate(agent: Agent, transition: Transition, alpha: float) -> None:
    """Compare the last two targets of a state and action. On one table, they differ by noise."""
    state, action, cost, discount, next_state = transition
    table = agent.tables[0]
    previous = agent.previous_outcomes[state, action]
    if agent.visits[0, state, action] > 1:
        target = cost + discount * compute_min_cost(table[next_state])
        previous_target = previous[0] + previous[1] * compute_min_cost(table[int(previous[2])])
        noise = alpha * abs(target - previous_target) / math.sqrt(2)
        statistics = agent.noise_statistics
        if statistics[1] < NOISE_WINDOW:
            statistics[1] += 1
        statistics[0] += (noise - statistics[0]) / statistics[1]
    previous[0] = cost
    previous[1] = discount
    previous[2] = next_state


@jitable
def update(agent: Agent, transition: Transition, beta: float, table_sample: float) -> None:
    """Learn from one transition. Double-Q picks its table with the uniform table_sample."""
    config = agent.config
    state, action, cost, discount, _ = transition
    table_index = 0
    if config.algorithm == DOUBLE_Q:
        table_index = 1 if table_sample < 0.5 else 2
    agent.visits[table_index, state, action] += 1
    alpha = agent.visits[table_index, state, action] ** -config.omega
    if config.auto_beta:
        update_noise_estimate(agent, transition, alpha)

    target = cost + discount * compute_next_value(agent, transition, beta, table_index)
    costs = agent.tables[table_index, state]
    prediction = costs[action]
    if config.algorithm == PSI:
        prediction = compute_free_energy(costs, agent.prior[state], beta)
    costs[action] += alpha * (target - prediction)  # (3)

    if config.algorithm == DOUBLE_Q:
        other_cost = agent.tables[3 - table_index, state, action]
        agent.tables[0, state, action] = (costs[action] + other_cost) / 2


def make_config(args: Args, defaults: dict[str, Any]) -> Config:
    """Resolve the flags. `defaults` holds the env's values of k, omega and epsilon."""
    is_soft = args.exploration == "soft"
    default_epsilon = 0.0 if is_soft else defaults["epsilon"]
    fixed_beta = args.beta if args.learner == "g" else 1.0  # Psi-learning's soft value has beta 1
    k = defaults["k"] if args.k is None else args.k
    if fixed_beta is not None:
        k = 0.0
    return Config(
        algorithm=ALGORITHM_NAMES.index(args.learner),
        gamma=args.gamma,
        omega=defaults["omega"] if args.omega is None else args.omega,
        epsilon=default_epsilon if args.epsilon is None else args.epsilon,
        soft_exploration=is_soft,
        auto_beta=k == "auto",
        k=0.0 if k == "auto" else k,
        initial_beta=fixed_beta or MIN_BETA,
    )


def make_agent(config: Config, prior: np.ndarray) -> Agent:
    initial_costs = np.where(prior > 0, 0.0, math.inf)
    return Agent(
        config=config,
        prior=prior,
        tables=np.tile(initial_costs, (3, 1, 1)),
        visits=np.zeros((3, *prior.shape)),
        previous_outcomes=np.zeros((*prior.shape, 3)),
        noise_statistics=np.zeros(2),
    )


def extract_policy(agents: list[Agent], betas: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of policy.npz. The greedy policy is `table.argmin(axis=0)`."""
    algorithm = agents[0].config.algorithm
    prior = agents[0].prior
    table = np.stack([agent.tables[0].T for agent in agents], axis=1)  # [actions, runs, states]
    visits = np.stack([agent.visits.sum(axis=0).T for agent in agents], axis=1)
    policy = {"table": table, "visits": visits, "value": table.min(axis=0)}
    if algorithm == G:
        weights = compute_policy_weight(table, prior.T[:, None], betas[:, None], policy["value"])
        policy["soft_policy"] = weights / weights.sum(axis=0)  # (2)
    if algorithm == PSI:
        for run_index, state in np.ndindex(policy["value"].shape):
            costs = agents[run_index].tables[0, state]
            value = compiled_free_energy(costs, prior[state], betas[run_index])
            policy["value"][run_index, state] = value
    return policy


compiled_free_energy = jit(compute_free_energy)
compiled_select_action = jit(select_action)
compiled_update = jit(update)


class GridMDP(NamedTuple):
    successors: np.ndarray  # [states, actions, outcomes]; the outcomes are equally likely
    start_states: np.ndarray
    goal_state: int
    is_episodic: bool  # otherwise every step begins in a new start state


@jit
def train_on_grid(
    agent: Agent,
    mdp: GridMDP,
    mean_costs: np.ndarray,  # [states, actions]
    state: int,  # -1 between episodes
    first_step: int,
    uniform_samples: np.ndarray,  # [steps, 5]
    cost_noise: np.ndarray,  # [steps]
) -> int:
    """Take a step for each row of uniform_samples, and return the final state."""
    for index in range(len(uniform_samples)):
        samples = uniform_samples[index]
        if state < 0:
            state = mdp.start_states[int(samples[0] * len(mdp.start_states))]
        beta = compute_beta(agent, first_step + index)
        action = select_action(agent, state, beta, samples[1], samples[2])
        next_state = mdp.successors[state, action, int(samples[3] * mdp.successors.shape[2])]
        cost = mean_costs[state, action] + cost_noise[index]
        terminated = next_state == mdp.goal_state
        discount = 0.0 if terminated else agent.config.gamma
        update(agent, Transition(state, action, cost, discount, next_state), beta, samples[4])
        state = next_state if mdp.is_episodic and not terminated else -1
    return state


def train_on_env(agent: Agent, env: gym.Env, state: int, step: int, samples: list[float]) -> int:
    """Take one step in a Gymnasium env, given three uniform samples, and return the new state."""
    beta = compute_beta(agent, step)
    action = compiled_select_action(agent, state, beta, samples[0], samples[1])
    next_state, reward, terminated, truncated, _ = env.step(action)
    discount = 0.0 if terminated else agent.config.gamma  # a truncated episode still bootstraps
    transition = Transition(state, action, -float(reward), discount, next_state)
    compiled_update(agent, transition, beta, samples[2])
    if terminated or truncated:
        next_state, _ = env.reset()
    return next_state


def run_training_loop(run: "Run", task: "Task", agents: list[Agent]) -> dict[str, np.ndarray]:
    args = run.args
    while run.step < args.total_timesteps:
        steps_to_evaluation = args.eval_every - run.step % args.eval_every
        step_count = min(steps_to_evaluation, args.total_timesteps - run.step, MAX_BLOCK_STEPS)
        task.train_agents(agents, run, step_count)
        if run.step % args.eval_every == 0 or run.step == args.total_timesteps:
            betas = np.array([compute_beta(agent, run.step) for agent in agents])
            policy = extract_policy(agents, betas)
            convert_to_finite_scalars({"the mean value": policy["value"].mean()})  # or raises
            metrics = task.get_training_metrics()
            metrics["charts/noise_scale"] = compute_noise_scale(agents[0].config, betas)
            if args.eval_episodes != 0:
                metrics = evaluate_policy(policy, task) | metrics
            run.log_evaluation(metrics)
            run.write_policy(policy)
    if args.prior != Args.prior and (betas == MAX_BETA).all():
        tqdm.write(
            "--k auto measured no noise, so beta is infinite, and --prior only breaks ties and "
            "excludes actions; specify --beta or a number for --k to regularize toward the prior"
        )
    return policy


def train(args: Args, env_fn: EnvFactory | None = None) -> dict[str, np.ndarray]:
    """Train on args.env or on env_fn(), and return the arrays of policy.npz."""
    if args.evaluate:
        return evaluate_saved_policy(args, env_fn)
    with open_task(args, env_fn) as task:
        run = Run(args, factory_env=task.factory_env)
        if run.is_finished():
            print(f"Already finished: {run.directory}")
            return load_tables(run, task)
        config = make_config(args, task.defaults)
        prior = load_prior(args.prior, task.shape)
        agents = [make_agent(config, prior) for _ in range(args.runs)]
        with run.lock(), run.start():
            policy = run_training_loop(run, task, agents)
            run.finish()
    return policy


# ==================================================================================================
# Infrastructure: envs, evaluation, the run directory and the command line.
# ==================================================================================================
SCRIPT_PATH = Path(globals().get("__file__", "notebook"))
RELEASE = "0.8.0"
RUN_FORMAT = 2
RUNTIME_FLAGS = {"run_dir", "evaluate", "track", "exp_name"}
EVALUATION_FLAGS = {"seed", "eval_episodes"}
LIBRARIES = ("gymnasium", "numba", "numpy")
DEFAULT_EVAL_EPISODES = 20
START_STATE_SAMPLES = 1000  # resets that estimate the start distribution of an env with a model
MAX_MODEL_SIZE = 50_000_000  # entries of the transition matrix
BYTES_PER_TABLE_ENTRY = 150  # for each run, state and action, including the copies that are saved
GRID_LAYOUTS = {  # S: start, G: goal, #: wall, X: cliff
    "gridworld": "........ .#..#... .#..#... .#..###. .##.G.#. ..#####. ........ ........",
    "cliff": "............ ............ ............ SXXXXXXXXXXG",
}
COST_MODELS = {  # a mean cost from U(1, max_cost), the std of the noise, and a suitable k
    "random": {"max_cost": 3, "std": 4, "k": 5e-5},
    "noisy": {"max_cost": 1, "std": 2, "k": 1e-4},
    "fixed": {"max_cost": 1, "std": 0, "k": 1e-3},
}
SLIP_COUNTS = [1, 3, 1, 3, 4, 3, 1, 3, 1]  # of 20 outcomes, for each of the gridworld's moves
TRANSPARENT_WRAPPERS = (  # these change no observation, action or reward
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.TimeLimit,
)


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
    if not isinstance(space, gym.spaces.Discrete):
        raise RunError(f"action_space must be Discrete, got {space}; use td3.py for a Box")
    return gym.spaces.Discrete(space.n), lambda action: int(space.start) + int(action)


def adapt_observations(space: gym.Space) -> tuple[gym.Space, Callable]:
    """Return the agent's observation space, and the function that maps space into it."""
    if not isinstance(space, gym.spaces.Discrete):
        raise RunError(f"observation_space must be Discrete, got {space}; use dqn.py")

    def convert_to_state(obs: Any) -> int:
        if not space.contains(obs):  # compiled code does not check its indices
            raise RunError(f"the observation must be in {space}, got {obs!r}")
        return int(obs) - int(space.start)

    return gym.spaces.Discrete(space.n), convert_to_state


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


def make_registered_env(env_id: str) -> gym.Env:
    """Create the env without its registered time limit."""
    if not re.fullmatch(r"([^:]+:)?[^:]+", env_id):
        raise RunError(f"--env must have the form id or module:id, got {env_id!r}")
    sys.path.append("")  # the module of module:id may be in the working directory
    try:
        return gym.make(env_id, max_episode_steps=-1, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        if isinstance(error, ImportError) and error.name:  # an import in the env's own code
            raise
        raise RunError(
            f"cannot create --env {env_id} ({error}); pip install its package, "
            "specify gridworld, cliff or module:id, or call train(args, env_fn)"
        ) from error


def make_env(
    args: Args, env_fn: EnvFactory | None = None, *, evaluation: bool = False
) -> EnvAdapter:
    """Create a Gymnasium env whose states and actions count from 0."""
    base_env = env_fn() if env_fn else make_registered_env(args.env)
    try:
        time_limit = get_time_limit(base_env, has_env_fn=env_fn is not None)
        if evaluation:
            time_limit = time_limit or MAX_EPISODE_LENGTH
        env = EnvAdapter(base_env, time_limit)
        env.reset(seed=0)  # finds errors before the run directory exists
    except BaseException:
        base_env.close()
        raise
    return env


def check_memory(run_count: int, shape: tuple[int, int]) -> None:
    required_bytes = BYTES_PER_TABLE_ENTRY * run_count * math.prod(shape)
    if required_bytes > psutil.virtual_memory().total:
        raise RunError(
            f"--runs {run_count} with tables of shape {shape} needs {required_bytes / 1e9:.0f} GB, "
            "which exceeds this machine's memory; lower --runs, or use dqn.py"
        )


def make_move_table(cells: np.ndarray) -> np.ndarray:
    """Return the cell [states, 9] that each king move reaches. A blocked move stays in place."""
    coordinates = list(np.ndindex(cells.shape))
    open_states = {cell: state for state, cell in enumerate(coordinates) if cells[cell] != "#"}
    move_table = np.zeros((cells.size, 9), dtype=np.int64)
    for state, (row, column) in enumerate(coordinates):
        for move, (row_index, column_index) in enumerate(np.ndindex(3, 3)):
            neighbor = (row + row_index - 1, column + column_index - 1)
            move_table[state, move] = open_states.get(neighbor, state)
    return move_table


class GridTask:
    """One of the poster's two envs. Each run has its own mean costs and its own generators."""

    factory_env = None

    def __init__(self, args: Args, cost_seed: int) -> None:
        cells = np.array([list(row) for row in GRID_LAYOUTS[args.env].split()])
        move_table = make_move_table(cells)
        cells = cells.ravel()
        goal_state = cells.tolist().index("G")
        self.is_cliff = args.env == "cliff"
        if self.is_cliff:
            start_states = np.flatnonzero(cells == "S")
            straight_moves = move_table[:, 1::2]  # up, left, right and down
            self.is_fall = cells[straight_moves] == "X"
            successors = np.where(self.is_fall, start_states, straight_moves)[..., None]
            cost_model = COST_MODELS["fixed"]
            extra_costs = 4 * self.is_fall - (straight_moves == goal_state)
            self.defaults = {"k": "auto", "omega": 0.8, "epsilon": 0.1}
        else:
            start_states = np.flatnonzero(cells == ".")
            successors = move_table[move_table].repeat(SLIP_COUNTS, axis=2)
            cost_model = COST_MODELS[args.costs]
            extra_costs = 0
            self.defaults = {"k": cost_model["k"], "omega": 0.8, "epsilon": 1.0}

        self.mdp = GridMDP(
            np.ascontiguousarray(successors), start_states, goal_state, self.is_cliff
        )
        self.shape = successors.shape[:2]
        check_memory(args.runs, self.shape)
        rng = np.random.default_rng(cost_seed)
        self.costs = extra_costs + rng.uniform(1, cost_model["max_cost"], (args.runs, *self.shape))
        self.cost_std = cost_model["std"]
        parent_rng = np.random.Generator(np.random.SFC64(args.seed))  # NumPy's fastest generator
        self.uniform_rngs = parent_rng.spawn(args.runs)
        self.noise_rngs = parent_rng.spawn(args.runs)
        self.states = [-1] * args.runs

        transitions = np.eye(len(cells))[successors].mean(axis=2)
        transitions[..., goal_state] = 0
        self.model = Model(transitions, self.costs, start_states, args.gamma)

    def train_agents(self, agents: list[Agent], run: "Run", step_count: int) -> None:
        for index, agent in enumerate(agents):
            self.states[index] = train_on_grid(
                agent,
                self.mdp,
                mean_costs=self.costs[index],
                state=self.states[index],
                first_step=run.step + 1,
                uniform_samples=self.uniform_rngs[index].random((step_count, 5)),
                cost_noise=self.noise_rngs[index].normal(scale=self.cost_std, size=step_count),
            )
        run.step += step_count

    def get_training_metrics(self) -> dict[str, Any]:
        return {}

    def evaluate_episodes(self, actions: np.ndarray, visits: np.ndarray) -> dict[str, Any]:
        if not self.is_cliff:
            return {}
        return {
            "return": self.model.compute_expected_returns(actions, time_limit=100),
            "falls": np.einsum("ars,sa->r", visits, self.is_fall),
            "exploration_cost": np.einsum("ars,rsa->r", visits, self.costs),
        }


class GymnasiumTask:
    """A Gymnasium env, with an instance for each run and one for evaluation."""

    def __init__(self, args: Args, env_fn: EnvFactory | None, stack: contextlib.ExitStack) -> None:
        self.args = args
        self.env_fn = env_fn
        self.stack = stack
        self.defaults = {"k": "auto", "omega": 0.6, "epsilon": 0.1}  # 0.8 is too slow for Taxi
        self.instances: list[EnvAdapter] = []
        env = self.open_env(evaluation=args.evaluate is not None)
        self.factory_env = env if env_fn else None
        self.time_limit = env.time_limit or MAX_EPISODE_LENGTH
        self.shape = get_table_shape(env)
        check_memory(args.runs, self.shape)
        self.model = read_model(env, args.gamma) if args.eval_episodes != 0 else None
        self.episode_count = args.eval_episodes or 0
        if args.eval_episodes is None and self.model is None:
            self.episode_count = DEFAULT_EVAL_EPISODES
        if args.evaluate:
            self.eval_env = env
            return

        if self.episode_count:
            self.eval_env = self.open_env(evaluation=True)
        envs = [env] + [self.open_env(evaluation=False) for _ in range(args.runs - 1)]
        self.envs = [gym.wrappers.RecordEpisodeStatistics(env) for env in envs]
        seed_generators(args.seed)
        self.rng = np.random.default_rng([args.seed, 1])
        self.states = []
        for index, run_env in enumerate(self.envs):
            state, _ = run_env.reset(seed=get_env_seed(args.seed, index))
            self.states.append(state)

    def open_env(self, *, evaluation: bool) -> EnvAdapter:
        seed_generators(self.args.seed)  # a constructor that draws random numbers builds one env
        env = self.stack.enter_context(make_env(self.args, self.env_fn, evaluation=evaluation))
        if self.instances and env.unwrapped is self.instances[-1].unwrapped:
            raise RunError("env_fn must return a new env on each call, or set eval_episodes=0")
        self.instances.append(env)
        return env

    def train_agents(self, agents: list[Agent], run: "Run", step_count: int) -> None:
        for _ in range(step_count):
            run.step += 1
            samples = self.rng.random((len(agents), 3)).tolist()
            for index, agent in enumerate(agents):
                self.states[index] = train_on_env(
                    agent, self.envs[index], self.states[index], run.step, samples[index]
                )

    def get_training_metrics(self) -> dict[str, Any]:
        recent_returns = [value for env in self.envs for value in env.return_queue]
        return {"charts/episodic_return": np.mean(recent_returns)} if recent_returns else {}

    def evaluate_episodes(self, actions: np.ndarray, visits: np.ndarray) -> dict[str, Any]:
        if self.model and self.episode_count == 0:
            return {"return": self.model.compute_expected_returns(actions, self.time_limit)}
        returns = []
        for index, run_actions in enumerate(actions):
            seed = get_env_seed(self.args.seed + 10_000, index)
            returns.append(
                compute_mean_return(run_actions, self.eval_env, seed, self.episode_count)
            )
        return {"return": np.array(returns)}


Task = GridTask | GymnasiumTask


def get_table_shape(env: gym.Env) -> tuple[int, int]:
    return gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)


def get_env_seed(seed: int, run_index: int) -> int:
    return 100_000 * seed + run_index


@contextlib.contextmanager
def open_task(args: Args, env_fn: EnvFactory | None) -> Iterator[Task]:
    """Yield the envs of all runs, and close them afterward."""
    with contextlib.ExitStack() as stack:
        if env_fn or args.env not in GRID_LAYOUTS:
            yield GymnasiumTask(args, env_fn, stack)
        elif args.evaluate:  # another --seed would generate other gridworlds than the policy's own
            yield GridTask(args, cost_seed=load_args(get_run_directory(args)).seed)
        else:
            yield GridTask(args, cost_seed=args.seed)


# The prior


def parse_weight(text: str) -> float | None:
    """Parse a number, with a decimal point or comma and an optional %. Return None for a label."""
    try:
        weight = float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        return None
    return weight / 100 if text.endswith("%") else weight


def read_csv_weights(path: Path, shape: tuple[int, int]) -> list[list[Any]]:
    """Read the rows that hold numbers, without a header or a first column that labels states."""
    state_count, action_count = shape
    lines = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()
    delimiter = next((mark for mark in "\t;" if lines and mark in lines[-1]), ",")
    ambiguous_number = r"[1-9]\d{0,2}\.\d{3}" if delimiter == ";" else r"[1-9]\d{0,2},\d{3}"
    rows = []
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        cells = [cell.strip() for cell in row if cell.strip()]
        if any(re.fullmatch(ambiguous_number, cell) for cell in cells):
            raise ValueError(f"a mark in {cells} may separate thousands or decimals")
        if any(parse_weight(cell) is not None for cell in cells):
            rows.append(cells)
    action_indices = [str(action) for action in range(action_count)]
    if len(rows) == state_count + 1 and rows[0][-action_count:] == action_indices:
        del rows[0]

    table = []
    for state, cells in enumerate(rows):
        weights = [parse_weight(cell) for cell in cells]
        if len(weights) == action_count + 1 and weights[0] in (None, state):
            del weights[0]
        if len(weights) != action_count or None in weights:
            raise ValueError(f"state {state} has the row {cells}")
        table.append(weights)
    return table


def load_prior(text: str, shape: tuple[int, int]) -> np.ndarray:
    """Return rho [states, actions], given the text of --prior."""
    path = Path(text)
    weights: Any
    try:
        if text.lower() == "uniform":
            weights = np.ones(shape)
        elif path.suffix.lower() == ".npy":
            weights = np.load(path.expanduser())
        elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
            weights = read_csv_weights(path.expanduser(), shape)
        else:
            weights = re.findall(r"[^][(),; ]+", text)
        return normalize_weights(np.array(weights, dtype=np.float64, ndmin=2), shape)
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise RunError(
            f"cannot use --prior {text} ({error}); specify {shape[1]} weights, one for each "
            f"action, or a .npy or UTF-8 .csv table with such a row for each of {shape[0]} states"
        ) from error


def normalize_weights(weights: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if weights.shape not in (shape, (1, shape[1])):
        raise ValueError(f"the weights have shape {weights.shape}")
    prior = np.zeros(shape)
    for state, row in enumerate(np.broadcast_to(weights, shape)):
        if not (row.min() >= 0 and 0 < row.sum() < math.inf):
            raise ValueError(f"state {state} needs finite weights >= 0, not all 0, got {row}")
        prior[state] = row / row.sum()
    return prior


# Evaluation


class Model:
    """The exact dynamics of an env. Its arguments `actions` are policies [runs, states]."""

    def __init__(
        self, transitions: np.ndarray, costs: np.ndarray, start_states: np.ndarray, gamma: float
    ) -> None:
        self.transitions = transitions  # [states, actions, states]; terminations are left out
        self.costs = costs  # [runs or 1, states, actions]
        self.gamma = gamma
        self.states = np.arange(len(transitions))
        start_counts = np.bincount(start_states, minlength=len(transitions))
        self.start_distribution = start_counts / len(start_states)
        self.is_reachable = self.find_reachable_states()
        self.optimal_values = self.run_value_iteration()  # [runs or 1, states]

    def find_reachable_states(self) -> np.ndarray:
        is_reachable = self.start_distribution > 0
        while True:
            next_reachable = is_reachable | self.transitions[is_reachable].any(axis=(0, 1))
            if np.array_equal(next_reachable, is_reachable):
                return is_reachable
            is_reachable = next_reachable

    def run_value_iteration(self) -> np.ndarray:
        values = np.zeros(self.costs.shape[:2])
        residual = math.inf
        while residual > 1e-12 * np.abs(values).max():
            future_costs = np.tensordot(values, self.transitions, axes=(1, 2))
            next_values = (self.costs + self.gamma * future_costs).min(axis=2)
            residual = np.abs(next_values - values).max()
            values = next_values
        return values

    def get_markov_chains(self, actions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the transitions [states, states] and the costs [states] of each run's policy."""
        costs = np.broadcast_to(self.costs, (len(actions), *self.costs.shape[1:]))
        for run_actions, run_costs in zip(actions, costs, strict=True):
            yield self.transitions[self.states, run_actions], run_costs[self.states, run_actions]

    def compute_policy_values(self, actions: np.ndarray) -> np.ndarray:
        identity = np.eye(len(self.states))
        values = []
        for transitions, costs in self.get_markov_chains(actions):
            values.append(np.linalg.solve(identity - self.gamma * transitions, costs))
        return np.array(values)

    def compute_expected_returns(self, actions: np.ndarray, time_limit: int) -> np.ndarray:
        returns = []
        for transitions, costs in self.get_markov_chains(actions):
            sources, targets = transitions.nonzero()  # the matrix is sparse
            probabilities = transitions[sources, targets]
            values = np.zeros(len(costs))
            for _ in range(time_limit):
                weights = probabilities * values[targets]
                values = np.bincount(sources, weights, minlength=len(costs)) - costs
            returns.append(self.start_distribution @ values)
        return np.array(returns)


def read_model(env: EnvAdapter, gamma: float) -> Model | None:
    """Read the table P of a toy-text env, unless a wrapper may have changed what it describes."""
    inner_env: Any = env.env
    while isinstance(inner_env, TRANSPARENT_WRAPPERS):
        inner_env = inner_env.env
    outcome_table = getattr(inner_env, "P", None)
    state_count, action_count = get_table_shape(env)
    if not isinstance(outcome_table, dict) or state_count**2 * action_count > MAX_MODEL_SIZE:
        return None
    transitions = np.zeros((state_count, action_count, state_count))
    costs = np.zeros((1, state_count, action_count))
    for state, action in np.ndindex(state_count, action_count):
        obs = inner_env.observation_space.start + state
        outcomes = outcome_table[obs][env.convert_action(action)]
        for probability, next_obs, reward, terminated in outcomes:
            costs[0, state, action] -= probability * reward
            if not terminated:
                transitions[state, action, env.convert_obs(next_obs)] += probability
    start_states = [env.reset(seed=seed)[0] for seed in range(START_STATE_SAMPLES)]
    return Model(transitions, costs, np.array(start_states), gamma)


def compute_mean_return(actions: np.ndarray, env: gym.Env, seed: int, episode_count: int) -> float:
    """Roll out a policy [states] from a fixed seed, leaving the global generators as they were."""
    total_reward = 0.0
    with isolate_generators(seed):
        for episode in range(episode_count):
            state, _ = env.reset(seed=seed if episode == 0 else None)
            done = False
            while not done:
                state, reward, terminated, truncated, _ = env.step(actions[state])
                total_reward += float(reward)
                done = terminated or truncated
    return total_reward / episode_count


def evaluate_policy(policy: dict[str, np.ndarray], task: Task) -> dict[str, Any]:
    """Evaluate the greedy policy of each run, and return the mean and the std over the runs."""
    actions = policy["table"].argmin(axis=0)
    run_metrics = task.evaluate_episodes(actions, policy["visits"])
    if task.model:
        optimal_values = np.broadcast_to(task.model.optimal_values, actions.shape)
        bias = optimal_values - policy["value"]
        state_metrics = {  # in terms of rewards, like the metrics of the other scripts
            "q_predicted": -policy["value"],
            "q_true": -optimal_values,
            "bias": bias,
            "abs_error": np.abs(bias),
            "regret": task.model.compute_policy_values(actions) - optimal_values,
        }
        for name, values in state_metrics.items():
            run_metrics[name] = values[:, task.model.is_reachable].mean(axis=1)
    metrics = {f"eval/{name}": values.mean() for name, values in run_metrics.items()}
    if len(actions) > 1:
        metrics |= {f"eval/{name}_std": values.std(ddof=1) for name, values in run_metrics.items()}
    return metrics


def compute_noise_scale(config: Config, betas: np.ndarray) -> float:
    """Return the mean temperature 1 / beta for G-learning, and otherwise epsilon."""
    if config.algorithm != G:
        return config.epsilon
    return np.where(betas < MAX_BETA, 1 / betas, 0).mean()


def load_tables(run: "Run", task: Task) -> dict[str, np.ndarray]:
    state_count, action_count = task.shape
    shape = (action_count, run.args.runs, state_count)
    return load_policy(run.directory, {"table": shape, "visits": shape, "value": shape[1:]})


def evaluate_saved_policy(args: Args, env_fn: EnvFactory | None) -> dict[str, np.ndarray]:
    """Print the evaluation of the policy in the directory args.evaluate, as JSON."""
    check_evaluation_flags(args)
    with open_task(args, env_fn) as task:
        run = Run(args, factory_env=task.factory_env)
        policy = load_tables(run, task)
        print(json.dumps(evaluate_policy(policy, task)))
    return policy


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
