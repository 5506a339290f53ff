"""Run jobs as Slurm job arrays, through submitit."""

import re
import signal
import subprocess
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

import noiserl_sweep
from noiserl_sweep.jobs import Job

MAX_TIMEOUT_REQUEUES = 20
MAX_POLL_INTERVAL = 30  # seconds


@dataclass
class SlurmTask:
    """The callable that runs one job on a node."""

    job: Job

    def __call__(self) -> None:
        # Slurm preempts with SIGTERM. Wait for its SIGKILL: a clean exit would not be requeued.
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
        while not self.job.poll():
            time.sleep(0.5)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit requeues only a callable with this method. The run saves its own state."""
        self.job.process = None
        return submitit.helpers.DelayedSubmission(self)


def get_max_array_size() -> int:
    """Return the largest number of tasks that the cluster accepts in one array."""
    command = ["scontrol", "show", "config"]
    config = subprocess.run(command, capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    limit = min(map(int, limits), default=1001)  # Slurm's default
    return max(limit, 1)  # 0 disables arrays, and submitit submits a single task without one.


def get_queued_task_ids() -> set[str]:
    """Ask squeue. submitit asks sacct, which fails on a cluster without accounting."""
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(output.split())


def get_task_id_path(job: Job) -> Path:
    return Path(f"{job.directory}.sweep.task")


def find_queued_tasks(jobs: list[Job]) -> dict[str, Job]:
    """Return the jobs that a killed sweep left in the queue, by task id."""
    submitted_tasks = {}
    for job in jobs:
        if get_task_id_path(job).exists():
            submitted_tasks[get_task_id_path(job).read_text()] = job
    queued_ids = submitted_tasks.keys() & get_queued_task_ids()
    return {task_id: submitted_tasks[task_id] for task_id in queued_ids}


def submit_array(executor: submitit.SlurmExecutor, jobs: list[Job]) -> dict[str, Job]:
    """Return the submitted jobs by task id."""
    for job in jobs:
        job.append_log(f"submitted to Slurm, whose own logs are in {executor.folder}")
    try:
        submissions = executor.submit_array([SlurmTask(job) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"sbatch rejected the array; fix the --slurm settings: {error}") from error
    tasks = {}
    for submission, job in zip(submissions, jobs, strict=True):
        get_task_id_path(job).write_text(submission.job_id)
        tasks[submission.job_id] = job
    return tasks


def wait_for_tasks(tasks: dict[str, Job]) -> Generator[Job]:
    """Yield each job as it leaves the queue. An interruption cancels the remaining tasks."""
    remaining_ids = set(tasks)
    poll_interval = 0.5
    try:
        while remaining_ids:
            time.sleep(poll_interval)
            poll_interval = min(1.2 * poll_interval, MAX_POLL_INTERVAL)
            try:
                completed_ids = remaining_ids - get_queued_task_ids()
            except subprocess.CalledProcessError:
                continue  # A busy controller times out.
            remaining_ids -= completed_ids
            for task_id in completed_ids:
                get_task_id_path(tasks[task_id]).unlink(missing_ok=True)
                yield tasks[task_id]
    finally:
        if remaining_ids:
            subprocess.run(["scancel", *remaining_ids])


def run_on_slurm(jobs: list[Job], log_directory: Path, settings: dict[str, Any]) -> Generator[Job]:
    """Yield each job as it ends. Arrays run in sequence, so array_parallelism bounds the sweep."""
    if "%" in str(log_directory) or not str(log_directory).isprintable():
        raise ValueError(
            f"with --slurm, --out must have no % or line break, got {str(log_directory.parent)!r}; "
            "choose another directory"
        )
    cloudpickle.register_pickle_by_value(noiserl_sweep)  # A node cannot import it from a clone.
    try:
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUT_REQUEUES)
        queued_tasks = find_queued_tasks(jobs)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise ValueError(f"--slurm needs a reachable cluster; check squeue: {error}") from error
    executor.update_parameters(**settings)
    yield from wait_for_tasks(queued_tasks)
    queued_directories = {job.directory for job in queued_tasks.values()}
    pending_jobs = [job for job in jobs if job.directory not in queued_directories]
    array_size = get_max_array_size()
    for start in range(0, len(pending_jobs), array_size):
        tasks = submit_array(executor, pending_jobs[start : start + array_size])
        yield from wait_for_tasks(tasks)
