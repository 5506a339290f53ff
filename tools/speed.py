"""Time a script beside its baselines: the same env, network, batch and schedule, on one core.

  speed.py td3 --hidden 256 --batch-size 256
  speed.py td3 --no-compile --noise=param

Each flag that is not listed below is timed as a variant of the script. Every benchmark is a process
that trains without end. All are paused, and in each round they take turns to run the same number of
steps, so a drifting machine affects them alike. Figures are medians over the rounds.
Needs Linux; the baselines need: pip install stable-baselines3 sbx-rl
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

TOOLS_DIRECTORY = Path(__file__).resolve().parent
WORKER_PATH = str(TOOLS_DIRECTORY / "speed_worker.py")
BASELINES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
WORKLOADS = {  # the default env, and the steps in a round
    "td3": ("HopperBulletEnv-v0", 400),
    "ddpg": ("HopperBulletEnv-v0", 400),
    "dqn": ("CartPole-v1", 4_000),
    "double_dqn": ("CartPole-v1", 4_000),
    "hill_climbing": ("CartPole-v1", 50_000),
    "g_learning": ("Taxi-v4", 20_000),
}
RANDOM_STEPS = 200
WARMUP_STEPS = 400
CORE = max(os.sched_getaffinity(0))


class PausedProcess:
    """A training process that runs only inside run_steps."""

    def __init__(self, argv: list[str], env_id: str, stack: contextlib.ExitStack) -> None:
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.log_path = self.directory / "output.log"
        counter_path = self.directory / "counter"
        self.counter = np.memmap(counter_path, dtype=np.int64, mode="w+", shape=(1,))
        environment = {"SPEED_COUNTER": str(counter_path), "SPEED_ENV": env_id}
        environment |= {"PYTHONPATH": str(TOOLS_DIRECTORY), "WANDB_MODE": "offline"}
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *argv],
                cwd=self.directory,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.sched_setaffinity(0, {CORE}),
                start_new_session=True,
            )
        stack.callback(self.kill)
        self.run_steps(RANDOM_STEPS + WARMUP_STEPS)

    def run_steps(self, step_count: int) -> float:
        """Run at least step_count env steps, and return the steps per second."""
        first_step = int(self.counter[0])
        start_time = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        while self.counter[0] < first_step + step_count:
            if self.process.poll() is not None:
                sys.exit(f"a benchmark process ended: {self.log_path.read_text()[-2000:]}")
            time.sleep(0.005)
        self.process.send_signal(signal.SIGSTOP)
        return (int(self.counter[0]) - first_step) / (time.perf_counter() - start_time)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def build_script_argv(args: argparse.Namespace) -> list[str]:
    argv = [str(TOOLS_DIRECTORY.parent / f"algos/{args.script}.py")]
    argv += ["--env=speed_worker:Counted-v0", "--run-dir=run", "--total-timesteps=1e8"]
    for name in ("hidden", "batch_size", "device"):
        if value := getattr(args, name):
            argv.append(f"--{name}={value}")
    if args.script == "hill_climbing":
        return [*argv, "--no-stop-when-solved"]
    argv.append("--eval-every=1e8")
    if args.script == "g_learning":
        return argv
    if "dqn" in args.script:  # a random action skips the network, so all must take equally few
        argv.append("--epsilon-episodes=1")
    return [*argv, f"--learning-starts={RANDOM_STEPS}"]


def build_baseline_argvs(args: argparse.Namespace, config_path: Path) -> dict[str, list[str]]:
    if args.script in ("hill_climbing", "g_learning"):
        return {"the env alone": [WORKER_PATH, "env"]}
    if args.published:
        return {"as published": [WORKER_PATH, "published", str(config_path)]}
    argvs = {}
    for name, library in BASELINES.items():
        if importlib.util.find_spec(library):
            argvs[name] = [WORKER_PATH, library, str(config_path)]
        else:
            print(f"{name} is not installed, so it is excluded; see --help")
    return argvs


def summarize_rounds(rates: pd.DataFrame, baselines: list[str]) -> pd.DataFrame:
    """Return the median rate of each column of rates, and its median ratio to each baseline."""
    table = pd.DataFrame({"steps/s": rates.median().round().astype(int)})
    for baseline in baselines:
        table[f"x {baseline}"] = rates.div(rates[baseline], axis="index").median()
    return table


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("script", choices=WORKLOADS)
    parser.add_argument("--env", help="by default Hopper, CartPole or Taxi")
    parser.add_argument("--steps", type=int, help="steps in each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--hidden", type=int, help="by default the script's own")
    parser.add_argument("--batch-size", type=int, help="by default the script's own")
    parser.add_argument("--device", help="torch device of the script and its baselines")
    parser.add_argument(
        "--published", action="store_true", help="time Stable-Baselines3's published TD3 instead"
    )
    args, variant_flags = parser.parse_known_args()
    default_env, default_steps = WORKLOADS[args.script]
    args.env = args.env or default_env
    args.steps = args.steps or default_steps
    if min(args.steps, args.rounds) < 1:
        parser.error(f"--steps and --rounds must be positive, got {args.steps} and {args.rounds}")
    if args.published and args.script != "td3":
        parser.error(f"--published needs the script td3, got {args.script}")
    return args, variant_flags


def main() -> None:
    args, variant_flags = parse_args()
    script_argv = build_script_argv(args)
    with contextlib.ExitStack() as stack:
        processes = {args.script: PausedProcess(script_argv, args.env, stack)}
        variants = {f"{args.script} {flag}": [*script_argv, flag] for flag in variant_flags}
        baselines = build_baseline_argvs(args, processes[args.script].directory / "run/config.json")
        for name, argv in (variants | baselines).items():
            processes[name] = PausedProcess(argv, args.env, stack)
        rates = pd.DataFrame(
            {name: process.run_steps(args.steps) for name, process in processes.items()}
            for _ in range(args.rounds)
        )
    print(summarize_rounds(rates, list(baselines)).to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
