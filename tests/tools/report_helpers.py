"""Functions that write small run directories under grid/ and report on them."""

import csv
import json
from pathlib import Path
from unittest import mock

from helpers import run_main


def write_rows(directory, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (directory / "metrics.jsonl").write_text(text)


def write_fake_run(name, score, *, solved_episode=None, evaluation=None, config=None, **flags):
    """Write three episodes, which end at steps 10, 20 and 30, and one evaluation."""
    directory = Path("grid", name)
    directory.mkdir(parents=True)
    args = {"env": "Env-v0", "seed": 1, "total_timesteps": 30, "eval_episodes": 1} | flags
    defaults = {"format": 2, "script": "td3", "args": args, "versions": {"noiserl": "0.7.0"}}
    (directory / "config.json").write_text(json.dumps(defaults | (config or {})))
    episode = {"charts/episodic_return": score, "charts/episodic_length": 10}
    rows = [{"global_step": step} | episode for step in (10, 20, 30)]
    rows.append({"global_step": 30, "eval/return": score} | (evaluation or {}))
    write_rows(directory, rows)
    summary = {"solved_episode": solved_episode, "wall_seconds": 2.0, "global_step": 30}
    (directory / "summary.json").write_text(json.dumps(summary))
    return directory


def write_fake_group(scores, **flags):
    """Write a run for each score. Seed 0 is unsolved, and seed n is solved in episode n."""
    for seed, score in enumerate(scores):
        name = "-".join(map(str, [*flags.values(), seed]))
        write_fake_run(name, score, seed=seed, solved_episode=seed or None, **flags)


def write_evaluations(name, values_by_step, key="eval/return", **flags):
    directory = write_fake_run(name, 0, **flags)
    rows = [{"global_step": step, key: value} for step, value in values_by_step.items()]
    write_rows(directory, rows)
    return directory


def write_linear_run(name, offset, **flags):
    """Episode n of 150 ends at step n with return n + offset. The bias is 9, then 1, + offset."""
    rows = []
    for step in range(1, 151):
        episode = {"charts/episodic_return": step + offset, "charts/episodic_length": 1}
        rows.append({"global_step": step} | episode)
    rows.append({"global_step": 149, "eval/bias": 9 + offset, "eval/q_predicted": 0})
    rows.append({"global_step": 150, "eval/bias": 1 + offset, "eval/q_predicted": 0})
    write_rows(write_fake_run(name, 0, **flags), rows)


def plan_figures(*argv):
    """Report without drawing. Return each figure's factory, by the end of its file name."""
    with mock.patch("report.save_figures") as save_figures:
        run_main("report", *(argv or ["grid"]))
    factories = save_figures.call_args.args[0]
    return {path.name.removeprefix("report-"): factory for path, factory in factories.items()}


def read_report(directory="grid"):
    """Return the text of report.md, and the rows of report.csv."""
    with open(Path(directory, "report.csv"), newline="") as file:
        return Path(directory, "report.md").read_text(), list(csv.DictReader(file))


def run_report(*options):
    plan_figures("grid", *options)
    return read_report()


def get_labels(*options):
    _, rows = run_report(*options)
    return [row["setting"] for row in rows]
