"""Write report.md, report.csv and figures for a run directory, a tree of them, or an archive."""

import re
import sys
from pathlib import Path

import pandas as pd
import pydantic
import tyro
from noiserl_report import figures, markdown
from noiserl_report.estimates import aggregate_scores
from noiserl_report.groups import group_runs
from noiserl_report.loading import load_runs
from noiserl_report.output import write_report_files
from noiserl_report.runs import Study, load_archive, save_archive
from noiserl_report.style import Style
from noiserl_report.table import format_csv, summarize_env
from tyro.conf import Positional, UseAppendAction


class Args(pydantic.BaseModel):
    path: Positional[Path]  # a run directory, a tree of them, or an archive
    out: Path | None = None  # the report's directory; by default path, without .json.gz
    label: UseAppendAction[list[tuple[str, str]]] = []  # OLD NEW: rename a label or an env
    metric: UseAppendAction[list[str]] = []  # a key of metrics.jsonl to plot and tabulate too
    smooth: pydantic.PositiveInt = 1  # the window of a moving average of training returns
    width: float = pydantic.Field(3.3, ge=2.5, le=20)  # of the figures, in inches
    export: Path | None = None  # also save the curves to an archive, such as study.json.gz


def load_study(path: Path, metrics: list[str]) -> Study:
    if not path.exists():
        sys.exit(f"no runs in {path}, which does not exist")
    study = load_archive(path) if path.is_file() else load_runs(path.resolve(), metrics)
    if not study.runs and not study.warnings:
        sys.exit(f"no runs in {path}; specify a run directory, a tree of them, or an archive")
    for key in metrics:
        if not any(key in run.curves for run in study.runs):
            sys.exit(
                f"--metric got {key!r}, for which no run has a number; use a key of metrics.jsonl, "
                "or for an archive, one that --metric named at its export"
            )
    return study


def create_report(runs: pd.DataFrame, args: Args) -> tuple[list[str], dict[str, bytes]]:
    """Return the paragraphs of report.md, and the content of the other files by name."""
    paragraphs = []
    plan: figures.Plan = {}

    def add_figures(prefix: str, section_plan: figures.Plan) -> None:
        for name, create_figure in section_plan.items():
            stem = f"report-{prefix}-{name}"
            plan[stem] = create_figure
            paragraphs.append(f"![{name}]({stem}.png) [PDF]({stem}.pdf)")

    prefix = f"{runs['name'].iloc[0]} "
    common_prefix = prefix if runs["label"].str.startswith(prefix).all() else ""
    style = Style(args.width, args.smooth, list(runs["label"].unique()), common_prefix)
    iqms, bounds = aggregate_scores(runs)
    overview_plan = figures.plan_overview_figures(runs, iqms, len(bounds), style)
    if overview_plan:
        paragraphs.append("## All envs")
    if not iqms.empty:
        paragraphs += markdown.format_aggregate(runs, iqms, bounds)
    add_figures("all", overview_plan)
    tables = []
    for number, (env, env_runs) in enumerate(runs.groupby("env", sort=False), start=1):
        table = summarize_env(env_runs, args.metric)
        tables.append(table)
        paragraphs += markdown.format_env_section(env_runs, table, args.metric)
        safe_env = re.sub(r"[^A-Za-z0-9-]", "-", env)[:60]
        env_plan = figures.plan_env_figures(env_runs, table, args.metric, style)
        add_figures(f"{number}-{safe_env}", env_plan)
    csv = format_csv(pd.concat(tables)).encode()
    return paragraphs, figures.render_figures(plan) | {"report.csv": csv}


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    study = load_study(args.path, args.metric)
    if args.export:
        save_archive(study, args.export)
    directory = args.out or args.path
    if args.path.is_file() and not args.out:
        directory = args.path.with_name(args.path.stem.removesuffix(".json"))
    directory.mkdir(parents=True, exist_ok=True)
    sections: list[str] = []
    files = {"report.csv": b""}
    if study.runs:
        runs = group_runs(study.runs, dict(args.label), study.warnings)
        sections, files = create_report(runs, args)
    warnings = markdown.format_list("## Warnings", study.warnings)
    text = "\n\n".join([markdown.INTRODUCTION, *warnings, *sections]) + "\n"
    *_, csv_path, markdown_path = write_report_files(directory, text, files)
    print(f"{markdown_path}, {csv_path}: {len(study.runs)} runs, {len(study.warnings)} warnings")


if __name__ == "__main__":
    main()
