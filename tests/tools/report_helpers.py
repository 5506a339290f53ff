"""Functions that write small run directories under grid/ and report on them."""

import csv
import json
from pathlib import Path
from unittest import mock

import matplotlib
from helpers import run_main
from noiserl_report.style import RC_PARAMS


def write_run(name, rows, solved_episode=None, config=None, **flags):
    """Write a finished run. Its rows are a list, or a dictionary of eval/return by step."""
    if isinstance(rows, dict):
        rows = [{"global_step": step, "eval/return": value} for step, value in rows.items()]
    directory = Path("grid", name)
    directory.mkdir(parents=True)
    args = {"env": "Env-v0", "seed": 1, "total_timesteps": 30} | flags
    config = {"format": 3, "script": "td3", "args": args} | (config or {})
    summary = rows[-1] | {"solved_episode": solved_episode, "wall_seconds": 2.0}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "summary.json").write_text(json.dumps(summary))
    return directory


def make_episodes(returns, metrics=None):
    """Episode n ends at step 10 n."""
    row = {"charts/episodic_length": 10} | (metrics or {})
    return [
        row | {"global_step": 10 * number, "charts/episodic_return": value}
        for number, value in enumerate(returns, start=1)
    ]


def write_group(scores, **flags):
    for seed, score in enumerate(scores):
        write_run("-".join(map(str, [*flags.values(), seed])), {30: score}, seed=seed, **flags)


def plan_figures(*argv):
    """Report without drawing. Return each figure's factory, by the stem of its file name."""
    with mock.patch("noiserl_report.figures.render_figures", return_value={}) as render_figures:
        run_main("report", *argv)
    return render_figures.call_args.args[0]


def create_figure(name, *options):
    with matplotlib.rc_context(RC_PARAMS):
        return plan_figures("grid", *options)[f"report-{name}"]()


def read_report(directory="grid"):
    """Return the text of report.md, and the rows of report.csv."""
    with open(Path(directory, "report.csv"), newline="") as file:
        return Path(directory, "report.md").read_text(), list(csv.DictReader(file))


def run_report(*options):
    plan_figures("grid", *options)
    return read_report()
