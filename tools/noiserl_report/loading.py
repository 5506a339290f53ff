"""Load a tree of run directories. A run that cannot be read becomes a warning."""

import itertools
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np

from noiserl_report.metrics import Log, compute_quantiles, create_curves, read_log, round_for_plot
from noiserl_report.runs import Config, Run, Study, Summary, describe_error

# For each of g_learning's own envs: the array of policy.npz to draw, and the shape of the grid.
STATE_GRIDS = {"gridworld": ("value", (8, 8)), "cliff": ("visits", (4, 12))}
SWEEP_LOG_SUFFIX = ".sweep.log"


def load_state_grid(directory: Path, env: str) -> list[list[float]]:
    """Average an array of policy.npz over the runs in it, and sum it over the actions."""
    name, shape = STATE_GRIDS[env]
    with np.load(directory / "policy.npz") as policy:
        array = policy[name].mean(axis=-2)  # [actions, states] or [states]
    grid = array.reshape(-1, *shape).sum(axis=0)
    return [round_for_plot(row) for row in np.asarray_chkfinite(grid)]


def get_solved_step(summary: Summary | None, log: Log) -> int | None:
    if not (summary and summary.solved_episode and log.episode_steps.size):
        return None
    return int(log.episode_steps[: summary.solved_episode][-1])


def get_source_digest(directory: Path) -> str | None:
    """Return the hash of the script's content, after which sweep.py names a run's parent."""
    match = re.search(r"_([0-9a-f]{12})$", directory.parent.name)
    return match[1] if match else None


def read_summary(directory: Path) -> Summary | None:
    path = directory / "summary.json"
    return Summary.model_validate_json(path.read_bytes()) if path.exists() else None


def read_run(directory: Path, root: Path) -> tuple[Run, list[str]]:
    """Return a run and the warnings about it."""
    config = Config.model_validate_json((directory / "config.json").read_bytes())
    summary = read_summary(directory)
    log = read_log(directory / "metrics.jsonl")
    last_step = log.last_step
    # Otherwise an earlier evaluation would pass for the final one.
    is_evaluated = getattr(config.args, "eval_episodes", None) != 0
    if summary and is_evaluated and last_step < summary.global_step:
        raise ValueError(f"metrics.jsonl ends at step {last_step} of {summary.global_step}")
    episode_returns = log.episode_metrics["charts/episodic_return"]
    second_half_returns = episode_returns[log.episode_steps > last_step / 2]
    learning_starts = config.get_flag("learning_starts", default=0)
    run = Run(
        directory=directory.relative_to(root),
        source_digest=get_source_digest(directory),
        config=config,
        summary=summary,
        last_step=last_step,
        solved_step=get_solved_step(summary, log),
        curves=create_curves(log, learning_starts),
        sample_count=max(1, config.get_flag("runs", default=1)),
        second_half_episode_count=len(second_half_returns),
        second_half_returns=compute_quantiles(second_half_returns),
        state_grid=None,
    )
    warnings = []
    if not summary:
        warnings.append(f"unfinished, at step {last_step:,} of {config.args.total_timesteps:,}")
    elif summary.wall_seconds is None:
        warnings.append("summary.json has no wall_seconds")
    if log.corrupt_row_count:
        warnings.append(f"{log.corrupt_row_count} corrupt rows of metrics.jsonl are excluded")
    return run, warnings


def is_run_directory(directory: Path) -> bool:
    """Tell a run from a directory with some other program's config.json."""
    if os.path.lexists(directory / "metrics.jsonl") or os.path.lexists(directory / ".lock"):
        return True
    return b'"script"' in (directory / "config.json").read_bytes()


def load_run(directory: Path, root: Path) -> tuple[Run | None, list[str]]:
    """Like read_run, but any fault in the files becomes a warning."""
    try:
        if not is_run_directory(directory):
            return None, []
        run, warnings = read_run(directory, root)
    except Exception as error:
        return None, [f"unreadable, so excluded ({describe_error(error)})"]
    if run.env in STATE_GRIDS and run.summary:
        try:
            run.state_grid = load_state_grid(directory, run.env)
        except Exception as error:
            warnings.append(f"policy.npz is unreadable, so not drawn ({describe_error(error)})")
    return run, warnings


def describe_sweep_log(path: Path) -> str:
    try:
        lines = path.read_text(errors="replace").strip().splitlines()
    except OSError as error:
        return f"unreadable ({describe_error(error)})"
    return f"failed or still running; its last line is: {lines[-1] if lines else 'no output'}"


def load_runs(root: Path) -> Study:
    directories = []
    warnings: list[tuple[Path, str]] = []

    def record_error(error: OSError) -> None:
        warnings.append((Path(error.filename), f"unreadable, so excluded ({error.strerror})"))

    for parent, _, filenames in os.walk(root, onerror=record_error):
        if "config.json" in filenames or "metrics.jsonl" in filenames:
            directories.append(Path(parent))
        for name in filenames:
            run_name = name.removesuffix(SWEEP_LOG_SUFFIX)
            if run_name != name and not os.path.exists(Path(parent, run_name, "summary.json")):
                warnings.append((Path(parent, name), describe_sweep_log(Path(parent, name))))
    directories.sort()
    with ProcessPoolExecutor(max_workers=min(8, joblib.cpu_count())) as pool:
        results = list(pool.map(load_run, directories, itertools.repeat(root), chunksize=8))
    for directory, (_, messages) in zip(directories, results, strict=True):
        warnings += [(directory, message) for message in messages]
    return Study(
        runs=[run for run, _ in results if run],
        warnings=[f"{path.relative_to(root)}: {message}" for path, message in sorted(warnings)],
    )
