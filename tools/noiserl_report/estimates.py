"""Means and medians across seeds, their intervals, and Welch's test."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from noiserl_report.runs import Run


class Estimate(NamedTuple):
    """A mean across samples. Its statistics are numbers, or arrays over steps."""

    mean: Any
    variance_of_mean: Any  # NaN with a single sample
    sample_count: int

    @property
    def standard_error(self) -> Any:
        return np.sqrt(self.variance_of_mean)

    @property
    def margin(self) -> Any:
        """Half the width of the 95% t confidence interval."""
        return scipy.special.stdtrit(self.sample_count - 1, 0.975) * self.standard_error


def estimate_mean(runs: list[Run], key: str, steps: Any = math.inf) -> Estimate | None:
    """Pool the latest value of each run at the given steps; by default, the final values.

    A g_learning directory holds the mean and the standard deviation of several samples.
    """
    runs = [run for run in runs if key in run.curves]
    if not runs:
        return None
    samples_per_run = runs[0].sample_count if key.startswith("eval/") else 1
    run_means = []
    within_run_variance = 0.0
    for run in runs:
        curve = run.curves[key]
        indices = np.searchsorted(curve.steps, steps, side="right") - 1
        run_means.append(np.take(curve.values, indices))
        if curve.stds:
            within_run_variance += np.take(curve.stds, indices) ** 2
    mean = np.mean(run_means, axis=0)
    sample_count = samples_per_run * len(runs)
    if sample_count == 1:
        return Estimate(mean, variance_of_mean=mean * math.nan, sample_count=1)
    sum_of_squares = sample_count * np.var(run_means, axis=0)
    sum_of_squares += (samples_per_run - 1) * within_run_variance
    variance = sum_of_squares / (sample_count - 1)
    return Estimate(mean, variance / sample_count, sample_count)


def find_common_steps(runs: list[Run], key: str) -> list[int]:
    """Return the steps at which every run was measured, or had finished and keeps its last value.

    Interpolating between measurements would average out noise, and narrow the band.
    """
    steps = {step for run in runs for step in run.curves[key].steps}
    for run in runs:
        measured_steps = run.curves[key].steps
        later_steps = {step for step in steps if run.summary and step > measured_steps[-1]}
        steps = steps.intersection(measured_steps) | later_steps
    return sorted(steps)


def compute_median_interval(values: list[float]) -> tuple[float, float]:
    """Return order statistics that cover the median with probability 95%. Needs six values."""
    sorted_values = sorted(values)
    tail_probabilities = scipy.special.bdtr(np.arange(len(values)), len(values), 0.5)
    rank = int(np.count_nonzero(tail_probabilities <= 0.025))
    if rank == 0:
        return math.nan, math.nan
    return sorted_values[rank - 1], sorted_values[-rank]


def compute_welch_margin(first: Estimate, second: Estimate, comparison_count: int) -> float:
    """Return the smallest difference that is significant at 5%, with a Bonferroni correction."""
    variance = first.variance_of_mean + second.variance_of_mean
    if variance == 0:
        return 0
    dof_denominator = 0.0
    for estimate in (first, second):
        variance_fraction = estimate.variance_of_mean / variance
        dof_denominator += variance_fraction**2 / (estimate.sample_count - 1)
    quantile = scipy.special.stdtrit(1 / dof_denominator, 1 - 0.025 / comparison_count)
    return quantile * math.sqrt(variance)
