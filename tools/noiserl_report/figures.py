"""Choose the figures that apply to a set of groups, and save them."""

import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import joblib
import matplotlib.style
from matplotlib.figure import Figure

from noiserl_report.aggregate import Aggregate
from noiserl_report.curve_plots import plot_curves, plot_curves_by_env
from noiserl_report.estimates import estimate_mean
from noiserl_report.grid_plots import compute_mean_grids, plot_state_values, plot_visit_counts
from noiserl_report.groups import (
    Group,
    get_metric_sign,
    has_metric,
    select_primary_metric,
    split_by_env,
)
from noiserl_report.style import MAX_PLOTTED_GROUPS, RC_PARAMS, Style
from noiserl_report.summary_plots import (
    get_solved_episodes,
    plot_iqm,
    plot_return_histogram,
    plot_run_means,
    plot_solved_fraction,
)

ENV_CURVE_FIGURES = {
    "learning": ["eval/return", "charts/episodic_return"],
    "value": ["eval/q_predicted", "eval/q_true", "eval/bias"],
    "noise": ["charts/noise_scale"],
    "exact": ["eval/bias", "eval/abs_error", "eval/regret"],
    "cliff": ["eval/falls", "eval/exploration_cost"],
}
OVERVIEW_FIGURES = {
    "learning": (plot_curves_by_env, "eval/return"),
    "predicted": (plot_curves_by_env, "eval/q_predicted"),
    "bias": (plot_curves_by_env, "eval/bias"),
    "mean-predicted": (plot_run_means, "run/mean_predicted"),
    "mean-bias": (plot_run_means, "run/mean_bias"),
}

FigureFactory = Callable[[], Figure]


def select_best_groups(groups: list[Group]) -> list[Group]:
    """Keep as many groups of one env as there are distinct line styles, in their order."""
    key = select_primary_metric(groups)
    scores = {}
    for group in groups:
        estimate = estimate_mean(group.reported_runs, key)
        scores[group.label] = get_metric_sign(key) * estimate.mean if estimate else -math.inf
    best_labels = sorted(scores, key=lambda label: -scores[label])[:MAX_PLOTTED_GROUPS]
    return [group for group in groups if group.label in best_labels]


def restrict_style(style: Style, labels: list[str], total_count: int) -> Style:
    """Reassign colors if there are too many labels for each to keep its own in every figure."""
    if len(style.labels) <= MAX_PLOTTED_GROUPS:
        return style
    note = f"The best {len(labels)} of {total_count}." if len(labels) < total_count else ""
    return dataclasses.replace(style, labels=labels, note=note)


def plan_env_figures(all_groups: list[Group], style: Style) -> dict[str, FigureFactory]:
    groups = select_best_groups(all_groups)
    style = restrict_style(style, [group.label for group in groups], len(all_groups))
    figures: dict[str, FigureFactory] = {}
    for name, keys in ENV_CURVE_FIGURES.items():
        logged_keys = [key for key in keys if has_metric(groups, key)]
        if logged_keys and logged_keys != ["eval/bias"]:
            figures[name] = partial(plot_curves, groups, logged_keys, style)
    if any(run.second_half_returns for group in groups for run in group.reported_runs):
        figures["spread"] = partial(plot_return_histogram, groups, style)
    if any(get_solved_episodes(group) for group in groups):
        figures["solved"] = partial(plot_solved_fraction, groups, style)
    if compute_mean_grids(groups):
        if groups[0].runs[0].env == "cliff":
            figures["visits"] = partial(plot_visit_counts, groups, style)
        else:
            figures["maze"] = partial(plot_state_values, groups, style)
    return figures


def plan_overview_figures(
    groups: list[Group],
    aggregate: Aggregate | None,
    style: Style,
) -> dict[str, FigureFactory]:
    """Plan the figures that show several envs."""
    figures: dict[str, FigureFactory] = {}
    if aggregate:
        intervals = aggregate.intervals
        ranking = sorted(intervals, key=lambda label: -intervals[label].value)
        iqm_style = restrict_style(style, ranking[:MAX_PLOTTED_GROUPS], len(ranking))
        figures["iqm"] = partial(plot_iqm, aggregate, iqm_style)
    if len(style.labels) > MAX_PLOTTED_GROUPS:
        return figures
    for name, (plot, key) in OVERVIEW_FIGURES.items():
        logged_groups = [group for group in groups if has_metric([group], key)]
        if len(split_by_env(logged_groups)) > 1:
            figures[name] = partial(plot, logged_groups, key, style)
    return figures


def save_figure(path_stem: Path, create_figure: FigureFactory) -> None:
    with matplotlib.style.context(["default", RC_PARAMS]):
        figure = create_figure()
        figure.savefig(f"{path_stem}.png")
        figure.set_layout_engine("none")  # The PDF reuses the layout.
        figure.savefig(f"{path_stem}.pdf", metadata={"CreationDate": None})


def save_figures(figures: dict[Path, FigureFactory]) -> None:
    worker_count = min(8, joblib.cpu_count())
    with ProcessPoolExecutor(worker_count) as pool:
        # The figures in one chunk share a single pickled copy of their runs.
        chunk_size = max(1, len(figures) // (2 * worker_count))
        list(pool.map(save_figure, figures.keys(), figures.values(), chunksize=chunk_size))
