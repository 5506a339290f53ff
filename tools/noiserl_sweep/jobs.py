"""Run each job in a child process."""

import os
import subprocess
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import joblib
from noiserl_sweep.sources import hash_files


@dataclass
class Job:
    command: list[str]
    directory: Path
    source_files: frozenset[Path]
    source_digest: str
    wandb_group: str
    process: subprocess.Popen | None = None

    @property
    def log_path(self) -> Path:
        """The log is beside the run directory, which a rejected run never creates."""
        return Path(f"{self.directory}.sweep.log")

    def append_log(self, message: str) -> None:
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a") as log:
            print(message, file=log)

    def is_finished(self) -> bool:
        return (self.directory / "summary.json").exists()

    def wait_for_lock(self) -> None:
        """Wait for a process that another sweep, possibly a killed one, started on this run."""
        if self.directory.exists():
            with filelock.FileLock(self.directory / ".lock"):
                pass

    def run(self) -> Self:
        self.wait_for_lock()
        if self.is_finished():
            return self
        if hash_files(self.source_files) != self.source_digest:
            self.append_log("the run's source files changed during the sweep; repeat the command")
            return self
        environment = dict(os.environ, PYTHONUNBUFFERED="1")
        environment.setdefault("OMP_NUM_THREADS", "1")
        environment.setdefault("WANDB_RUN_GROUP", self.wandb_group)
        environment.pop("WANDB_RUN_ID", None)  # It would merge all runs into one W&B run.
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        self.process.wait()
        self.wait_for_lock()  # The process exits at once if a concurrent sweep got the lock first.
        return self


def run_locally(jobs: list[Job], max_parallel_jobs: int) -> Generator[Job]:
    """Yield each job as it ends. An interruption kills the processes that are still running."""
    parallel = joblib.Parallel(
        n_jobs=max_parallel_jobs, backend="threading", return_as="generator_unordered"
    )
    try:
        yield from parallel(joblib.delayed(job.run)() for job in jobs)
    finally:
        for job in jobs:
            if job.process:
                job.process.kill()
                job.process.wait()
