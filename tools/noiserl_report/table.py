"""The table of report.csv, with a row for each group."""

import math

import pandas as pd
import scipy.stats
from noiserl_report.estimates import estimate_means, get_final_points, select_score_metric

# Each metric's column is named by what follows the slash.
SECONDARY_METRICS = {
    "run/training_return": "Last 100 training episodes",
    "eval/bias": "Final bias",
    "run/mean_bias": "Mean bias",
    "eval/abs_error": "Absolute error",
    "eval/falls": "Falls",
    "run/last_evaluations": "Last 3 evaluations",
}


def get_column_name(key: str) -> str:
    """The prefix keeps a --metric such as "score" from replacing another column."""
    return key.partition("/")[2] if key in SECONDARY_METRICS else f"final_{key}"


def format_number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def format_seed_score(run: pd.Series, key: str) -> str:
    score = format_number(run["curves"][key].values[-1]) if key in run["curves"] else "none"
    return f"{run['seed']}:{score}{'' if run['finished'] else '*'}"


def summarize_env(runs: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Return the rows of one env, indexed by label."""
    key = select_score_metric(runs)
    score = estimate_means(get_final_points(runs, key))
    groups = runs.groupby("label", sort=False)
    results = runs.reindex(columns=["solved_step", "solved_episode", "wall_seconds"]).astype(float)
    is_solved = results["solved_step"].notna()
    # Dropping the unsolved runs would make a group look faster the more often it fails.
    is_censored = runs["finished"] & ~is_solved & is_solved.groupby(runs["label"]).transform("any")
    results.loc[is_censored, ["solved_step", "solved_episode"]] = math.inf
    medians = results.groupby(runs["label"]).median()
    # An env without a solved run may have no threshold.
    is_measured = runs["tracks_solved"] & is_solved.any()
    seed_scores = runs.apply(format_seed_score, key=key, axis="columns")
    columns = {
        "env": groups["env"].first(),
        "setting": groups["label"].first(),
        "runs": groups.size(),
        "finished": groups["finished"].sum(),
        "metric": key,
        "score": score["mean"],
        "margin_95": score["margin"],
        "share_solved": is_solved[is_measured].groupby(runs["label"]).mean(),
        "steps_to_solve": medians["solved_step"],
        "episodes_to_solve": medians["solved_episode"],
        "wall_seconds": medians["wall_seconds"],
        "each_seed": seed_scores.groupby(runs["label"]).agg(" ".join),
        "episodes_low_95": math.nan,
        "episodes_high_95": math.nan,
    }
    table = pd.DataFrame(columns, index=runs["label"].unique())
    for label, episodes in results["solved_episode"].dropna().groupby(runs["label"]):
        if len(episodes) >= 6:  # The range of five covers the median with probability 94%.
            interval = scipy.stats.quantile_test(episodes, p=0.5).confidence_interval(0.95)
            table.loc[label, ["episodes_low_95", "episodes_high_95"]] = list(interval)
    for metric in [*SECONDARY_METRICS, *metrics]:
        estimates = estimate_means(get_final_points(runs, metric))
        table[get_column_name(metric)] = estimates["mean"]
        table[f"{get_column_name(metric)}_margin_95"] = estimates["margin"]
    return table


def format_csv(table: pd.DataFrame) -> str:
    """An apostrophe keeps a spreadsheet from evaluating a user's text as a formula."""
    table = table.replace(r"^(\s*[=+\-@])", r"'\1", regex=True)
    return table.to_csv(index=False, lineterminator="\r\n")
