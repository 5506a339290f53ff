"""The rows of report.csv: one for each group."""

import csv
import io
import math
from typing import Any

import numpy as np

from noiserl_report.estimates import compute_median_interval, estimate_mean
from noiserl_report.groups import Group

# The column of each in report.csv is named by what follows the slash.
SECONDARY_METRICS = {
    "run/training_return": "Last 100 training episodes",
    "eval/bias": "Final bias",
    "run/mean_bias": "Mean bias",
    "eval/abs_error": "Absolute error",
    "eval/falls": "Falls",
    "run/last_evaluations": "Last 3 evaluations",
}

TableRow = dict[str, Any]


def format_number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def compute_median(values: list[float]) -> float:
    return float(np.median(values)) if values else math.nan


def format_seed_scores(group: Group, key: str) -> str:
    entries = []
    for run in group.runs:
        score = format_number(run.curves[key].values[-1]) if key in run.curves else "none"
        suffix = "" if run.summary else "*"
        entries.append(f"{run.seed}:{score}{suffix}")
    return " ".join(entries)


def estimate_final_value(group: Group, key: str) -> tuple[float, float]:
    """Return the mean and the margin of its 95% interval."""
    estimate = estimate_mean(group.reported_runs, key)
    if estimate is None:
        return math.nan, math.nan
    return float(estimate.mean), float(estimate.margin)


def summarize_group(group: Group, key: str) -> TableRow:
    summaries = [run.summary for run in group.runs if run.summary]
    solved_steps = [run.solved_step for run in group.runs if run.solved_step]
    solved_episodes = [summary.solved_episode for summary in summaries if summary.solved_episode]
    wall_seconds = [summary.wall_seconds for summary in summaries]
    # Dropping the unsolved runs would make a group look faster the more often it fails.
    unsolved_count = len(summaries) - len(solved_steps) if solved_steps else 0
    censored_values = [math.inf] * unsolved_count
    episodes_low, episodes_high = compute_median_interval([*solved_episodes, *censored_values])
    score, score_margin = estimate_final_value(group, key)
    row = {
        "env": group.env,
        "setting": group.label,
        "runs": len(group.runs),
        "finished": len(summaries),
        "metric": key,
        "score": score,
        "margin_95": score_margin,
        "share_solved": len(solved_steps) / len(group.runs),
        "steps_to_solve": compute_median([*solved_steps, *censored_values]),
        "episodes_to_solve": compute_median([*solved_episodes, *censored_values]),
        "wall_seconds": compute_median([value for value in wall_seconds if value is not None]),
        "each_seed": format_seed_scores(group, key),
        "episodes_low_95": episodes_low,
        "episodes_high_95": episodes_high,
    }
    for metric in SECONDARY_METRICS:
        column = metric.split("/")[1]
        mean, margin = estimate_final_value(group, metric)
        row[column] = mean
        row[f"{column}_margin_95"] = margin
    return row


def format_csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return "" if math.isnan(value) else value
    is_spreadsheet_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_spreadsheet_formula else value


def format_csv(rows: list[TableRow]) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerows(rows[:1])  # The keys of a row are the header.
    for row in rows:
        writer.writerow(format_csv_cell(value) for value in row.values())
    return output.getvalue()
