"""Load a tree of run directories. A run that cannot be read becomes a warning."""

import functools
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pydantic_core
from noiserl_report import curves
from noiserl_report.runs import MAX_MAGNITUDE, Config, Run, Study, Summary

CLIFF_SHAPE = (4, 12)
# For each of compare_tabular's envs: the array of policy.npz to draw, and the shape of the grid.
STATE_GRIDS = {"gridworld": ("value", (8, 8)), "cliff": ("visits", CLIFF_SHAPE)}
WORKER_COUNT = min(8, joblib.cpu_count())


def read_rows(path: Path, warnings: list[str]) -> list[curves.Row]:
    rows = []
    corrupt_row_count = 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        try:
            row = pydantic_core.from_json(line)  # It is several times as fast as json.loads.
            row["global_step"] = int(row["global_step"])
            rows.append(row)
        except (ValueError, TypeError, KeyError):
            corrupt_row_count += line.endswith(b"\n")  # Otherwise it is still being written.
    if corrupt_row_count:
        warnings.append(f"{corrupt_row_count} corrupt rows of metrics.jsonl are excluded")
    return rows


def drop_invalid_values(rows: list[curves.Row], key: str, warnings: list[str]) -> None:
    """A user's own metric may be NaN or text, which must not exclude the whole run."""
    invalid_count = 0
    for row in rows:
        value = row.get(key)
        is_number = isinstance(value, int | float) and abs(value) <= MAX_MAGNITUDE
        if value is not None and not is_number:
            del row[key]
            invalid_count += 1
    if invalid_count:
        warnings.append(f"{invalid_count} values of {key} are not finite numbers, so are excluded")


def read_state_grid(path: Path, env: str, warnings: list[str]) -> list[list[float]] | None:
    """Average an array of policy.npz over the runs in it, and sum it over the actions."""
    name, shape = STATE_GRIDS[env]
    try:
        with np.load(path) as policy:
            grid = policy[name].mean(axis=-2).reshape(-1, *shape).sum(axis=0)
        return [curves.round_for_plot(row) for row in np.asarray_chkfinite(grid)]
    except Exception as error:
        warnings.append(f"policy.npz is unreadable, so not drawn\n({error})")
        return None


def read_run(directory: Path, name: str, metrics: list[str], warnings: list[str]) -> Run | None:
    config_text = (directory / "config.json").read_bytes()
    if b'"script"' not in config_text and not (directory / "metrics.jsonl").exists():
        return None  # another program's config.json
    config = Config.model_validate_json(config_text)
    flags = config.args.model_dump()
    rows = read_rows(directory / "metrics.jsonl", warnings)
    for key in metrics:
        drop_invalid_values(rows, key, warnings)
        drop_invalid_values(rows, f"{key}_std", warnings)
    last_step = rows[-1]["global_step"] if rows else 0
    episodes = [row for row in rows if "charts/episodic_length" in row]
    summary = solved_step = state_grid = None
    if (directory / "summary.json").exists():
        summary = Summary.model_validate_json((directory / "summary.json").read_bytes())
        # Otherwise an earlier evaluation would pass for the final one.
        if flags.get("eval_episodes") != 0 and last_step < summary.global_step:
            raise ValueError(f"metrics.jsonl ends at step {last_step} of {summary.global_step}")
        if summary.solved_episode and episodes:
            solved_step = episodes[: summary.solved_episode][-1]["global_step"]
        if flags["env"] in STATE_GRIDS:
            state_grid = read_state_grid(directory / "policy.npz", flags["env"], warnings)
    else:
        warnings.append(f"unfinished, at step {last_step:,} of {config.args.total_timesteps:,}")
    second_half = [row for row in episodes if row["global_step"] > last_step / 2]
    second_half_returns = curves.get_values(second_half, curves.TRAINING_RETURN)
    # sweep.py names a run's parent directory after the hash of the script.
    source_match = re.search(r"_([0-9a-f]{12})$", directory.parent.name)
    return Run(
        directory=name,
        source_digest=source_match[1] if source_match else None,
        config=config,
        summary=summary,
        last_step=last_step,
        solved_step=solved_step,
        curves=curves.create_curves(rows, flags.get("learning_starts", 0), metrics) if rows else {},
        sample_count=flags.get("runs") or 1,
        second_half_episode_count=len(second_half_returns),
        second_half_returns=curves.compute_quantiles(second_half_returns),
        state_grid=state_grid,
    )


def load_path(path: Path, root: Path, metrics: list[str]) -> tuple[Run | None, list[str]]:
    """Return the run in a directory and its warnings, or the warning about a .sweep.log."""
    name = os.fsencode(path.relative_to(root)).decode(errors="replace")
    run = None
    warnings: list[str] = []
    try:
        if path.is_dir():
            run = read_run(path, name, metrics, warnings)
        elif not Path(str(path).removesuffix(".sweep.log"), "summary.json").exists():
            last_line = path.read_text(errors="replace").strip().rpartition("\n")[2]
            warnings.append(f"failed or still running\n(its last line is: {last_line})")
    except Exception as error:
        cause = str(error).partition(" [type=")[0]  # pydantic appends its input and a link.
        warnings = [f"unreadable, so excluded\n({cause})"]
    return run, [f"{name}: {warning}" for warning in warnings]


def load_runs(root: Path, metrics: list[str]) -> Study:
    paths: list[Path] = []
    # A directory that cannot be listed is loaded too, so that it becomes a warning.
    tree = os.walk(root, onerror=lambda error: paths.append(Path(error.filename)))
    for parent, _, names in tree:
        if "config.json" in names or "metrics.jsonl" in names:
            paths.append(Path(parent))
        paths += [Path(parent, name) for name in names if name.endswith(".sweep.log")]
    load = functools.partial(load_path, root=root, metrics=metrics)
    with ProcessPoolExecutor(WORKER_COUNT) as pool:
        results = list(pool.map(load, sorted(paths), chunksize=8))
    return Study(
        runs=[run for run, _ in results if run],
        warnings=[warning for _, warnings in results for warning in warnings],
    )
