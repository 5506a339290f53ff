"""Parse a grid of flag values from the command line, and expand it into combinations."""

import difflib
import itertools
import math
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

MAX_RUNS = 100_000
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)

Grid = dict[str, list[str]]
Combination = dict[str, str]


def get_last_line(text: str) -> str:
    lines = text.strip().splitlines()
    return lines[-1] if lines else "no output"


def get_script_flags(script: Path) -> dict[str, str]:
    """Map each flag in the script's --help to its metavar, such as INT or STR."""
    command = [sys.executable, str(script), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        cause = get_last_line(result.stderr)
        raise ValueError(f"{script} --help must succeed, got: {cause}; fix the script")
    metavars: dict[str, str] = {}
    for flag, metavar in re.findall(r"(?<![\w-])--([\w-]+)(?: (\S*[A-Z]{3}\S*))?", result.stdout):
        metavars[flag] = metavars.get(flag) or metavar
    return metavars


def split_arguments(argv: list[str]) -> list[list[str]]:
    """Turn `--a 1 2 --b=3` into [["a", "1", "2"], ["b", "3"]]."""
    flag_groups: list[list[str]] = []
    for argument in argv:
        if argument.startswith("--"):
            flag_groups.append(argument[2:].split("=", maxsplit=1))
        elif flag_groups:
            flag_groups[-1].append(argument)
        else:
            raise ValueError(f"the value {argument!r} must follow a flag; put its flag before it")
    return flag_groups


def resolve_flag(spelling: str, script_flags: dict[str, str]) -> str:
    """Return the script's own spelling of a flag."""
    flag = spelling.replace("_", "-")
    if flag == "env-id" and "env" in script_flags:
        return "env"
    if flag in ("run-dir", "evaluate"):
        raise ValueError(f"a sweep puts its runs under --out and cannot take --{flag}; remove it")
    if flag not in script_flags:
        matches = difflib.get_close_matches(flag, script_flags, n=1, cutoff=0)
        remedy = f"the closest is --{matches[0]}" if matches else "its --help lists no flags"
        raise ValueError(f"the script has no flag --{flag}; {remedy}")
    return flag


def parse_grid(argv: list[str], script_flags: dict[str, str]) -> Grid:
    """Turn `--a 1 2 --no-b` into {"a": ["1", "2"], "b": ["false"]}."""
    grid = {}
    for spelling, *values in split_arguments(argv):
        flag = resolve_flag(spelling, script_flags)
        if not values:
            values = ["false" if flag.startswith("no-") else "true"]
            flag = flag.removeprefix("no-")
            if f"no-{flag}" not in script_flags:
                raise ValueError(f"--{flag} has no value; specify one or more")
        if flag in grid:
            raise ValueError(f"--{flag} is given twice; list all its values after one flag")
        grid[flag] = values
    return grid


def normalize_value(value: str, metavar: str) -> str:
    """Give equal values one spelling, so that 1e3 and 1000 are the same run."""
    if "STR" in metavar or "PATH" in metavar:
        return value
    if NUMBER_PATTERN.fullmatch(value):
        return f"{Decimal(value).normalize():f}"
    if value.lower() in ("true", "false"):
        return value.lower()
    return value


def expand_grid(grid: Grid) -> list[Combination]:
    """List the combinations. Seeds vary slowest, so a partial sweep covers every configuration."""
    run_count = math.prod(len(values) for values in grid.values())
    if run_count > MAX_RUNS:
        raise ValueError(f"a grid is limited to {MAX_RUNS} runs, got {run_count}; remove values")
    flags = sorted(grid, key=lambda flag: flag != "seed")
    products = itertools.product(*(grid[flag] for flag in flags))
    return [dict(zip(flags, values, strict=True)) for values in products]
