"""Train G-learning or one of its baselines on an env of its poster, and log the exact errors.

python tools/compare_tabular.py --env gridworld --runs 100 --learner q
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's other threads would only busy-wait
# g_learning.py is in ../algos in a checkout, and in .. in the installed package.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "algos"))

import filelock
import g_learning
import numba
import numpy as np
import pydantic
import tyro
from g_learning import MAX_BETA, Steps, UnitInterval, compute_free_energy, compute_soft_policy
from noiserl_tabular.grids import COST_MODELS, Grid, Model, build_cliff, build_gridworld
from noiserl_tabular.learners import (
    LEARNERS,
    PSI_BETA,
    Agent,
    Settings,
    build_agent,
    compile_training_loop,
)
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tqdm import tqdm

ALGORITHM = "compare_tabular"
MAX_BLOCK_STEPS = 10_000  # steps whose random numbers are generated at once
# Each flag on the left has an effect only where the other flag has one of the values.
FLAG_REQUIREMENTS = {
    "costs": ("env", ["gridworld"]),
    "k": ("learner", ["g"]),
    "beta": ("learner", ["g"]),
    "exploration": ("learner", ["g"]),
    "prior": ("learner", ["g", "psi", "q-rho"]),
}


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train G-learning, or one of the tabular algorithms that its poster compares it with."""

    # Experiment

    env: Annotated[Literal["gridworld", "cliff"], tyro.conf.arg(aliases=["--env-id"])] = "gridworld"
    costs: Literal["random", "noisy", "fixed"] = "random"  # cost model of the gridworld
    runs: PositiveInt = 1  # independent runs, reported as their mean
    seed: NonNegativeInt = 1  # seed of every random number generator
    total_timesteps: Steps = 250_000  # env steps of each run
    eval_every: Steps = 10_000  # steps between evaluations
    eval_episodes: NonNegativeInt | None = None  # 0 skips the evaluations, which are exact
    run_dir: Path | None = None  # run directory; by default a new one under runs/
    track: bool = False  # log to Weights & Biases
    exp_name: str = ALGORITHM  # names the W&B group and the default run directory

    # Algorithm

    learner: Literal["g", "q", "double-q", "psi", "consistent", "q-rho", "expected-sarsa"] = "g"
    gamma: Annotated[float, Field(ge=0, le=0.999)] = 0.95  # discount factor
    omega: UnitInterval = 0.8  # the step size is visits^-omega
    # slope of beta = k t, or auto; by default set by --costs in the gridworld, auto on the cliff
    k: NonNegativeFloat | Literal["auto"] | None = None
    beta: NonNegativeFloat | None = None  # fixed inverse temperature, in place of --k
    # uniform, a weight for each action such as 1,2,1,1, or a .npy or .csv table [states, actions]
    prior: Annotated[str, pydantic.BeforeValidator(str)] = "uniform"
    exploration: Literal["epsilon-greedy", "soft"] = "epsilon-greedy"  # soft acts with pi
    # probability of a random action; by default 1 in the gridworld, 0.1 on the cliff, 0 with soft
    epsilon: UnitInterval | None = None

    def __post_init__(self) -> None:
        if self.beta is not None and self.k is not None:
            raise ValueError(f"--beta {self.beta} and --k {self.k} both set beta; remove one")
        for name, (other_name, values) in FLAG_REQUIREMENTS.items():
            is_specified = getattr(self, name) != getattr(Args, name)
            if is_specified and getattr(self, other_name) not in values:
                raise ValueError(f"--{name} needs --{other_name} {' or '.join(values)}")


def resolve_settings(args: Args) -> Settings:
    is_soft = args.exploration == "soft"
    k = args.k
    if k is None and args.env == "gridworld":
        k = COST_MODELS[args.costs].k
    default_epsilon = 0.0 if is_soft else {"gridworld": 1.0, "cliff": 0.1}[args.env]
    return Settings(
        gamma=args.gamma,
        omega=args.omega,
        epsilon=default_epsilon if args.epsilon is None else args.epsilon,
        is_soft=is_soft,
        fixed_beta=args.beta,
        k=None if k == "auto" else k,
    )


def compute_beta(agent: Agent, step: int) -> float:
    noise = agent.noise_statistics[0]
    return g_learning.compute_beta(agent.settings.fixed_beta, agent.settings.k, step, noise)


def compute_values(agent: Agent, learner: str) -> np.ndarray:
    """Return the learned cost of each state."""
    if learner != "psi":
        return agent.table.min(axis=1)
    rows = zip(agent.table, agent.prior, strict=True)
    return np.array([compiled_free_energy(costs, prior, PSI_BETA) for costs, prior in rows])


@numba.njit
def compiled_free_energy(costs: np.ndarray, prior: np.ndarray, beta: float) -> float:
    return compute_free_energy(costs, prior, beta)


def evaluate_agents(agents: list[Agent], model: Model, learner: str) -> dict[str, float]:
    """Evaluate the greedy policy of each run, and return the mean and the std over the runs."""
    tables = np.array([agent.table for agent in agents])
    run_metrics = model.evaluate(
        actions=g_learning.select_greedy_actions(tables, agents[0].prior),
        values=np.array([compute_values(agent, learner) for agent in agents]),
        visits=np.array([agent.visits for agent in agents]),
    )
    metrics = {f"eval/{name}": values.mean() for name, values in run_metrics.items()}
    if len(agents) > 1:
        metrics |= {f"eval/{name}_std": values.std(ddof=1) for name, values in run_metrics.items()}
    return metrics


def compute_noise_scale(agents: list[Agent], learner: str, step: int) -> float:
    """Return the mean temperature 1 / beta for G-learning, and otherwise epsilon."""
    if learner != "g":
        return agents[0].settings.epsilon
    betas = np.array([compute_beta(agent, step) for agent in agents])
    return np.where(betas < MAX_BETA, 1 / betas, 0).mean()


def extract_policy(agents: list[Agent], args: Args) -> dict[str, np.ndarray]:
    """Return the arrays of policy.npz: value [runs, states], and others [actions, runs, states]."""
    policy = {
        "table": np.stack([agent.table.T for agent in agents], axis=1),
        "visits": np.stack([agent.visits.T for agent in agents], axis=1),
        "value": np.array([compute_values(agent, args.learner) for agent in agents]),
    }
    if args.learner == "g":
        policy["soft_policy"] = np.zeros(policy["table"].shape)
        for run_index, state in np.ndindex(policy["value"].shape):
            agent = agents[run_index]
            beta = compute_beta(agent, args.total_timesteps)
            probabilities = compute_soft_policy(agent.table[state], agent.prior[state], beta)
            policy["soft_policy"][:, run_index, state] = probabilities
    return policy


def run_training_loop(agents: list[Agent], grid: Grid, args: Args, run: g_learning.Run) -> None:
    take_steps = compile_training_loop(LEARNERS[args.learner])
    model = Model(grid, args.gamma)
    parent_rng = np.random.Generator(np.random.SFC64(args.seed))  # NumPy's fastest generator
    uniform_rngs = parent_rng.spawn(args.runs)
    noise_rngs = parent_rng.spawn(args.runs)
    states = [-1] * args.runs
    step = 0
    while step < args.total_timesteps:
        steps_to_evaluation = args.eval_every - step % args.eval_every
        step_count = min(steps_to_evaluation, args.total_timesteps - step, MAX_BLOCK_STEPS)
        for run_index, agent in enumerate(agents):
            states[run_index] = take_steps(
                agent,
                grid,
                run_index,
                state=states[run_index],
                first_step=step + 1,
                uniform_samples=uniform_rngs[run_index].random((step_count, 5)),
                cost_noise=noise_rngs[run_index].normal(scale=grid.noise_std, size=step_count),
            )
        step += step_count
        if step % args.eval_every == 0 or step == args.total_timesteps:
            metrics: dict[str, Any] = {}
            if args.eval_episodes != 0:
                metrics = evaluate_agents(agents, model, args.learner)
            metrics["charts/noise_scale"] = compute_noise_scale(agents, args.learner, step)
            run.log_evaluation(step, metrics)

    if args.learner == "g" and args.prior != "uniform" and metrics["charts/noise_scale"] == 0:
        tqdm.write(g_learning.UNUSED_PRIOR_MESSAGE)
    run.save("policy.npz", extract_policy(agents, args))
    run.save("summary.json", run.summary)


def train(args: Args) -> dict[str, np.ndarray]:
    """Train args.runs agents, and return the arrays of policy.npz."""
    if args.env == "cliff":
        grid = build_cliff(args.runs)
    else:
        grid = build_gridworld(COST_MODELS[args.costs], args.runs, args.seed)
    prior = g_learning.load_prior(args.prior, shape=grid.successors.shape[:2])
    config = g_learning.build_config(args) | {"script": ALGORITHM, "algorithm": ALGORITHM}
    with contextlib.ExitStack() as stack:
        run = g_learning.Run(config, stack)
        if not run.is_finished():
            run.start()
            agents = [build_agent(resolve_settings(args), prior) for _ in range(args.runs)]
            run_training_loop(agents, grid, args, run)
        return dict(np.load(run.directory / "policy.npz"))


def main() -> None:
    try:
        train(g_learning.parse_args(Args, sys.argv[1:]))
    except (g_learning.UsageError, ModuleNotFoundError, filelock.Timeout) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
