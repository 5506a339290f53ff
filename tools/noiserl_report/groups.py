"""Group the runs that differ only in their seed."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from noiserl_report.runs import Run

# These flags have no effect on the distribution of the final score.
IGNORED_FLAGS = {
    "seed",
    "run_dir",
    "evaluate",
    "eval_every",
    "capture_video",
    "track",
    "threads",
    "compile",
    "device",
}
FORMAT_1_VERSION = "0.6.0-or-older"  # Format 1 does not record a version.


@dataclass
class Group:
    """Runs that differ only in their seed."""

    env: str
    name: str  # --exp-name, or else the script's
    version: str
    flags: dict[str, Any]
    origin: dict[str, str | None]  # tells apart the groups of two versions of a script
    runs: list[Run]
    label: str = ""

    @property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if run.summary]

    @property
    def reported_runs(self) -> list[Run]:
        """The finished runs, or all runs while none has finished."""
        return self.finished_runs or self.runs


def get_sort_key(value: Any) -> list[Any]:
    """Order numbers by value, also within text: Actions8 comes before Actions32."""
    if isinstance(value, int | float):
        return ["", value]
    parts = re.split(r"(\d{1,18})", str(value))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def create_group(runs: list[Run], directory: str | None = None) -> Group:
    """Create a group with the configuration of the first run."""
    config = runs[0].config
    all_flags = config.args.model_dump()
    name = all_flags.pop("exp_name", None) or config.script
    flag_names = sorted(all_flags.keys() - IGNORED_FLAGS - {"env"})
    return Group(
        env=runs[0].env,
        name=str(name),
        version=config.versions.get("noiserl", FORMAT_1_VERSION),
        flags={flag: all_flags[flag] for flag in flag_names},
        origin={"script": config.script, "source": runs[0].source_digest, "directory": directory},
        runs=runs,
    )


def split_by_directory(runs: list[Run]) -> dict[str | None, list[Run]]:
    """One seed in two directories suggests two versions of a script, which must not be pooled."""
    seed_directories = {(run.seed, run.directory.parent) for run in runs}
    if len(seed_directories) == len({run.seed for run in runs}):
        return {None: runs}
    runs_by_directory: dict[str | None, list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_directory[str(run.directory.parent)].append(run)
    return runs_by_directory


def deduplicate_seeds(runs: list[Run], warnings: list[str]) -> list[Run]:
    """Keep the most complete run of each seed, since a repetition is not a new sample."""
    runs_by_seed: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: (run.seed, not run.summary, -run.last_step)):
        kept_run = runs_by_seed.setdefault(run.seed, run)
        if kept_run is not run:
            warnings.append(f"{run.directory}: repeats {kept_run.directory}, so is excluded")
    return list(runs_by_seed.values())


def get_group_sort_key(group: Group) -> list[Any]:
    values = [group.env, group.name, group.version, *group.flags.values()]
    return [get_sort_key(value) for value in values]


def group_runs(runs: list[Run], warnings: list[str]) -> list[Group]:
    """Return the groups, sorted by env. Repeated seeds are added to warnings."""
    runs_by_config = defaultdict(list)
    for run in runs:
        group = create_group([run])
        identity = [group.env, group.name, group.version, group.flags, group.origin]
        runs_by_config[json.dumps(identity)].append(run)
    groups = []
    for config_runs in runs_by_config.values():
        for directory, directory_runs in split_by_directory(config_runs).items():
            groups.append(create_group(deduplicate_seeds(directory_runs, warnings), directory))
    return sorted(groups, key=get_group_sort_key)


def split_by_env(groups: list[Group]) -> dict[str, list[Group]]:
    groups_by_env = defaultdict(list)
    for group in groups:
        groups_by_env[group.env].append(group)
    return dict(groups_by_env)


def has_metric(groups: list[Group], key: str) -> bool:
    return any(key in run.curves for group in groups for run in group.reported_runs)


def select_primary_metric(groups: list[Group]) -> str:
    """Choose the score of an env. Runs with --eval-episodes 0 have only training returns."""
    for key in ("eval/return", "eval/regret", "run/training_return"):
        if has_metric(groups, key):
            return key
    return "eval/return"


def get_metric_sign(key: str) -> int:
    """Return the factor that makes a higher value better."""
    return -1 if key == "eval/regret" else 1
