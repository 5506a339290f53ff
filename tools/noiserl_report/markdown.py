"""The sections of report.md. Each function returns paragraphs, and escapes what a user wrote."""

import math
import re

from noiserl_report.aggregate import Aggregate
from noiserl_report.estimates import Estimate, compute_welch_margin, estimate_mean
from noiserl_report.groups import Group, get_metric_sign
from noiserl_report.labels import find_unlabeled_differences
from noiserl_report.table import SECONDARY_METRICS, TableRow, format_number

INTRODUCTION = """\
Each score is a mean across finished runs, with its 95% t confidence interval. A configuration
with no finished run shows its latest scores. An asterisk marks an unfinished run. Steps, episodes
and seconds are medians, in which an unsolved run counts as the slowest."""


def escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", single_line)


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, cells))} |" for cells in lines)


def format_list(items: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def format_interval(mean: float, margin: float) -> str:
    if math.isnan(margin):
        return format_number(mean)
    return f"{format_number(mean)} ± {format_number(margin)}"


def format_range(value: float, low: float, high: float) -> str:
    if math.isnan(low):
        return format_number(value)
    return f"{format_number(value)} ({format_number(low)} to {format_number(high)})"


def format_header(warnings: list[str]) -> list[str]:
    paragraphs = ["# Report", INTRODUCTION]
    if warnings:
        paragraphs += ["## Failed, unfinished or excluded runs", format_list(warnings)]
    return paragraphs


def format_summary_table(rows: list[TableRow]) -> list[str]:
    header = [
        "Configuration",
        "Finished",
        f"Final {rows[0]['metric']}",
        "Solved",
        "Steps to solve",
        "Episodes to solve",
        "Seconds",
        "Each seed",
    ]
    table_rows = []
    for row in rows:
        cells = [
            row["setting"],
            f"{row['finished']} of {row['runs']}",
            format_interval(row["score"], row["margin_95"]),
            f"{row['share_solved']:.0%}",
            format_number(row["steps_to_solve"]),
            format_range(row["episodes_to_solve"], row["episodes_low_95"], row["episodes_high_95"]),
            format_number(row["wall_seconds"]),
            row["each_seed"],
        ]
        table_rows.append(cells)
    return [format_table(header, table_rows)]


def format_metrics_table(rows: list[TableRow]) -> list[str]:
    visible_columns = {}
    for metric, title in SECONDARY_METRICS.items():
        column = metric.split("/")[1]
        if not all(math.isnan(row[column]) for row in rows):
            visible_columns[column] = title
    if not visible_columns:
        return []
    table_rows = []
    for row in rows:
        cells = [format_interval(row[name], row[f"{name}_margin_95"]) for name in visible_columns]
        table_rows.append([row["setting"], *cells])
    return [format_table(["Configuration", *visible_columns.values()], table_rows)]


def format_differences(groups: list[Group]) -> list[str]:
    """List the differences that the short labels omit."""
    items = []
    for label, flags in find_unlabeled_differences(groups).items():
        items.append(f"{label}: {' '.join(flags)}")
    return ["Other flags that differ:", format_list(items)] if items else []


def format_comparison(best: Estimate, other: Estimate, comparison_count: int) -> str:
    if min(best.sample_count, other.sample_count) < 3:
        return "too few seeds to tell; run at least 3 of each"
    difference = abs(best.mean - other.mean)
    if difference == 0:
        return "the same score"
    margin = compute_welch_margin(best, other, comparison_count)
    result = "worse" if difference > margin else "not statistically significant"
    return f"{result} (a difference of {format_interval(difference, margin)})"


def compare_groups(groups: list[Group], key: str) -> list[str]:
    """Test each group whose runs have all finished against the best of them."""
    scores = {}
    for group in groups:
        score = estimate_mean(group.runs, key)
        if score and len(group.finished_runs) == len(group.runs):
            scores[group.label] = score
    if len(groups) < 2 or not scores:
        return []
    best_label = max(scores, key=lambda label: get_metric_sign(key) * scores[label].mean)
    comparison_count = math.comb(len(scores), 2)
    items = []
    for group in groups:
        if group.label not in scores:
            items.append(f"{group.label}: not compared, as it has unfinished runs or no {key}")
        elif group.label != best_label:
            result = format_comparison(scores[best_label], scores[group.label], comparison_count)
            items.append(f"{group.label}: {result}")
    return [f"Against the best score, that of {escape_markdown(best_label)}:", format_list(items)]


def format_env_section(groups: list[Group], rows: list[TableRow]) -> list[str]:
    return [
        f"## {escape_markdown(groups[0].env)}",
        *format_summary_table(rows),
        *compare_groups(groups, rows[0]["metric"]),
        *format_metrics_table(rows),
        *format_differences(groups),
    ]


def format_aggregate(aggregate: Aggregate) -> list[str]:
    iqm_rows = [[label, format_range(*interval)] for label, interval in aggregate.intervals.items()]
    bound_rows = [[env, *map(format_number, bounds)] for env, bounds in aggregate.bounds.items()]
    paragraphs = [
        "The interquartile mean (IQM) of normalized final scores, with its 95% stratified\n"
        "bootstrap interval:",
        format_table(["Configuration", "IQM"], iqm_rows),
        "On each env, 0 is the worst evaluation of any finished run here, and 1 is the best:",
        format_table(["Env", "0", "1"], bound_rows),
    ]
    if aggregate.excluded_labels:
        paragraphs.append("Excluded, as they lack a finished run on one of these envs:")
        paragraphs.append(format_list(aggregate.excluded_labels))
    return paragraphs
