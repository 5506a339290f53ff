"""Statistics across seeds: means, their intervals, Welch's test and the interquartile mean."""

import math

import numpy as np
import pandas as pd
import scipy.stats
from noiserl_report.groups import GROUP

# The score of an env is the first of these metrics that it has. The sign makes higher better.
SCORE_SIGNS = {"eval/return": 1, "eval/regret": -1, "run/training_return": 1}
POINT_COLUMNS = ["step", "value", "std"]


def select_runs(runs: pd.DataFrame, key: str) -> pd.DataFrame:
    """Return the reported runs that have a metric."""
    return runs[runs["reported"] & runs["curves"].map(lambda curves: key in curves).astype(bool)]


def select_score_metric(runs: pd.DataFrame) -> str:
    return next((key for key in SCORE_SIGNS if len(select_runs(runs, key))), "eval/return")


def get_points(runs: pd.DataFrame, key: str, selection: slice = slice(None)) -> pd.DataFrame:
    """Return a row for each selected point of a metric, in each reported run."""
    records = []
    for run in select_runs(runs, key).itertuples():
        curve = run.curves[key]
        sample_count = run.sample_count if key.startswith("eval/") else 1
        stds = curve.stds or [0.0] * len(curve.steps)
        columns = [column[selection] for column in (curve.steps, curve.values, stds)]
        records.append((run.Index, run.env, run.label, run.finished, sample_count, *columns))
    frame = pd.DataFrame(records, columns=["run", *GROUP, "finished", "count", *POINT_COLUMNS])
    points = frame.explode(POINT_COLUMNS, ignore_index=True)
    return points.astype(dict.fromkeys([*POINT_COLUMNS, "count"], float) | {"finished": bool})


def get_final_points(runs: pd.DataFrame, key: str) -> pd.DataFrame:
    return get_points(runs, key, selection=slice(-1, None))


def estimate_means(points: pd.DataFrame, by: str | list[str] = "label") -> pd.DataFrame:
    """Pool the points, each of which is the mean and the std of `count` samples."""
    points = points.assign(squares=(points["count"] - 1) * points["std"] ** 2)
    grouped = points.groupby(by, sort=False)
    count = grouped["count"].sum()
    sum_of_squares = count * grouped["value"].var(ddof=0) + grouped["squares"].sum()
    standard_error = np.sqrt(sum_of_squares / (count - 1) / count)
    margin = scipy.stats.t.ppf(0.975, df=count - 1) * standard_error
    mean = grouped["value"].mean()
    return pd.DataFrame({"mean": mean, "sem": standard_error, "margin": margin, "count": count})


def align_points(points: pd.DataFrame) -> pd.DataFrame:
    """Keep the steps at which each run of a group was measured, or had finished.

    A finished run keeps its last value. Interpolation would average out noise, and narrow the band.
    """
    last_points = points[points["finished"]].drop_duplicates("run", keep="last")
    steps = points[["label", "step"]].drop_duplicates()
    held_points = last_points.merge(steps, on="label", suffixes=("_last", ""))
    points = pd.concat([points, held_points[held_points["step"] > held_points["step_last"]]])
    run_counts = points.groupby("label")["run"].transform("nunique")
    is_complete = points.groupby(["label", "step"])["run"].transform("size") == run_counts
    return points[is_complete].sort_values("step")


def compute_welch_margin(first: pd.Series, second: pd.Series, comparison_count: int) -> float:
    """Return the smallest difference that is significant at 5%, with a Bonferroni correction."""
    variance = first["sem"] ** 2 + second["sem"] ** 2
    if variance == 0:
        return 0
    inverse_df = sum((x["sem"] ** 2 / variance) ** 2 / (x["count"] - 1) for x in (first, second))
    return scipy.stats.t.isf(0.025 / comparison_count, df=1 / inverse_df) * math.sqrt(variance)


def compute_iqm(*env_scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Trim a quarter from each end. An env with fewer seeds repeats them, to weigh the same."""
    seed_count = max(scores.shape[axis] for scores in env_scores)
    probabilities = (np.arange(seed_count) + 0.5) / seed_count
    balanced_scores = []
    for scores in env_scores:
        indices = (probabilities * scores.shape[axis]).astype(int)
        balanced_scores.append(np.sort(scores, axis=axis).take(indices, axis=axis))
    pooled_scores = np.concatenate(balanced_scores, axis=axis)
    return scipy.stats.trim_mean(pooled_scores, proportiontocut=0.25, axis=axis)


def estimate_iqm(env_scores: list[np.ndarray]) -> tuple[float, float, float]:
    """Return the IQM and its 95% interval. scipy resamples the seeds of each env separately."""
    iqm = float(compute_iqm(*env_scores))
    if min(map(len, env_scores)) < 2:
        return iqm, math.nan, math.nan
    # The default method, BCa, gives NaN on tied scores.
    result = scipy.stats.bootstrap(
        env_scores, compute_iqm, n_resamples=2000, method="percentile", rng=0
    )
    return iqm, result.confidence_interval.low, result.confidence_interval.high


def aggregate_scores(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each label's IQM of normalized scores (Agarwal et al., 2021), and each env's bounds.

    The envs are the largest set on which one label has finished runs, if that has several.
    """
    bounds = pd.DataFrame(columns=["worst", "best"])
    scores: dict[str, dict[str, np.ndarray]] = {}
    for env, env_runs in runs.groupby("env", sort=False):
        key = select_score_metric(env_runs)
        points = get_points(env_runs[env_runs["finished"]], key)
        worst, best = [points["value"].min(), points["value"].max()][:: SCORE_SIGNS[key]]
        bounds.loc[env] = [worst, best]
        for label, values in points.groupby("run").tail(1).groupby("label", sort=False)["value"]:
            normalized = ((values - worst) / (best - worst)).fillna(1)  # NaN if all are equal
            scores.setdefault(label, {})[env] = normalized.to_numpy()
    envs = max(map(list, scores.values()), key=len, default=[])
    intervals = pd.DataFrame(columns=["iqm", "low", "high"])
    for label, env_scores in scores.items():
        if len(envs) > 1 and list(env_scores) == envs:
            intervals.loc[label] = estimate_iqm(list(env_scores.values()))
    return intervals, bounds.loc[envs]
