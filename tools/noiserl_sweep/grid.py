"""Expand a grid of flag values into jobs, each with a directory named by its identity."""

import functools
import hashlib
import itertools
import json
import re
import sys
from decimal import Decimal
from pathlib import Path

from noiserl_sweep.jobs import Job
from noiserl_sweep.sources import find_referenced_files, follow_imports, hash_files

NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
RUNTIME_FLAGS = {"device", "threads", "compile", "track"}  # These may change when a run resumes.


def parse_grid(flag_groups: list[list[str]]) -> dict[str, list[str]]:
    """Turn [["a", "1", "2"], ["no-b"]] into {"seed": ["1"], "a": ["1", "2"], "b": ["false"]}."""
    grid = {}
    for spelling, *values in flag_groups:
        flag = re.sub("^env-id$", "env", spelling.replace("_", "-"))
        if not values:
            values = ["false" if flag.startswith("no-") else "true"]
            flag = flag.removeprefix("no-")
        if flag in grid or flag == "run-dir":
            sys.exit(f"--{flag} is already set, by the sweep or by an earlier flag; remove it")
        grid[flag] = values
    return {"seed": ["1"]} | grid  # Seeds vary slowest, so a partial sweep covers every setting.


def normalize_value(flag: str, value: str) -> str:
    """Give equal values one spelling, so that 1e3 and 1000 are the same run."""
    if flag == "exp-name":
        return value
    if NUMBER_PATTERN.fullmatch(value):
        return f"{Decimal(value).normalize():f}"
    return value.lower() if value.lower() in ("true", "false") else value


def make_name(flags: dict[str, str], max_length: int = 120) -> str:
    """Return a readable file name. Its digest separates flags whose descriptions are equal."""
    description = ",".join(f"{flag}={value}" for flag, value in flags.items())
    description = re.sub(r"[^\w=,.-]", "-", description, flags=re.ASCII)
    digest = hashlib.sha256(json.dumps(flags).encode()).hexdigest()
    return f"{description[:max_length]}_{digest[:8]}"


def create_jobs(script: Path, grid: dict[str, list[str]], output_directory: Path) -> list[Job]:
    script_files = frozenset(follow_imports([script], script.parent))
    # Many runs share a value or a source, so each is read once.
    get_referenced_files = functools.cache(
        lambda value: find_referenced_files(value, script.parent)
    )
    get_digest = functools.cache(hash_files)
    # A renamed script keeps the directory of its source digest.
    script_directories = {path.name[-12:]: path for path in sorted(output_directory.glob("*_*"))}
    jobs = {}
    for values in itertools.product(*grid.values()):
        flags = dict(zip(grid, values, strict=True))
        source_files = script_files.union(*map(get_referenced_files, values))
        digest = get_digest(source_files)
        parent = script_directories.get(digest, output_directory / f"{script.stem}_{digest}")
        identity = {
            flag: normalize_value(flag, value)
            for flag, value in sorted(flags.items())
            if flag not in RUNTIME_FLAGS or len(grid[flag]) > 1
        }
        directory = parent / make_name(identity)
        del identity["seed"]
        wandb_group = make_name({script.stem: digest} | identity, max_length=100)
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        command = [sys.executable, str(script), *arguments, f"--run-dir={directory}"]
        jobs[directory] = Job(command, directory, source_files, digest, wandb_group)
    return list(jobs.values())
