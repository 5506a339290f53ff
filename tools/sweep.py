"""Run a script on every combination of the listed flag values, one process for each CPU.

  sweep.py hill_climbing --out grid --seeds 3 --env CartPole-v0 --noise-factor 1.5 3

Any flag that is not listed below goes to the script, with one value or several.
Repeating the command skips finished runs and resumes the rest. An edited script starts new runs.
"""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from noiserl_sweep.grid import create_jobs, parse_grid
from noiserl_sweep.jobs import Job, run_locally
from noiserl_sweep.sources import find_script
from tqdm import tqdm

SWEEP_FLAGS = {"--help", "--out", "--seeds", "--jobs", "--slurm"}


def parse_args(argv: list[str]) -> tuple[argparse.Namespace, list[list[str]]]:
    """Return the sweep's own arguments, and a list [flag, value, ...] for each other flag."""
    sweep_argv: list[str] = []
    flag_groups = []
    group = sweep_argv
    for argument in argv:
        if argument.partition("=")[0] in SWEEP_FLAGS:
            group = sweep_argv
            group.append(argument)
        elif argument.startswith("--"):
            group = argument[2:].split("=", maxsplit=1)
            flag_groups.append(group)
        else:
            group.append(argument)
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("script", help="a name such as td3, or the path of an edited copy")
    parser.add_argument("--out", type=Path, required=True, help="directory for the runs")
    parser.add_argument("--seeds", type=int, help="run seeds 1 to SEEDS; or list them with --seed")
    parser.add_argument("--jobs", type=int, help="parallel runs (default: the CPUs; 256 on Slurm)")
    parser.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="run on Slurm")
    args = parser.parse_args(sweep_argv)
    args.out = args.out.expanduser().resolve()
    if args.seeds is not None:
        if args.seeds < 1:
            parser.error(f"--seeds must be at least 1, got {args.seeds}")
        flag_groups.append(["seed", *map(str, range(1, args.seeds + 1))])
    return args, flag_groups


def run_jobs(jobs: list[Job], args: argparse.Namespace) -> int:
    """Run the jobs, list those that fail, and return their number."""
    if args.slurm is None:
        ended_jobs = run_locally(jobs, max_parallel_jobs=args.jobs or -1)  # -1 is every usable CPU
    else:
        from noiserl_sweep.slurm import run_on_slurm  # submitit is optional

        ended_jobs = run_on_slurm(jobs, args.out, args.slurm, max_parallel_jobs=args.jobs or 256)
    failed_count = 0
    with contextlib.closing(ended_jobs):
        for job in tqdm(ended_jobs, total=len(jobs), unit="run", disable=None):
            if not job.is_finished():
                failed_count += 1
                last_lines = job.log_path.read_text(errors="replace").splitlines()[-10:]
                tqdm.write("\n  ".join([f"failed: {job.log_path}", *last_lines]), file=sys.stderr)
    return failed_count


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args, flag_groups = parse_args(sys.argv[1:])
    jobs = create_jobs(find_script(args.script), parse_grid(flag_groups), args.out)
    pending_jobs = [job for job in jobs if not job.is_finished()]
    try:
        failed_count = run_jobs(pending_jobs, args)
    except KeyboardInterrupt:
        print("interrupted; the same command resumes the sweep", file=sys.stderr)
        sys.exit(130)
    finished_count = len(pending_jobs) - failed_count
    skipped_count = len(jobs) - len(pending_jobs)
    counts = f"{finished_count} finished, {skipped_count} skipped, {failed_count} failed"
    print(f"{counts}, in {args.out}")
    if failed_count:
        sys.exit(1)


if __name__ == "__main__":
    main()
