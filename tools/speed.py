"""Time a script beside its baselines: the same env, network, batch and schedule, on one core.

  speed.py td3 --hidden 256 --batch-size 256
  speed.py costs

Every benchmark is a process that trains without end. All are paused, and in each round they take
turns to run the same number of steps, so a drifting machine affects them alike. Figures are medians
over the rounds. Needs Linux; the baselines need: pip install stable-baselines3 sbx-rl
"""

import argparse
import contextlib
import importlib.util
import json
import os
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

TOOLS_DIR = Path(__file__).resolve().parent
BASELINES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
WORKLOADS = {  # the default env, and the steps in a round
    "td3": ("HopperBulletEnv-v0", 400),
    "ddpg": ("HopperBulletEnv-v0", 400),
    "dqn": ("CartPole-v1", 4_000),
    "double_dqn": ("CartPole-v1", 4_000),
    "hill_climbing": ("CartPole-v1", 50_000),
    "g_learning": ("Taxi-v4", 20_000),
    "costs": ("HopperBulletEnv-v0", 200),
}
WORK_FLAGS = ("hidden", "batch_size", "train_frequency")  # a reference may have other defaults
RANDOM_STEPS = 200
WARMUP_STEPS = 400
BUFFER_CAPACITY = 1_000_000
CORE = max(os.sched_getaffinity(0))
Benchmarks = dict[str, Callable[[], float]]  # each function runs a round, and returns its rate


def pin_to_core() -> None:
    os.sched_setaffinity(0, {CORE})


class PausedProcess:
    """A training process that runs only inside run_steps."""

    def __init__(self, argv: list[str], env_id: str, stack: contextlib.ExitStack) -> None:
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.log_path = self.directory / "output.log"
        counter_path = self.directory / "counter"
        self.counter = np.memmap(counter_path, dtype=np.int64, mode="w+", shape=(1,))
        environment = {"SPEED_COUNTER": str(counter_path), "SPEED_ENV": env_id}
        environment |= {"PYTHONPATH": str(TOOLS_DIR), "WANDB_MODE": "offline"}
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *argv],
                cwd=self.directory,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                preexec_fn=pin_to_core,
                start_new_session=True,
            )
        stack.callback(self.kill)
        self.run_steps(RANDOM_STEPS)
        start_time = time.perf_counter()
        self.run_steps(20)
        self.first_update_seconds = time.perf_counter() - start_time  # includes any compilation
        self.run_steps(WARMUP_STEPS)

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


def build_script_argv(script: str, checkout: Path = TOOLS_DIR.parent) -> list[str]:
    argv = [str(checkout.resolve() / "algos" / f"{script}.py"), "--env=speed_worker:Counted-v0"]
    argv += ["--run-dir=run", "--total-timesteps=1e8"]
    if script == "hill_climbing":
        return [*argv, "--no-stop-when-solved"]
    argv.append("--eval-every=1e8")
    if script == "g_learning":
        return argv
    if "dqn" in script:  # a random action skips the network, so all must take equally few
        argv.append("--epsilon-episodes=1")
    return [*argv, f"--learning-starts={RANDOM_STEPS}"]


def create_benchmarks(
    args: argparse.Namespace, stack: contextlib.ExitStack
) -> tuple[Benchmarks, Benchmarks]:
    """Return the benchmarks of the script, and those of its baselines."""
    flags = [
        f"--{name}={getattr(args, name)}"
        for name in ("hidden", "batch_size", "device")
        if getattr(args, name)
    ]
    argv = build_script_argv(args.script) + flags
    candidates = {args.script: PausedProcess(argv, args.env, stack)}
    for flag in args.compile_flags:
        candidates[f"{args.script} {flag}"] = PausedProcess([*argv, flag], args.env, stack)
    for name, process in candidates.items():
        print(f"{name}: the first update took {process.first_update_seconds:.1f} s")

    worker = str(TOOLS_DIR / "speed_worker.py")
    config_path = str(candidates[args.script].directory / "run/config.json")
    commands = {name: [worker, library, config_path] for name, library in BASELINES.items()}
    if args.script in ("hill_climbing", "g_learning"):
        commands = {"the env alone": [worker, "env"]}
    for name in commands.keys() & BASELINES.keys():
        if importlib.util.find_spec(BASELINES[name]) is None:
            print(f"{name} is not installed, so it is excluded; see --help")
            del commands[name]
    if args.reference:
        used_flags = json.loads(Path(config_path).read_text())["args"]
        flags += [f"--{name}={used_flags[name]}" for name in WORK_FLAGS if name in used_flags]
        commands["reference"] = build_script_argv(args.script, args.reference) + flags
    baselines = {name: PausedProcess(argv, args.env, stack) for name, argv in commands.items()}
    return bind_steps(candidates, args.steps), bind_steps(baselines, args.steps)


def bind_steps(processes: dict[str, PausedProcess], step_count: int) -> Benchmarks:
    return {name: partial(process.run_steps, step_count) for name, process in processes.items()}


def measure_command_time(*argv: object) -> float:
    command = [sys.executable, *map(str, argv)]
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        subprocess.run(
            command, cwd=directory, check=True, stdout=subprocess.DEVNULL, preexec_fn=pin_to_core
        )
        return time.perf_counter() - start_time


def compare_benchmarks(candidates: Benchmarks, baselines: Benchmarks, round_count: int) -> None:
    benchmarks = candidates | baselines
    rounds = [{name: run() for name, run in benchmarks.items()} for _ in range(round_count)]
    for name in benchmarks:
        line = f"{name:26}{statistics.median(rates[name] for rates in rounds):12,.0f} steps/s"
        for baseline in baselines if name in candidates else []:
            ratio = statistics.median(rates[name] / rates[baseline] for rates in rounds)
            line += f"  {ratio:.2f}x {baseline}"
        print(line)


def print_option_costs(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    """Compare TD3 under other options and envs with its default run."""
    argv = build_script_argv("td3")
    candidates = {
        "--noise param": PausedProcess([*argv, "--noise=param"], args.env, stack),
        "--track": PausedProcess([*argv, "--track"], args.env, stack),
        "Humanoid": PausedProcess(argv, "HumanoidBulletEnv-v0", stack),
        "84x84 images": PausedProcess([*argv, "--buffer-size=1e4"], "Image-v0", stack),
    }
    baselines = {"default": PausedProcess(argv, args.env, stack)}
    compare_benchmarks(
        bind_steps(candidates, args.steps), bind_steps(baselines, args.steps), args.rounds
    )


def print_fixed_costs(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    """Time TD3's start-up, its evaluation, and the work that grows with the replay buffer."""
    script = TOOLS_DIR.parent / "algos/td3.py"
    commands: dict[str, list] = {
        "importing torch": ["-c", "import torch"],
        "a run of one step": [script, f"--env={args.env}", "--total-timesteps=1"],
    }
    if args.evaluate:
        commands["--evaluate"] = [script, "--evaluate", args.evaluate.resolve()]
    for name, argv in commands.items():
        print(f"{name:40}{min(measure_command_time(*argv) for _ in range(3)):6.2f} s")

    td3 = argparse.Namespace(**runpy.run_path(str(script), run_name="td3"))
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    td3_args = td3.Args(env=args.env, total_timesteps=BUFFER_CAPACITY, run_dir=directory)
    env = stack.enter_context(td3.make_env(td3_args))
    agent = td3.Agent(*env.observation_space.shape, *env.action_space.shape, td3_args)
    run = td3.Run(td3_args, env, stack, has_env_fn=False)
    buffer = td3.ReplayBuffer(agent.obs_dim, agent.action_dim, td3_args)
    np.random.default_rng(0).random(dtype=np.float32, out=buffer.storage)
    run.step = buffer.insert_count = BUFFER_CAPACITY
    state = (run, agent, buffer, td3.ActionNoise(agent))
    for name, function in {
        "saving a million transitions": partial(td3.save_checkpoint, *state),
        "loading them": partial(td3.load_checkpoint, *state),
        "refitting the normalization on them": partial(agent.normalizer.fit, buffer),
    }.items():
        start_time = time.perf_counter()
        function()
        print(f"{name:40}{time.perf_counter() - start_time:6.2f} s")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("script", choices=WORKLOADS)
    parser.add_argument("--env", help="by default Hopper, CartPole or Taxi")
    parser.add_argument("--steps", type=int, help="steps in each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--hidden", type=int, help="by default the script's own")
    parser.add_argument("--batch-size", type=int, help="by default the script's own")
    parser.add_argument("--device", help="torch device of the script and its baselines")
    for flag in ("--compile", "--no-compile"):
        parser.add_argument(
            flag, dest="compile_flags", action="append_const", const=flag, help="time this too"
        )
    parser.add_argument("--reference", type=Path, help="another checkout, to time as a baseline")
    parser.add_argument("--evaluate", type=Path, help="costs: a TD3 run, to time its evaluation")
    parser.set_defaults(compile_flags=[])
    args = parser.parse_args()
    default_env, default_steps = WORKLOADS[args.script]
    args.env = args.env or default_env
    args.steps = args.steps or default_steps
    if min(args.steps, args.rounds) < 1:
        parser.error(f"--steps and --rounds must be positive, got {args.steps} and {args.rounds}")
    return args


def main() -> None:
    args = parse_args()
    with contextlib.ExitStack() as stack:
        if args.script == "costs":
            print_option_costs(args, stack)
            print_fixed_costs(args, stack)
        else:
            compare_benchmarks(*create_benchmarks(args, stack), args.rounds)


if __name__ == "__main__":
    main()
