"""One function for each kind of figure."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from noiserl_report.curves import NOISE_SCALE, TRAINING_RETURN
from noiserl_report.estimates import (
    align_points,
    estimate_means,
    get_final_points,
    get_points,
    select_runs,
)
from noiserl_report.groups import GROUP
from noiserl_report.style import TEXT_LINE_HEIGHT, Style, format_env, wrap_text

AXIS_LABELS = {
    "eval/return": "Evaluation return",
    TRAINING_RETURN: "Training return",
    "eval/q_predicted": "Predicted value",
    "eval/q_true": "True value",
    "eval/bias": "Predicted - true",
    "eval/abs_error": "Absolute error",
    "eval/regret": "Regret",
    "eval/falls": "Falls",
    "eval/exploration_cost": "Training cost",
    "run/mean_predicted": "Predicted value",
    "run/mean_bias": "Predicted - true value",
    "visits": "Visits per run",
    "maze": "Learned cost to go, V(s)",
}
MAX_SEED_LINES = 10  # in one panel; more would hide the means


def get_labels(runs: pd.DataFrame) -> list[str]:
    return list(runs["label"].unique())


def describe_sample_counts(runs: pd.DataFrame) -> str:
    counts = runs[runs["reported"]].groupby(GROUP)["sample_count"].sum()
    if counts.min() < counts.max():
        return f"{counts.min()} to {counts.max()} seeds"
    return "1 seed" if counts.max() == 1 else f"{counts.max()} seeds"


def draw_curves(axes: Axes, runs: pd.DataFrame, key: str, style: Style) -> list[str]:
    """Draw each group's mean and standard error, and return sentences for the caption."""
    sentences = []
    points = get_points(runs, key)
    if key == TRAINING_RETURN and style.smoothing_window > 1:
        size = style.smoothing_window
        window = points.groupby("run")["value"].rolling(size, min_periods=1, center=True)
        points["value"] = window.mean().droplevel("run")
        sentences.append(f"Training return: moving average of {size} points.")
    if points["label"].nunique() < points["run"].nunique() <= MAX_SEED_LINES:
        palette = {label: style.get_line(label)["color"] for label in get_labels(runs)}
        options = {"units": "run", "estimator": None, "legend": False, "lw": 0.4, "alpha": 0.4}
        sns.lineplot(points, x="step", y="value", hue="label", palette=palette, ax=axes, **options)
        sentences.append("Thin lines: seeds.")
    means = estimate_means(align_points(points), by=["label", "step"]).reset_index()
    for label in get_labels(runs):
        step, mean, error = means[means["label"] == label][["step", "mean", "sem"]].to_numpy().T
        line = style.get_line(label)
        if len(step) == 1:
            axes.errorbar(step, mean, error, marker="o", markersize=3, **line)
        else:
            axes.plot(step, mean, linewidth=1.4, zorder=3, **line)
            band = (mean - error, mean + error)
            axes.fill_between(step, *band, color=line["color"], alpha=0.2, linewidth=0)
    if key == "eval/bias":
        axes.axhline(0, color="gray", linewidth=0.6)
    axes.set_xlim(0, 1.03 * max(1, points["step"].max()))
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5, 10])
    axes.ticklabel_format(axis="y", useOffset=False)
    return sentences


def share_y_limits(panels: list[Axes], *, across_envs: bool) -> None:
    """One scale shows the overestimation, unless it would flatten the panel of one env."""
    limits = np.array([axes.get_ylim() for axes in panels]).reshape(-1, 2)
    spans = np.ptp(limits, axis=1)
    for axes in panels:
        if not across_envs:
            axes.set_ylim(limits.min(), limits.max())
        elif spans.max() < 10 * spans.min():
            axes.set_ylim(limits.min(initial=0), limits.max(initial=0))


def plot_curves(runs: pd.DataFrame, keys: list[str], style: Style) -> Figure:
    """Plot a panel for each metric and env. Noise scales get one for each of their units."""
    panels = []
    for key in keys:
        logged_runs = select_runs(runs, key)
        name = logged_runs["noise_unit"] if key == NOISE_SCALE else AXIS_LABELS.get(key, key)
        grouped = logged_runs.assign(axis=name).groupby(["env", "axis"], sort=False)
        panels += [(key, env, axis, panel_runs) for (env, axis), panel_runs in grouped]
    has_one_env = runs["env"].nunique() == 1
    height = 1.6 if has_one_env else 1.8
    figure, all_axes = style.create_panels(len(panels), height, min_aspect_ratio=0.45)
    seeds = describe_sample_counts(runs)
    sentences = ["One seed." if seeds == "1 seed" else f"Mean ± 1 standard error, {seeds}."]
    value_axes = []
    for axes, (key, env, axis, panel_runs) in zip(all_axes, panels, strict=True):
        sentences += draw_curves(axes, panel_runs, key, style)
        position = axes.get_subplotspec()
        axes.set_xlabel("Steps" if position and position.is_last_row() else "")
        axes.set_ylabel(wrap_text(axis, width=1.7))
        axes.set_title("" if has_one_env else format_env(env, width=1.9))
        if key in ("eval/q_predicted", "eval/q_true") or keys == ["eval/bias"]:
            value_axes.append(axes)
    share_y_limits(value_axes, across_envs=not has_one_env)
    if not runs["finished"][runs["reported"]].all():
        sentences.append("Includes unfinished runs.")
    figure.align_ylabels()
    title = runs["env"].iloc[0] if has_one_env else ""
    return style.annotate(figure, title, " ".join(dict.fromkeys(sentences)), get_labels(runs))


def plot_return_histogram(runs: pd.DataFrame, style: Style) -> Figure:
    runs = runs[runs["reported"] & (runs["second_half_episode_count"] > 0)]
    weights = runs["second_half_episode_count"] / runs["second_half_returns"].map(len)
    returns = runs[["label"]].assign(value=runs["second_half_returns"], weight=weights)
    returns = returns.explode("value", ignore_index=True).astype({"value": float})
    low, high = returns["value"].agg(["min", "max"])
    padding = 0.1 * (abs(low) or 1) if low == high else 0
    edges = np.linspace(low - padding, high + padding, num=31).tolist()
    figure, panels = style.create_panels(runs["label"].nunique(), height=1.0)
    for axes, (label, data) in zip(panels, returns.groupby("label", sort=False), strict=True):
        options = {"element": "step", "color": style.get_line(label)["color"], "alpha": 1, "lw": 0}
        sns.histplot(
            data, x="value", weights="weight", bins=edges, stat="proportion", ax=axes, **options
        )
        axes.set(xlabel="", ylabel="", xlim=(edges[0], edges[-1]))
        axes.set_title(style.format_label(label, width=2.0))
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    figure.supylabel("Fraction")
    caption = "Training returns in the second half of each run."
    return style.annotate(figure, runs["env"].iloc[0], caption, labels=[])


def plot_solved_fraction(runs: pd.DataFrame, style: Style) -> Figure:
    runs = runs[runs["tracks_solved"]]
    figure, (axes,) = style.create_panels(1, height=2.0, min_aspect_ratio=0.45)
    episodes = np.unique(runs["solved_episode"].dropna())
    edges = [0.7 * episodes[0], *episodes, 1.4 * episodes[-1]]
    for label, solved_episodes in runs.groupby("label", sort=False)["solved_episode"]:
        solved_counts = np.searchsorted(np.sort(solved_episodes.dropna()), edges, side="right")
        fractions = solved_counts / len(solved_episodes)
        axes.step(edges, fractions, where="post", **style.get_line(label))
    axes.set(xlabel="Episodes", ylabel="Fraction solved", ylim=(-0.02, 1.02))
    if episodes[-1] > 10 * episodes[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:,g}")
    caption = f"Solved runs out of {describe_sample_counts(runs.assign(reported=True))}."
    return style.annotate(figure, runs["env"].iloc[0], caption, get_labels(runs))


def create_row_plot(names: list[str], row_height: float, style: Style) -> tuple[Figure, Axes]:
    figure, (axes,) = style.create_panels(1, height=0.5 + len(names) * row_height)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    return figure, axes


def plot_run_means(runs: pd.DataFrame, key: str, style: Style) -> Figure:
    """Plot a metric averaged over each run, with the labels of each env side by side."""
    points = get_final_points(runs, key)
    envs = list(points["env"].unique())
    labels = get_labels(points)
    names = [format_env(env, style.width / 2) for env in envs]
    figure, axes = create_row_plot(names, 0.25 + 0.12 * len(labels), style)
    estimates = estimate_means(points, by=GROUP)
    for (env, label), values in points.groupby(GROUP)["value"]:
        y = envs.index(env) + (labels.index(label) + 1) / (len(labels) + 1) - 0.5
        line = style.get_line(label)
        mean, margin = estimates.loc[(env, label), ["mean", "margin"]]
        axes.plot(values, [y] * len(values), "|", color=line["color"], alpha=0.6)
        axes.plot([mean - margin, mean + margin], [y, y], **line)
        axes.plot(mean, y, "o", color=line["color"], markersize=4)
    axes.axvline(0, color="gray", linewidth=0.6)
    axes.set_xlabel(AXIS_LABELS[key])
    caption = "Ticks: the average over each run. Dot and bar: their mean and its 95% t interval."
    return style.annotate(figure, "", caption, labels)


def plot_iqm(iqms: pd.DataFrame, env_count: int, style: Style) -> Figure:
    names = [style.format_label(label, style.width / 2) for label in iqms.index]
    line_count = max(len(name.splitlines()) for name in names)
    figure, axes = create_row_plot(names, (line_count + 0.5) * TEXT_LINE_HEIGHT, style)
    for y, (label, iqm, low, high) in enumerate(iqms.itertuples()):
        color = style.get_line(label)["color"]
        axes.plot([low, high], [y, y], color=color, linewidth=6, alpha=0.4)
        axes.plot(iqm, y, "o", color=color, markersize=4)
    axes.set_xlabel("Normalized score")
    caption = f"Interquartile mean, {env_count} envs, 95% bootstrap interval."
    return style.annotate(figure, "", caption, labels=[])


def plot_state_grids(runs: pd.DataFrame, name: str, style: Style) -> Figure:
    """Plot the cliff's visits or the maze's values. A cell that is never updated stays blank."""
    grouped = runs.groupby("label", sort=False)["state_grid"]
    grids = np.ma.masked_equal([np.mean(list(group), axis=0) for _, group in grouped], 0)
    if name == "visits":
        figure, panels = style.create_panels(len(grids), height=1.1, min_width=3.0)
        norm: Normalize = LogNorm(grids.min(), grids.max())
        marks = {"S": (0, 3), "cliff": (5.5, 3), "G": (11, 3)}
    else:
        figure, panels = style.create_panels(len(grids), height=1.6, min_width=1.5)
        norm = Normalize(grids.min(), grids.max())
        marks = {"G": (4, 4)}
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    for axes, label, grid in zip(panels, get_labels(runs), grids, strict=True):
        axes.imshow(grid, norm=norm)
        title = style.format_label(label, width=0.17 * grid.shape[1])
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
        for text, position in marks.items():
            axes.text(*position, text, ha="center", va="center", bbox=box)
    colorbar = figure.colorbar(
        panels[0].images[0], ax=panels, label=AXIS_LABELS[name], format="{x:,g}"
    )
    colorbar.minorticks_off()
    return style.annotate(figure, runs["env"].iloc[0], caption="", labels=[])
