"""Turn a grid into jobs, each of which trains one run in a directory named by its identity."""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock

from noiserl_sweep.grid import Combination, Grid, expand_grid, normalize_value
from noiserl_sweep.sources import find_referenced_files, follow_imports, hash_files

RUNTIME_FLAGS = {"device", "threads", "compile", "track"}  # These may change when a run resumes.


@dataclass
class Job:
    command: list[str]
    directory: Path
    source_files: frozenset[Path]
    source_digest: str
    process: subprocess.Popen | None = None

    @property
    def log_path(self) -> Path:
        """The log lies beside the run directory, which a rejected run never creates."""
        return Path(f"{self.directory}.sweep.log")

    def append_log(self, message: str) -> None:
        with self.log_path.open("a") as log:
            print(message, file=log)

    def is_finished(self) -> bool:
        try:
            json.loads((self.directory / "summary.json").read_bytes())
        except (OSError, ValueError):
            return False
        return True

    def is_locked(self) -> bool:
        """Return whether a process is training in the run directory."""
        lock_path = self.directory / ".lock"
        if not lock_path.exists():
            return False
        try:
            with filelock.FileLock(lock_path, timeout=0):
                return False
        except filelock.Timeout:
            return True

    def has_source_changed(self) -> bool:
        try:
            return hash_files(self.source_files) != self.source_digest
        except FileNotFoundError:
            return True

    def start(self) -> None:
        environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ}
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
            )

    def poll(self) -> bool:
        """Start the run once its directory is unlocked, and return whether the job has ended."""
        if self.process and self.process.poll() is None:
            return False
        if self.is_locked():
            # A process from a killed sweep owns the run. It may exit without finishing it.
            self.process = None
            return False
        if self.process or self.is_finished():
            return True
        if self.has_source_changed():
            self.append_log("the run's source files changed during the sweep; repeat the command")
            return True
        self.start()
        return False


def make_directory_name(description: str, digest: str) -> str:
    safe_description = re.sub(r"[^\w=,.-]", "-", description, flags=re.ASCII)
    return f"{safe_description[:120]}_{digest}"


def make_run_name(combination: Combination, grid: Grid, script_flags: dict[str, str]) -> str:
    """Name a run directory after the flags that identify the run."""
    identity = {}
    for flag, value in sorted(combination.items()):
        if flag not in RUNTIME_FLAGS or len(grid[flag]) > 1:
            identity[flag] = normalize_value(value, script_flags.get(flag, ""))
    description = ",".join(f"{flag}={value}" for flag, value in identity.items())
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    return make_directory_name(description, digest[:8])


def find_script_directory(output_directory: Path, script: Path, source_digest: str) -> Path:
    """Return the parent of all runs of this source, whatever the script was named before."""
    default = output_directory / make_directory_name(script.stem, source_digest)
    return min(output_directory.glob(f"*_{source_digest}"), default=default)


def create_jobs(
    script: Path,
    script_flags: dict[str, str],
    grid: Grid,
    output_directory: Path,
) -> list[Job]:
    script_files = frozenset(follow_imports([script], script.parent))
    # Many runs share a value or a source, so each is looked up once.
    get_referenced_files = functools.cache(find_referenced_files)
    get_digest = functools.cache(hash_files)
    get_script_directory = functools.cache(find_script_directory)
    jobs = {}
    for combination in expand_grid(grid):
        source_files = script_files.union(*map(get_referenced_files, combination.values()))
        source_digest = get_digest(source_files)
        script_directory = get_script_directory(output_directory, script, source_digest)
        directory = script_directory / make_run_name(combination, grid, script_flags)
        arguments = [f"--{flag}={value}" for flag, value in combination.items()]
        command = [sys.executable, str(script), *arguments, f"--run-dir={directory}"]
        jobs[directory] = Job(command, directory, source_files, source_digest)
    return list(jobs.values())
