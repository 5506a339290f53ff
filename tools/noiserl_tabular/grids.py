"""The poster's gridworld and cliff, and the exact values of their policies."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class CostModel(NamedTuple):
    max_mean: float  # each state and action has a mean cost from U(1, max_mean)
    noise_std: float
    k: float  # a slope of beta that suits these costs


COST_MODELS = {
    "random": CostModel(max_mean=3, noise_std=4, k=5e-5),
    "noisy": CostModel(max_mean=1, noise_std=2, k=1e-4),
    "fixed": CostModel(max_mean=1, noise_std=0, k=1e-3),
}
# S: start, G: goal, #: wall, X: cliff
GRIDWORLD_LAYOUT = """
    ........
    .#..#...
    .#..#...
    .#..###.
    .##.G.#.
    ..#####.
    ........
    ........
"""
CLIFF_LAYOUT = """
    ............
    ............
    ............
    SXXXXXXXXXXG
"""
SLIP_COUNTS = [1, 3, 1, 3, 4, 3, 1, 3, 1]  # of 20 outcomes, for each king move
CLIFF_TIME_LIMIT = 100  # steps behind eval/return


class Grid(NamedTuple):
    successors: np.ndarray  # [states, actions, outcomes]; the outcomes are equally likely
    mean_costs: np.ndarray  # [runs, states, actions]
    noise_std: float
    is_fall: np.ndarray  # [states, actions]
    start_states: np.ndarray
    goal_state: int
    is_episodic: bool  # otherwise every step begins in a new start state


def parse_layout(layout: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's letter, and the states [states, 9] that its king moves reach."""
    cells = np.array([list(row) for row in layout.split()])
    coordinates = list(np.ndindex(cells.shape))
    open_states = {cell: state for state, cell in enumerate(coordinates) if cells[cell] != "#"}
    moves = np.zeros((cells.size, 9), dtype=np.int64)
    for state, (row, column) in enumerate(coordinates):
        for move, (row_index, column_index) in enumerate(np.ndindex(3, 3)):
            neighbor = (row + row_index - 1, column + column_index - 1)
            moves[state, move] = open_states.get(neighbor, state)  # a blocked move stays
    return cells.ravel(), moves


def build_gridworld(cost_model: CostModel, run_count: int, seed: int) -> Grid:
    cells, moves = parse_layout(GRIDWORLD_LAYOUT)
    rng = np.random.default_rng(seed)
    return Grid(
        successors=moves[moves].repeat(SLIP_COUNTS, axis=2),  # a slip follows each move
        mean_costs=rng.uniform(1, cost_model.max_mean, size=(run_count, *moves.shape)),
        noise_std=float(cost_model.noise_std),
        is_fall=np.zeros(moves.shape, dtype=bool),
        start_states=np.flatnonzero(cells == "."),
        goal_state=cells.tolist().index("G"),
        is_episodic=False,
    )


def build_cliff(run_count: int) -> Grid:
    cells, king_moves = parse_layout(CLIFF_LAYOUT)
    moves = king_moves[:, 1::2]  # up, left, right and down
    start_states = np.flatnonzero(cells == "S")
    is_fall = cells[moves] == "X"
    costs = np.select([is_fall, cells[moves] == "G"], [5.0, 0.0], default=1.0)
    return Grid(
        successors=np.where(is_fall, start_states, moves)[..., None],
        mean_costs=np.tile(costs, (run_count, 1, 1)),
        noise_std=0.0,
        is_fall=is_fall,
        start_states=start_states,
        goal_state=cells.tolist().index("G"),
        is_episodic=True,
    )


class Model:
    """The exact dynamics of a grid. Its arguments `actions` are policies [runs, states]."""

    def __init__(self, grid: Grid, gamma: float) -> None:
        self.grid = grid
        self.gamma = gamma
        self.identity = np.eye(len(grid.successors))
        self.transitions = self.identity[grid.successors].mean(axis=2)  # [states, actions, states]
        self.transitions[..., grid.goal_state] = 0  # nothing follows a termination
        self.is_reachable = self.transitions[grid.start_states].any(axis=(0, 1))
        for _ in self.identity:  # no shortest path has more steps than there are states
            self.is_reachable |= self.transitions[self.is_reachable].any(axis=(0, 1))
        self.optimal_values = self.run_value_iteration()  # [runs, states]

    def run_value_iteration(self) -> np.ndarray:
        values = np.zeros(self.grid.mean_costs.shape[:2])
        residual = np.inf
        while residual > 1e-12 * np.abs(values).max():
            future_costs = np.tensordot(values, self.transitions, axes=(1, 2))
            next_values = (self.grid.mean_costs + self.gamma * future_costs).min(axis=2)
            residual = np.abs(next_values - values).max()
            values = next_values
        return values

    def get_markov_chains(self, actions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the transitions [states, states] and the costs [states] of each run's policy."""
        states = np.arange(len(self.transitions))
        for run_actions, costs in zip(actions, self.grid.mean_costs, strict=True):
            yield self.transitions[states, run_actions], costs[states, run_actions]

    def compute_policy_values(self, actions: np.ndarray) -> np.ndarray:
        """Return the discounted costs [runs, states]."""
        values = []
        for transitions, costs in self.get_markov_chains(actions):
            values.append(np.linalg.solve(self.identity - self.gamma * transitions, costs))
        return np.array(values)

    def compute_returns(self, actions: np.ndarray, time_limit: int) -> np.ndarray:
        """Return each run's undiscounted return from a start state."""
        returns = []
        for transitions, costs in self.get_markov_chains(actions):
            values = np.zeros(len(costs))
            for _ in range(time_limit):
                values = transitions @ values - costs
            returns.append(values[self.grid.start_states].mean())
        return np.array(returns)

    def evaluate(
        self, actions: np.ndarray, values: np.ndarray, visits: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return metrics [runs], given values [runs, states] and visits [runs, states, actions]."""
        bias = self.optimal_values - values
        state_metrics = {  # in terms of rewards, like the metrics of the scripts
            "q_predicted": -values,
            "q_true": -self.optimal_values,
            "bias": bias,
            "abs_error": np.abs(bias),
            "regret": self.compute_policy_values(actions) - self.optimal_values,
        }
        metrics = {
            name: array[:, self.is_reachable].mean(axis=1) for name, array in state_metrics.items()
        }
        if self.grid.is_episodic:
            metrics["return"] = self.compute_returns(actions, CLIFF_TIME_LIMIT)
            metrics["falls"] = (visits * self.grid.is_fall).sum(axis=(1, 2))
            metrics["exploration_cost"] = (visits * self.grid.mean_costs).sum(axis=(1, 2))
        return metrics
