"""Write report.md, report.csv and figures for a run directory, a tree of them, or an archive."""

import argparse
import re
import sys
from pathlib import Path

from noiserl_report import markdown, output
from noiserl_report.aggregate import aggregate_scores
from noiserl_report.figures import (
    FigureFactory,
    plan_env_figures,
    plan_overview_figures,
    save_figures,
)
from noiserl_report.groups import Group, group_runs, select_primary_metric, split_by_env
from noiserl_report.labels import assign_labels, override_labels
from noiserl_report.loading import load_runs
from noiserl_report.runs import ReportError, Study, load_archive, save_archive
from noiserl_report.style import COLUMN_WIDTH, Style, create_style
from noiserl_report.table import TableRow, format_csv, summarize_group


class Report:
    """Collects the text, the table and the figures, and then writes them."""

    def __init__(self, output_directory: Path, style: Style, warnings: list[str]) -> None:
        self.output_directory = output_directory
        self.style = style
        self.paragraphs = markdown.format_header(warnings)
        self.rows: list[TableRow] = []
        self.figures: dict[Path, FigureFactory] = {}

    def add_figures(self, prefix: str, figures: dict[str, FigureFactory]) -> None:
        for name, create_figure in figures.items():
            stem = f"report-{prefix}-{name}"
            self.figures[self.output_directory / stem] = create_figure
            self.paragraphs.append(f"![{name}]({stem}.png) [PDF]({stem}.pdf)")

    def add_overview(self, groups: list[Group]) -> None:
        aggregate = aggregate_scores(groups)
        figures = plan_overview_figures(groups, aggregate, self.style)
        if figures:
            self.paragraphs.append("## All envs")
        if aggregate:
            self.paragraphs += markdown.format_aggregate(aggregate)
        self.add_figures("all", figures)

    def add_env(self, number: int, groups: list[Group]) -> None:
        key = select_primary_metric(groups)
        rows = [summarize_group(group, key) for group in groups]
        self.rows += rows
        self.paragraphs += markdown.format_env_section(groups, rows)
        safe_env = re.sub(r"[^A-Za-z0-9-]", "-", groups[0].env)
        self.add_figures(f"{number}-{safe_env[:60]}", plan_env_figures(groups, self.style))

    def write(self) -> list[Path]:
        """Return the paths of the text and of the table."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        output.delete_previous_figures(self.output_directory)
        markdown_path = output.write_markdown(self.output_directory, self.paragraphs)
        csv_path = output.write_csv(self.output_directory, format_csv(self.rows))
        save_figures(self.figures)
        return [markdown_path, csv_path]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a run directory, a tree of them, or an archive")
    parser.add_argument(
        "--out",
        type=Path,
        help="directory for the report (default: path, or an archive's path without its suffix)",
    )
    parser.add_argument(
        "--label",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="rename a label or an env; may be repeated",
    )
    parser.add_argument(
        "--smooth",
        type=int,
        default=1,
        metavar="POINTS",
        help="window of a moving average over training returns, whose curves have up to 64 points",
    )
    parser.add_argument(
        "--width",
        type=float,
        default=COLUMN_WIDTH,
        metavar="INCHES",
        help=f"width of the figures (default: {COLUMN_WIDTH}, one column of a two-column paper)",
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="ARCHIVE",
        help="also save the runs' curves to one small file, such as study.json.gz",
    )
    args = parser.parse_args()
    if args.smooth < 1:
        raise ReportError(f"--smooth must be at least 1, got {args.smooth}; use 1 for no smoothing")
    if not 2.5 <= args.width <= 20:
        raise ReportError(f"--width must be from 2.5 to 20 inches, got {args.width}; change it")
    return args


def load_study(path: Path) -> Study:
    if path.is_file():
        return load_archive(path)
    if path.is_dir():
        study = load_runs(path.resolve())
        if study.runs or study.warnings:
            return study
    raise ReportError(f"no runs in {path}; specify a run directory, a tree of them, or an archive")


def get_output_directory(args: argparse.Namespace) -> Path:
    if args.out:
        return args.out
    if args.path.is_dir():
        return args.path
    return args.path.with_name(args.path.stem.removesuffix(".json"))


def write_report(args: argparse.Namespace) -> None:
    study = load_study(args.path)
    if args.export:
        save_archive(study, args.export)
    groups = group_runs(study.runs, study.warnings)
    assign_labels(groups)
    override_labels(groups, dict(args.label))
    style = create_style(groups, width=args.width, smoothing_window=args.smooth)
    report = Report(get_output_directory(args), style, study.warnings)
    report.add_overview(groups)
    for number, env_groups in enumerate(split_by_env(groups).values(), start=1):
        report.add_env(number, env_groups)
    markdown_path, csv_path = report.write()
    print(f"{markdown_path}, {csv_path}: {len(study.runs)} runs, {len(study.warnings)} warnings")


def main() -> None:
    try:
        write_report(parse_args())
    except ReportError as error:
        sys.exit(" ".join(str(error).split()))
    except OSError as error:
        sys.exit(f"cannot read the runs or write the report; check the path and --out ({error})")


if __name__ == "__main__":
    main()
