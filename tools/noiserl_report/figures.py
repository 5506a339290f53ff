"""Choose the figures that apply to a set of runs, and render them."""

import dataclasses
import io
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from noiserl_report import plots
from noiserl_report.estimates import SCORE_SIGNS, select_runs
from noiserl_report.loading import CLIFF_SHAPE, WORKER_COUNT
from noiserl_report.style import LINES, RC_PARAMS, Style

ENV_CURVES = {
    "learning": ["eval/return", "charts/episodic_return"],
    "value": ["eval/q_predicted", "eval/q_true", "eval/bias"],
    "noise": ["charts/noise_scale"],
    "exact": ["eval/bias", "eval/abs_error", "eval/regret"],
    "cliff": ["eval/falls", "eval/exploration_cost"],
}
OVERVIEW_METRICS = {
    "learning": "eval/return",
    "predicted": "eval/q_predicted",
    "bias": "eval/bias",
    "mean-predicted": "run/mean_predicted",
    "mean-bias": "run/mean_bias",
}

Plan = dict[str, Callable[[], Figure]]


def select_best_labels(scores: pd.Series, style: Style) -> tuple[list[str], Style]:
    """Keep as many labels as there are distinct lines, and reassign the lines if need be."""
    ranks = scores.rank(method="first", ascending=False, na_option="bottom")
    labels = list(scores.index[ranks <= len(LINES)])
    if len(style.labels) > len(LINES):
        note = f"The best {len(labels)} of {len(scores)}." if len(labels) < len(scores) else ""
        style = dataclasses.replace(style, labels=labels, note=note)
    return labels, style


def plan_env_figures(
    runs: pd.DataFrame, table: pd.DataFrame, metrics: list[str], style: Style
) -> Plan:
    labels, style = select_best_labels(table["score"] * table["metric"].map(SCORE_SIGNS), style)
    runs = runs[runs["label"].isin(labels)]
    plan: Plan = {}
    for name, keys in (ENV_CURVES | {"metrics": metrics}).items():
        required_keys = keys[1:] if name == "exact" else keys  # The bias is in "value" too.
        if any(len(select_runs(runs, key)) for key in required_keys):
            plan[name] = partial(plots.plot_curves, runs, keys, style)
    if runs["second_half_episode_count"][runs["reported"]].any():
        plan["spread"] = partial(plots.plot_return_histogram, runs, style)
    if runs["solved_step"].notna().any():
        plan["solved"] = partial(plots.plot_solved_fraction, runs, style)
    grid_runs = runs[runs["state_grid"].map(np.any).astype(bool)]
    if not grid_runs.empty:
        name = "visits" if np.shape(grid_runs["state_grid"].iloc[0]) == CLIFF_SHAPE else "maze"
        plan[name] = partial(plots.plot_state_grids, grid_runs, name, style)
    return plan


def plan_overview_figures(
    runs: pd.DataFrame, iqms: pd.DataFrame, env_count: int, style: Style
) -> Plan:
    """Plan the figures that show several envs."""
    plan: Plan = {}
    if not iqms.empty:
        labels, iqm_style = select_best_labels(iqms["iqm"], style)
        plan["iqm"] = partial(plots.plot_iqm, iqms.loc[labels], env_count, iqm_style)
    for name, key in OVERVIEW_METRICS.items():
        logged_runs = select_runs(runs, key)
        if logged_runs["env"].nunique() > 1 and len(style.labels) <= len(LINES):
            if key.startswith("run/"):
                plan[name] = partial(plots.plot_run_means, logged_runs, key, style)
            else:
                plan[name] = partial(plots.plot_curves, logged_runs, [key], style)
    return plan


def render_figure(stem: str, create_figure: Callable[[], Figure]) -> dict[str, bytes]:
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(["default", RC_PARAMS]):
        figure = create_figure()
        figure.savefig(png, format="png")
        figure.set_layout_engine("none")  # The PDF reuses the layout.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}


def render_figures(plan: Plan) -> dict[str, bytes]:
    """Return the content of each file, by name."""
    files: dict[str, bytes] = {}
    with ProcessPoolExecutor(WORKER_COUNT) as pool:
        for figure_files in pool.map(render_figure, plan.keys(), plan.values()):
            files |= figure_files
    return files
