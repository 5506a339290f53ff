"""G-learning and its six baselines, compiled with numba. Each is one function of LEARNERS."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from g_learning import (
    MAX_BETA,
    NOISE_WINDOW,
    Outcome,
    compute_beta,
    compute_free_energy,
    compute_soft_policy,
    measure_noise,
)
from noiserl_tabular.grids import Grid
from numba.extending import register_jitable

PSI_BETA = 1.0  # the inverse temperature of Psi-learning's soft value
JIT_OPTIONS: dict[str, Any] = {
    "_nrt": False,  # no reference counting, which is slow; such code cannot allocate arrays
    "forceinline": True,
    "error_model": "numpy",  # no check for division by zero
    "no_cfunc_wrapper": True,  # shortens compilation
}
# Both decorators make a Python function callable from compiled code.
jitable = register_jitable(**JIT_OPTIONS)
allocating_jitable = register_jitable(**JIT_OPTIONS | {"_nrt": True})

jitable(compute_beta)
jitable(measure_noise)
allocating_jitable(compute_free_energy)
allocating_jitable(compute_soft_policy)


class Settings(NamedTuple):
    """The flags, with every default resolved."""

    gamma: float
    omega: float
    epsilon: float
    is_soft: bool  # explores with the soft policy
    fixed_beta: float | None
    k: float | None  # None for auto


class Agent(NamedTuple):
    """The state of one run. Only Double-Q has a second table."""

    settings: Settings
    prior: np.ndarray  # [states, actions]
    table: np.ndarray  # [states, actions]; infinite where the prior is 0
    visits: np.ndarray  # [states, actions]
    double_tables: np.ndarray  # [2, states, actions], whose mean is table
    double_visits: np.ndarray  # [2, states, actions], whose sum is visits
    previous_outcomes: np.ndarray  # [states, actions, 3]: the fields of Outcome
    noise_statistics: np.ndarray  # [2]: the mean noise for --k auto, and its sample count


class Step(NamedTuple):
    state: int
    action: int
    outcome: Outcome
    alpha: float
    beta: float
    uniform_sample: float  # selects Double-Q's table


def build_agent(settings: Settings, prior: np.ndarray) -> Agent:
    return Agent(
        settings=settings,
        prior=prior.copy(),
        table=np.where(prior > 0, 0.0, math.inf),
        visits=np.zeros(prior.shape),
        double_tables=np.zeros((2, *prior.shape)),
        double_visits=np.zeros((2, *prior.shape)),
        previous_outcomes=np.zeros((*prior.shape, 3)),
        noise_statistics=np.zeros(2),
    )


@jitable
def compute_mean_cost(costs: np.ndarray, prior: np.ndarray) -> float:
    mean_cost = 0.0
    for action in range(len(costs)):
        if prior[action] > 0:  # the other costs are infinite
            mean_cost += prior[action] * costs[action]
    return mean_cost


@jitable
def apply_td_update(table: np.ndarray, step: Step, next_value: float) -> None:
    target = step.outcome.cost + step.outcome.discount * next_value
    table[step.state, step.action] += step.alpha * (target - table[step.state, step.action])


@jitable
def update_g(agent: Agent, step: Step) -> None:
    if agent.settings.k is None and agent.settings.fixed_beta is None:
        update_noise(agent, step)
    next_state = step.outcome.next_state
    free_energy = compute_free_energy(agent.table[next_state], agent.prior[next_state], step.beta)
    apply_td_update(agent.table, step, free_energy)


@jitable
def update_noise(agent: Agent, step: Step) -> None:
    previous = agent.previous_outcomes[step.state, step.action]
    if agent.visits[step.state, step.action] > 1:
        previous_outcome = Outcome(previous[0], previous[1], int(previous[2]))
        noise = measure_noise(agent.table, step.outcome, previous_outcome, step.alpha)
        statistics = agent.noise_statistics
        statistics[1] = min(statistics[1] + 1, NOISE_WINDOW)
        statistics[0] += (noise - statistics[0]) / statistics[1]
    previous[0], previous[1], previous[2] = step.outcome


@jitable
def update_q(agent: Agent, step: Step) -> None:
    apply_td_update(agent.table, step, min(agent.table[step.outcome.next_state]))


@jitable
def update_double_q(agent: Agent, step: Step) -> None:
    """One table selects the next action and is updated, and the other evaluates that action."""
    state, action, outcome, _, beta, uniform_sample = step
    table_index = int(uniform_sample >= 0.5)
    table = agent.double_tables[table_index]
    other_table = agent.double_tables[1 - table_index]
    # Each table counts its own visits. Shared counts would double its error.
    agent.double_visits[table_index, state, action] += 1
    alpha = agent.double_visits[table_index, state, action] ** -agent.settings.omega
    next_value = other_table[outcome.next_state, table[outcome.next_state].argmin()]
    apply_td_update(table, Step(state, action, outcome, alpha, beta, uniform_sample), next_value)
    agent.table[state, action] = (table[state, action] + other_table[state, action]) / 2


@jitable
def update_psi(agent: Agent, step: Step) -> None:
    """The TD error compares the soft values of both states."""
    cost, discount, next_state = step.outcome
    value = compute_free_energy(agent.table[step.state], agent.prior[step.state], PSI_BETA)
    next_value = compute_free_energy(agent.table[next_state], agent.prior[next_state], PSI_BETA)
    agent.table[step.state, step.action] += step.alpha * (cost + discount * next_value - value)


@jitable
def update_consistent(agent: Agent, step: Step) -> None:
    """Q-learning, except that a step which stays in its state repeats its action."""
    if step.outcome.next_state == step.state:
        apply_td_update(agent.table, step, agent.table[step.state, step.action])
    else:
        update_q(agent, step)


@jitable
def update_q_rho(agent: Agent, step: Step) -> None:
    """Evaluate the prior, as G-learning does at a beta of 0."""
    next_state = step.outcome.next_state
    mean_cost = compute_mean_cost(agent.table[next_state], agent.prior[next_state])
    apply_td_update(agent.table, step, mean_cost)


@jitable
def update_expected_sarsa(agent: Agent, step: Step) -> None:
    """Evaluate the epsilon-greedy policy."""
    costs = agent.table[step.outcome.next_state]
    mean_cost = compute_mean_cost(costs, agent.prior[step.outcome.next_state])
    epsilon = agent.settings.epsilon
    apply_td_update(agent.table, step, (1 - epsilon) * min(costs) + epsilon * mean_cost)


LEARNERS = {
    "g": update_g,
    "q": update_q,
    "double-q": update_double_q,
    "psi": update_psi,
    "consistent": update_consistent,
    "q-rho": update_q_rho,
    "expected-sarsa": update_expected_sarsa,
}


@allocating_jitable
def sample_soft_action(costs: np.ndarray, prior: np.ndarray, beta: float, uniform: float) -> int:
    """Sample from the soft policy, given a uniform sample from [0, 1)."""
    policy = compute_soft_policy(costs, prior, beta)
    for action in range(len(policy)):
        if policy[action] > 0:
            sampled_action = action
            uniform -= policy[action]
            if uniform < 0:
                break
    return sampled_action


@jitable
def sample_greedy_action(costs: np.ndarray, prior: np.ndarray, uniform: float) -> int:
    """Return the action of least cost. Only a tie needs the soft policy, which is slower."""
    min_cost = min(costs)
    tie_count = 0
    for action in range(len(costs)):
        if costs[action] == min_cost:
            greedy_action = action
            tie_count += 1
    return greedy_action if tie_count == 1 else sample_soft_action(costs, prior, MAX_BETA, uniform)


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


@functools.cache
def compile_training_loop(update: Callable[[Agent, Step], None]) -> Callable:
    @numba.njit(**JIT_OPTIONS)
    def take_steps(
        agent: Agent,
        grid: Grid,
        run_index: int,
        state: int,  # -1 between episodes
        first_step: int,
        uniform_samples: np.ndarray,  # [steps, 5]
        cost_noise: np.ndarray,  # [steps]
    ) -> int:
        """Take a step for each row of uniform_samples, and return the final state."""
        gamma, omega, epsilon, is_soft, fixed_beta, k = agent.settings
        for index in range(len(uniform_samples)):
            samples = uniform_samples[index]
            if state < 0:
                state = grid.start_states[int(samples[0] * len(grid.start_states))]
            beta = compute_beta(fixed_beta, k, first_step + index, agent.noise_statistics[0])
            prior = agent.prior[state]
            if samples[1] < epsilon:
                action = sample_random_action(prior, samples[2])
            elif is_soft:
                action = sample_soft_action(agent.table[state], prior, beta, samples[2])
            else:
                action = sample_greedy_action(agent.table[state], prior, samples[2])

            next_state = grid.successors[state, action, int(samples[3] * grid.successors.shape[2])]
            cost = grid.mean_costs[run_index, state, action] + cost_noise[index]
            terminated = next_state == grid.goal_state
            outcome = Outcome(cost, 0.0 if terminated else gamma, next_state)
            agent.visits[state, action] += 1
            alpha = agent.visits[state, action] ** -omega
            update(agent, Step(state, action, outcome, alpha, beta, samples[4]))
            state = next_state if grid.is_episodic and not terminated else -1
        return state

    return take_steps
