"""Reduce the rows of a run's metrics.jsonl to short curves."""

import math
from typing import Any

import numpy as np
from noiserl_report.runs import Curve

TRAINING_RETURN = "charts/episodic_return"
NOISE_SCALE = "charts/noise_scale"
BIAS_METRICS = ["eval/q_predicted", "eval/q_true", "eval/bias"]
TABULAR_METRICS = ["eval/regret", "eval/abs_error", "eval/falls", "eval/exploration_cost"]
MAX_EVALUATION_POINTS = 100
MAX_TRAINING_BINS = 64
MAX_QUANTILES = 100

Row = dict[str, Any]


def round_for_plot(values: np.ndarray) -> list[float]:
    """Keep six significant digits, which halves the size of an archive."""
    return [float(f"{value:.6g}") for value in values.tolist()]


def get_values(rows: list[Row], key: str) -> list[Any]:
    return [row[key] for row in rows if row.get(key) is not None]


def compute_stride(length: int, max_count: int) -> int:
    """Return a power of two, so that runs of different lengths still have steps in common."""
    return 2 ** max(0, math.ceil(math.log2(length / max_count)))


def select_measurements(rows: list[Row], key: str) -> Curve | None:
    """Keep the last measurement, and every n-th one before it."""
    rows_by_step = {row["global_step"]: row for row in rows if row.get(key) is not None}
    if not rows_by_step:
        return None
    *steps, last_step = sorted(rows_by_step)
    stride = compute_stride(len(rows_by_step), MAX_EVALUATION_POINTS)
    steps = [*steps[stride - 1 :: stride], last_step]
    values = [rows_by_step[step][key] for step in steps]
    stds = [rows_by_step[step].get(f"{key}_std") or 0 for step in steps]
    return Curve(steps=steps, values=values, stds=stds if any(stds) else None)


def average_in_bins(episodes: list[Row], key: str, last_step: int) -> Curve | None:
    """Average the episodes that end in each interval of steps. An empty one repeats a value."""
    steps = [row["global_step"] for row in episodes if row.get(key) is not None]
    if not steps:
        return None
    bin_width = compute_stride(last_step, MAX_TRAINING_BINS)
    # The last bin absorbs a short remainder, where a single episode would draw a spike.
    edges = np.append(np.arange(bin_width, last_step - bin_width // 2, bin_width), last_step)
    bin_indices = np.searchsorted(edges[:-1], steps)
    filled_bins, counts = np.unique(bin_indices, return_counts=True)
    means = np.bincount(bin_indices, weights=get_values(episodes, key))[filled_bins] / counts
    values = np.repeat(means, np.diff(filled_bins, append=len(edges)))
    return Curve(steps=edges[filled_bins[0] :].tolist(), values=round_for_plot(values))


def compute_quantiles(values: list[float]) -> list[float]:
    """Summarize a distribution by at most MAX_QUANTILES equally likely values."""
    count = min(len(values), MAX_QUANTILES)
    ranks = (np.arange(count) + 0.5) / count * len(values)
    return round_for_plot(np.sort(values)[ranks.astype(int)])


def create_curves(rows: list[Row], learning_starts: int, metrics: list[str]) -> dict[str, Curve]:
    """Return the standard curves, and those of metrics. A run/* curve has a single point."""
    episodes = [row for row in rows if "charts/episodic_length" in row]
    evaluations = [row for row in rows if "charts/episodic_length" not in row]
    # The bias of an untrained network would set the scale of the whole plot.
    trained_evaluations = [row for row in evaluations if row["global_step"] > learning_starts]
    curves = {}
    for key in [TRAINING_RETURN, NOISE_SCALE, *metrics]:
        binned_curve = average_in_bins(episodes, key, last_step=rows[-1]["global_step"])
        curves[key] = binned_curve or select_measurements(evaluations, key)
    for key in ["eval/return", *TABULAR_METRICS]:
        curves[key] = select_measurements(evaluations, key)
    for key in BIAS_METRICS:
        curves[key] = select_measurements(trained_evaluations, key)
    averaged_values = {
        "run/training_return": get_values(episodes, TRAINING_RETURN)[-100:],
        "run/last_evaluations": get_values(evaluations, "eval/return")[-3:],
        "run/mean_bias": get_values(trained_evaluations, "eval/bias"),
        "run/mean_predicted": get_values(trained_evaluations, "eval/q_predicted"),
    }
    for key, values in averaged_values.items():
        curves[key] = Curve(steps=[0], values=[np.mean(values)]) if values else None
    return {key: curve for key, curve in curves.items() if curve}
