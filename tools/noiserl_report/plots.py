"""The figures for the groups of one env."""

import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator

from noiserl_report.estimates import estimate
from noiserl_report.runs import POINTS, Group

FIGURES = {
    "learning": {
        "eval/return": "Return, noise off",
        "charts/episodic_return": "Training return, noise on",
    },
    "value": {
        "eval/q_predicted": "Predicted value",
        "eval/q_true": "True value",
        "eval/bias": "Predicted minus true",
    },
    "noise": {"charts/noise_scale": "Noise scale"},
    "exact": {
        "eval/bias": "Bias (positive is optimistic)",
        "eval/abs_error": "Absolute error",
        "eval/regret": "Regret of the greedy policy",
    },
    "cliff": {"eval/falls": "Falls", "eval/exploration_cost": "Cost paid while learning"},
}
STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "font.size": 9,
    "savefig.dpi": 200,
    "text.parse_math": False,  # a $ in a user's flag stays text
}


def colours(count: int) -> list:
    if count <= 10:
        return [f"C{index}" for index in range(count)]
    return list(matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def draw_group(axes: Axes, group: Group, key: str, colour: Any) -> None:
    faint = min(0.4, 0.05 + 1.5 / len(group.runs))  # so that many seeds do not bury the mean
    for run in [run for run in group.runs if key in run.curves]:
        steps, values, _ = run.curves[key]
        style = ("-" if run.summary else ":") if len(steps) > 1 else "."
        axes.plot(steps, values, style, color=colour, lw=0.6, alpha=faint if run.summary else 0.9)
    if scored := [run for run in group.scored if key in run.curves]:
        # A run that stopped on being solved holds its last value; an unfinished one cannot.
        ends = [run.curves[key][0, -1] for run in scored]
        end = max(ends) if scored[0].summary else min(ends)
        start = min(end, max(run.curves[key][0, 0] for run in scored))
        steps = np.linspace(start, end, 4 * POINTS)
        pooled = estimate(scored, key, steps)
        assert pooled
        axes.plot(steps, pooled.mean, "-" if start < end else "o", color=colour, lw=1.8, zorder=3)
        if pooled.samples >= 3:  # the band of two is 13 times their spread, and hides all else
            low, high = pooled.mean - pooled.margin, pooled.mean + pooled.margin
            axes.fill_between(steps, low, high, color=colour, alpha=0.15, lw=0)


def curves_figure(groups: list[Group], panels: dict[str, str]) -> Figure:
    width = max(5.5, 3.7 * len(panels))
    columns = max(1, min(len(groups), int(12 * width / (8 + max(len(g.label) for g in groups)))))
    figure = Figure((width, 3.2 + 0.2 * math.ceil(len(groups) / columns)), layout="constrained")
    palette, row = colours(len(groups)), figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (key, title) in zip(row, panels.items(), strict=True):
        for group, colour in zip(groups, palette, strict=True):
            draw_group(axes, group, key, colour)
        # The seeds set the range: the band of a few can be several times as wide.
        values = np.concatenate([line.get_ydata() for line in axes.lines])
        flat = np.allclose(values, values[0], 1e-9, 0)  # averaging a constant leaves rounding error
        pad = 0.08 * ((abs(values[0]) or 1) if flat else np.ptp(values))
        axes.set(
            xlabel="Steps",
            ylabel=title,
            xlim=(0, None),
            ylim=(values.min() - pad, values.max() + pad),
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if key == "eval/bias":
            axes.axhline(0, color="black", lw=0.6)
    if "eval/q_predicted" in panels:  # one scale, so that the two can be compared by eye
        limits = [*row[0].get_ylim(), *row[1].get_ylim()]
        for axes in row[:2]:
            axes.set_ylim(min(limits), max(limits))
    handles, labels = [Line2D([], [], color=c, lw=1.8) for c in palette], [g.label for g in groups]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(groups[0].env)
    return figure


def spread_figure(groups: list[Group]) -> Figure:
    figure = Figure((5.5, 0.8 + 1.1 * len(groups)), layout="constrained")
    column = figure.subplots(len(groups), sharex=True, squeeze=False)[:, 0]
    returns = [np.concatenate([run.late_returns for run in group.scored]) for group in groups]
    returns = [scores.round(9) for scores in returns]  # rounding error is too narrow to bin
    edges = np.histogram_bin_edges(np.concatenate(returns), 40)
    for axes, group, scores, colour in zip(
        column, groups, returns, colours(len(groups)), strict=True
    ):
        axes.stairs(
            np.histogram(scores, edges)[0] / (len(scores) or 1), edges, fill=True, fc=colour
        )
        axes.set_title(group.label, fontsize="medium")
    column[-1].set_xlabel("Training return in the second half of a run, noise on")
    figure.supylabel("Share of episodes", fontsize="medium")
    figure.suptitle(groups[0].env)
    return figure


def solved_figure(groups: list[Group]) -> Figure:
    figure = Figure((5.5, 3 + 0.2 * len(groups)), layout="constrained")
    axes = figure.subplots()
    ends = [[run.summary["solved_episode"] for run in g.runs if run.summary] for g in groups]
    edges = np.unique([episode for episodes in ends for episode in episodes if episode])
    edges = np.r_[0.9 * edges[0], edges, 1.1 * edges[-1]]
    for group, episodes, colour in zip(groups, ends, colours(len(groups)), strict=True):
        solved = np.searchsorted(sorted(filter(None, episodes)), edges, "right")
        axes.step(edges, solved / len(group.runs), where="post", color=colour, label=group.label)
    axes.set(xlabel="Episodes", xscale="log", ylabel="Share of seeds solved", ylim=(0, 1.02))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    figure.legend(loc="outside lower center", frameon=False)
    figure.suptitle(groups[0].env)
    return figure


def mean_map(group: Group, name: str, shape: tuple[int, int]) -> np.ndarray:
    """Average an array of g_learning's policy.npz over the runs, and sum it over the actions."""
    paths = [path for run in group.scored if (path := run.folder / "policy.npz").exists()]
    maps = [np.load(path)[name].mean(-2).reshape(-1, *shape).sum(0) for path in paths]
    return np.mean(maps or [np.zeros(shape)], 0)


def visits_figure(groups: list[Group]) -> Figure:
    figure = Figure((6, 0.2 + 1.8 * len(groups)), layout="constrained")
    column = figure.subplots(len(groups), squeeze=False)[:, 0]
    maps = [mean_map(group, "visits", (4, 12)) for group in groups]
    scale = LogNorm(min(cells[cells > 0].min(initial=1e12) for cells in maps), max(2, np.max(maps)))
    for axes, group, cells in zip(column, groups, maps, strict=True):
        image = axes.imshow(cells, norm=scale)
        for place, text in [(0, "start"), (5.5, "cliff"), (11, "goal")]:
            axes.text(place, 3, text, ha="center", va="center")
        axes.set(title=group.label, xticks=[], yticks=[])
    figure.colorbar(image, ax=column, label="Visits in a run", shrink=0.8, format="{x:,.0f}")
    return figure


def maze_figure(groups: list[Group]) -> Figure:
    columns = min(4, len(groups))
    rows = math.ceil(len(groups) / columns)
    figure = Figure((1 + 2.4 * columns, 2.5 * rows), layout="constrained")
    maps = [np.ma.masked_equal(mean_map(group, "value", (8, 8)), 0) for group in groups]
    scale = Normalize()  # walls and the goal are never updated, so stay at 0 and are left blank
    scale.autoscale(np.ma.stack(maps))
    for index, (group, cells) in enumerate(zip(groups, maps, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        image = axes.imshow(cells, norm=scale)
        axes.text(4, 4, "goal", ha="center", va="center", fontsize="x-small")
        axes.set_title(textwrap.fill(group.label, 30), fontsize="medium")
    figure.colorbar(image, ax=figure.axes, label="Learnt cost to go, V(s)", shrink=0.8)
    return figure


def figures(groups: list[Group]) -> dict[str, Figure]:
    logged = {key for group in groups for run in group.runs for key in run.curves}
    chosen = {}
    for name, panels in FIGURES.items():
        panels = {key: title for key, title in panels.items() if key in logged}
        if panels and (name != "exact" or "eval/regret" in logged):
            chosen[name] = curves_figure(groups, panels)
    if any(run.late_returns.size for group in groups for run in group.scored):
        chosen["spread"] = spread_figure(groups)
    if any(run.solved_step for group in groups for run in group.runs):
        chosen["solved"] = solved_figure(groups)
    if groups[0].env == "gridworld":
        chosen["maze"] = maze_figure(groups)
    if "eval/falls" in logged:
        chosen["visits"] = visits_figure(groups)
    return chosen
