"""Run jobs as Slurm job arrays, through submitit."""

import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cloudpickle
import noiserl_sweep
import submitit
from noiserl_sweep.jobs import Job


class SlurmTask:
    """The callable that runs one job on a node."""

    def __call__(self, job: Job) -> None:
        # Slurm preempts with SIGTERM. Wait for its SIGKILL: a clean exit would not be requeued.
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
        job.run()

    def checkpoint(self, job: Job) -> submitit.helpers.DelayedSubmission:
        """submitit requeues only a callable with this method. The run saves its own state."""
        job.process = None  # It cannot be pickled.
        return submitit.helpers.DelayedSubmission(self, job)


def parse_settings(arguments: list[str], max_parallel_jobs: int) -> dict[str, Any]:
    """Convert KEY=VALUE arguments to the types that submitit needs. It and sbatch validate them."""
    settings: dict[str, Any] = {"job_name": "noiserl", "array_parallelism": max_parallel_jobs}
    for argument in arguments:
        key, _, value = argument.partition("=")
        key = key.replace("-", "_")
        if key in ("setup", "teardown"):
            settings[key] = [value]
        elif key == "srun_args":
            settings[key] = shlex.split(value)
        elif re.fullmatch("[1-9][0-9]*", value):
            settings[key] = int(value)
        else:  # submitit omits a setting that is None, but would pass False to sbatch as a value.
            settings[key] = {"true": True, "false": None}.get(value.lower(), value)
    # submitit's own time accepts only minutes.
    settings["additional_parameters"] = {"time": settings.pop("time", 240)}
    return settings


def get_max_array_size() -> int:
    config = subprocess.check_output(["scontrol", "show", "config"], text=True)
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return min(map(int, limits)) or 1  # 0 disables arrays, and a single task needs none.


def get_queued_task_ids() -> set[str]:
    """Ask squeue. submitit asks sacct, which fails on a cluster without accounting."""
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
    return set(subprocess.check_output(command, text=True).split())


def wait_for_tasks(tasks: dict[str, Job]) -> Generator[Job]:
    """Yield and remove each job that leaves the queue. An interruption cancels the others."""
    poll_interval = 0.5  # seconds
    try:
        while tasks:
            time.sleep(poll_interval)
            poll_interval = min(1.2 * poll_interval, 30)
            try:
                ended_ids = tasks.keys() - get_queued_task_ids()
            except subprocess.CalledProcessError:
                continue  # A busy controller times out.
            for task_id in ended_ids:
                yield tasks.pop(task_id)
    finally:
        if tasks:
            subprocess.run(["scancel", *tasks])


def run_on_slurm(
    jobs: list[Job], output_directory: Path, arguments: list[str], max_parallel_jobs: int
) -> Generator[Job]:
    """Yield each job as it ends. Arrays run in sequence, so max_parallel_jobs bounds the sweep."""
    # sbatch expands % in a log path. A line break would turn the rest of a value into a command.
    if "%" in str(output_directory) or "\n" in "".join([str(output_directory), *arguments]):
        sys.exit("with --slurm, --out must have no % or line break, and a setting no line break")
    cloudpickle.register_pickle_by_value(noiserl_sweep)  # A node cannot import it by this name.
    executor = submitit.SlurmExecutor(output_directory / ".slurm", max_num_timeout=20)
    executor.update_parameters(**parse_settings(arguments, max_parallel_jobs))
    array_size = get_max_array_size()
    for start in range(0, len(jobs), array_size):
        array_jobs = jobs[start : start + array_size]
        submissions = executor.map_array(SlurmTask(), array_jobs)
        tasks = {task.job_id: job for task, job in zip(submissions, array_jobs, strict=True)}
        for task_id, job in tasks.items():
            job.append_log(f"submitted as Slurm task {task_id}, with logs in {executor.folder}")
        yield from wait_for_tasks(tasks)
