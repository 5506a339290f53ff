"""The sections of report.md. Each function returns paragraphs, and escapes what a user wrote."""

import math
import re
from collections.abc import Iterable

import pandas as pd
from noiserl_report import estimates
from noiserl_report.table import SECONDARY_METRICS, format_number, get_column_name

INTRODUCTION = """\
# Report

Each score is a mean across finished runs, with its 95% t confidence interval. A configuration
with no finished run shows its latest scores. An asterisk marks an unfinished run. Steps, episodes
and seconds are medians, in which an unsolved run counts as the slowest."""


def escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", single_line)


def format_table(columns: dict[str, Iterable[str]]) -> str:
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(map(escape_markdown, cells))} |" for cells in lines)


def format_list(heading: str, items: Iterable[str]) -> list[str]:
    text = "\n".join(f"- {escape_markdown(item)}" for item in items)
    return [heading, text] if text else []


def format_interval(mean: float, margin: float) -> str:
    suffix = "" if math.isnan(margin) else f" ± {format_number(margin)}"
    return format_number(mean) + suffix


def format_range(value: float, low: float, high: float) -> str:
    suffix = "" if math.isnan(low) else f" ({format_number(low)} to {format_number(high)})"
    return format_number(value) + suffix


def format_comparison(best: pd.Series, other: pd.Series, comparison_count: int) -> str:
    if min(best["count"], other["count"]) < 3:
        return "too few seeds to tell; run at least 3 of each"
    difference = abs(best["mean"] - other["mean"])
    margin = estimates.compute_welch_margin(best, other, comparison_count)
    result = "worse" if difference > margin else "not statistically significant"
    return f"{result} (a difference of {format_interval(difference, margin)})"


def compare_groups(runs: pd.DataFrame, key: str) -> list[str]:
    """Test each group whose runs have all finished against the best of them."""
    is_complete = runs.groupby("label")["finished"].transform("all")
    scores = estimates.estimate_means(estimates.get_final_points(runs[is_complete], key))
    if scores.empty:
        return []
    best_label = (estimates.SCORE_SIGNS[key] * scores["mean"]).idxmax()
    items = []
    for label in runs["label"][runs["label"] != best_label].unique():
        result = f"not compared, as it has unfinished runs or no {key}"
        if label in scores.index:
            pair_count = math.comb(len(scores), 2)
            result = format_comparison(scores.loc[best_label], scores.loc[label], pair_count)
        items.append(f"{label}: {result}")
    return format_list(f"Against the best score, that of {escape_markdown(best_label)}:", items)


def format_env_section(runs: pd.DataFrame, table: pd.DataFrame, metrics: list[str]) -> list[str]:
    env, key = table[["env", "metric"]].iloc[0]
    scores = {
        "Configuration": table.index,
        "Finished": map("{} of {}".format, table["finished"], table["runs"]),
        f"Final {key}": map(format_interval, table["score"], table["margin_95"]),
    }
    if table["share_solved"].notna().any():
        episodes = table[["episodes_to_solve", "episodes_low_95", "episodes_high_95"]]
        scores["Solved"] = table["share_solved"].map("{:.0%}".format).replace("nan%", "n/a")
        scores["Steps to solve"] = map(format_number, table["steps_to_solve"])
        scores["Episodes to solve"] = [format_range(*row) for row in episodes.to_numpy()]
    scores["Seconds"] = map(format_number, table["wall_seconds"])
    scores["Each seed"] = table["each_seed"]
    paragraphs = [f"## {escape_markdown(env)}", format_table(scores), *compare_groups(runs, key)]
    details = {}
    for metric in [*SECONDARY_METRICS, *metrics]:
        column = get_column_name(metric)
        if table[column].notna().any():
            title = SECONDARY_METRICS.get(metric, f"Final {metric}")
            details[title] = map(format_interval, table[column], table[f"{column}_margin_95"])
    if details:
        paragraphs.append(format_table({"Configuration": table.index, **details}))
    differences = (runs["label"] + ":" + runs["other_flags"])[runs["other_flags"] != ""]
    return paragraphs + format_list("Other flags that differ:", differences.unique())


def format_aggregate(runs: pd.DataFrame, iqms: pd.DataFrame, bounds: pd.DataFrame) -> list[str]:
    ranges = [format_range(*row) for row in iqms.to_numpy()]
    bounds = bounds.map(format_number)
    excluded_labels = sorted(set(runs["label"]) - set(iqms.index))
    return [
        "The interquartile mean (IQM) of normalized final scores, with its 95% stratified\n"
        "bootstrap interval:",
        format_table({"Configuration": iqms.index, "IQM": ranges}),
        "On each env, 0 is the worst evaluation of any finished run here, and 1 is the best:",
        format_table({"Env": bounds.index, "0": bounds["worst"], "1": bounds["best"]}),
        *format_list("Excluded, as they lack a finished run on some env:", excluded_labels),
    ]
