"""Run a script on every combination of the listed flag values, one process for each CPU.

  sweep.py hill_climbing --out grid --seeds 3 --env CartPole-v0 --noise-factor 1.5 3

Any flag that is not listed below goes to the script, with one value or several.
Repeating the command skips finished runs and resumes the rest. An edited script starts new runs.
"""

import argparse
import contextlib
import importlib.resources
import signal
import sys
from collections.abc import Generator
from pathlib import Path
from typing import NoReturn

import joblib
from noiserl_sweep.grid import MAX_RUNS, get_last_line, get_script_flags, parse_grid
from noiserl_sweep.jobs import Job, create_jobs
from noiserl_sweep.local import run_locally
from noiserl_sweep.slurm_settings import parse_slurm_settings
from tqdm import tqdm

SCRIPT_NAMES = ["dqn", "double_dqn", "ddpg", "td3", "hill_climbing", "g_learning"]
ALGOS_DIR = Path(__file__).resolve().parents[1] / "algos"
if __package__:  # When installed, the scripts are the modules of the package.
    ALGOS_DIR = Path(str(importlib.resources.files("noiserl") / "td3.py")).parent
DEFAULT_SLURM_JOBS = 256


class OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    """Return the sweep's own arguments, and those that define the grid."""
    parser = OneLineErrorParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", help=f"{', '.join(SCRIPT_NAMES)}, or the path of an edited copy")
    parser.add_argument("--out", type=Path, required=True, help="directory for the runs")
    parser.add_argument("--seeds", type=int, help="run seeds 1 to SEEDS; or list them with --seed")
    parser.add_argument(
        "--jobs",
        type=int,
        help=f"parallel runs (default: the usable CPUs, or {DEFAULT_SLURM_JOBS} with --slurm)",
    )
    parser.add_argument(
        "--slurm",
        nargs="*",
        metavar="KEY=VALUE",
        help="run on Slurm, with settings such as partition=cpu time=2:00:00",
    )
    args, grid_argv = parser.parse_known_args()
    for flag in ("seeds", "jobs"):
        value = getattr(args, flag)
        if value is not None and not 1 <= value <= MAX_RUNS:
            parser.error(f"--{flag} must be from 1 to {MAX_RUNS}, got {value}")
    args.out = args.out.expanduser().resolve()
    return args, grid_argv


def find_script(name: str) -> Path:
    normalized_name = name.lower().replace("-", "_")
    if normalized_name in SCRIPT_NAMES:
        return ALGOS_DIR / f"{normalized_name}.py"
    if not Path(name).is_file():
        raise ValueError(f"no script {name!r}; specify a file, or one of {', '.join(SCRIPT_NAMES)}")
    return Path(name).resolve()


def plan_sweep(args: argparse.Namespace, grid_argv: list[str]) -> list[Job]:
    script = find_script(args.script)
    script_flags = get_script_flags(script)
    grid = parse_grid(grid_argv, script_flags)
    if "seed" not in grid:
        seed_count = args.seeds or 1
        grid["seed"] = [str(seed) for seed in range(1, seed_count + 1)]
    elif args.seeds:
        raise ValueError("--seeds and --seed both choose the seeds; remove one")
    return create_jobs(script, script_flags, grid, args.out)


def schedule_jobs(jobs: list[Job], args: argparse.Namespace) -> Generator[Job]:
    """Return a generator that runs the jobs and yields each as it ends."""
    if args.slurm is None or not jobs:
        return run_locally(jobs, max_parallel_jobs=args.jobs or joblib.cpu_count())
    settings = parse_slurm_settings(args.slurm)
    if args.jobs and "array_parallelism" in settings:
        raise ValueError("--jobs and --slurm array_parallelism set the same limit; remove one")
    settings.setdefault("array_parallelism", args.jobs or DEFAULT_SLURM_JOBS)
    try:
        from noiserl_sweep.slurm import run_on_slurm
    except ImportError as error:
        raise ValueError(f"--slurm needs submitit; pip install submitit ({error})") from error
    return run_on_slurm(jobs, args.out / ".slurm", settings)


def print_failure(job: Job) -> None:
    job.log_path.touch()  # A process that the sweep did not start has no log.
    cause = get_last_line(job.log_path.read_text(errors="replace"))
    tqdm.write(f"failed: {job.log_path} ({cause})", file=sys.stderr)


def run_sweep(args: argparse.Namespace, grid_argv: list[str]) -> int:
    """Return the number of failed runs."""
    jobs = plan_sweep(args, grid_argv)
    pending_jobs = [job for job in jobs if not job.is_finished()]
    skipped_count = len(jobs) - len(pending_jobs)
    completed_jobs = schedule_jobs(pending_jobs, args)
    for job in pending_jobs:
        job.directory.parent.mkdir(parents=True, exist_ok=True)
        if job.is_locked():
            print(f"waiting for the process that holds {job.directory}/.lock", flush=True)
    failed_count = 0
    with contextlib.closing(completed_jobs):
        for job in tqdm(completed_jobs, total=len(pending_jobs), unit="run", disable=None):
            if not job.is_finished():
                failed_count += 1
                print_failure(job)
    finished_count = len(pending_jobs) - failed_count
    counts = f"{finished_count} finished, {skipped_count} skipped, {failed_count} failed"
    print(f"{counts}, in {args.out}")
    return failed_count


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed_count = run_sweep(*parse_args())
    except KeyboardInterrupt:
        print("interrupted; the same command resumes the sweep", file=sys.stderr)
        sys.exit(130)
    except ValueError as error:
        sys.exit(" ".join(str(error).split()))
    except SyntaxError as error:
        sys.exit(f"{error.filename} must be valid Python; fix it ({error})")
    except OSError as error:
        sys.exit(f"the script must be readable and --out writable; check them ({error})")
    if failed_count:
        sys.exit(1)


if __name__ == "__main__":
    main()
