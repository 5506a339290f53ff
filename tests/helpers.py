"""Functions that run the scripts on small problems and read their run directories."""

import importlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[1]
ACTOR_CRITIC_SCRIPTS = ["ddpg", "td3"]
DQN_SCRIPTS = ["dqn", "double_dqn"]
TORCH_SCRIPTS = ACTOR_CRITIC_SCRIPTS + DQN_SCRIPTS
REPRESENTATIVE_SCRIPTS = ["td3", "dqn"]  # test_copies.py keeps their siblings identical
NUMPY_SCRIPTS = ["hill_climbing", "g_learning"]
EPISODIC_SCRIPTS = [*TORCH_SCRIPTS, "hill_climbing"]
ALL_SCRIPTS = TORCH_SCRIPTS + NUMPY_SCRIPTS
SMALL_NETWORK_ARGS = {"hidden": 16, "batch_size": 16, "learning_starts": 20}
DEFAULT_ENV_IDS = dict.fromkeys(ALL_SCRIPTS, "CartPole-v1")
DEFAULT_ENV_IDS |= {"ddpg": "Pendulum-v1", "td3": "Pendulum-v1", "g_learning": "FrozenLake-v1"}
TIMING_KEYS = ("charts/SPS", "wall_seconds")


def parametrize_scripts(scripts):
    return pytest.mark.parametrize("script", scripts)


def make_test_args(script, **overrides):
    flags = {"total_timesteps": 60, "eval_episodes": 1, "gamma": 0.9, "run_dir": "run"}
    flags["env"] = DEFAULT_ENV_IDS[script]
    if script in TORCH_SCRIPTS:
        flags |= SMALL_NETWORK_ARGS
    return flags | overrides


def train(script, env_fn=None, **overrides):
    module = importlib.import_module(script)
    return module.train(module.Args(**make_test_args(script, **overrides)), env_fn)


def build_argv(script, **overrides):
    flags = make_test_args(script, **overrides)
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def run_main(script, *argv):
    """Run a script's or a tool's command line in this process."""
    with mock.patch.object(sys, "argv", [script, *map(str, argv)]):
        importlib.import_module(script).main()


def get_exit_message(script, *argv):
    with pytest.raises(SystemExit) as error:
        run_main(script, *argv)
    assert isinstance(error.value.code, str)
    return error.value.code


def run_subprocess(path, *argv, **environment):
    command = [sys.executable, path, *map(str, argv)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def copy_stored_run(name, directory="run"):
    """Copy a run directory of an earlier release, such as 0.6.0/td3-finished."""
    shutil.copytree(ROOT / "tests/data" / name, directory)


def drop_timing_keys(row):
    return {key: value for key, value in row.items() if key not in TIMING_KEYS}


def read_metrics(directory="run", required_key="global_step"):
    rows = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    return [drop_timing_keys(row) for row in rows if required_key in row]


def read_summary(directory="run"):
    return drop_timing_keys(json.loads(Path(directory, "summary.json").read_text()))


def read_config(directory="run"):
    return json.loads(Path(directory, "config.json").read_text())


def load_weights(directory="run"):
    if Path(directory, "policy.pt").exists():
        arrays = torch.load(Path(directory, "policy.pt")).values()
    else:
        arrays = np.load(Path(directory, "policy.npz")).values()
    return np.concatenate([np.ravel(np.asarray(array)) for array in arrays]).tolist()


def load_replay(directory="run"):
    return torch.load(Path(directory, "checkpoint.pt"))["replay"].numpy()


def read_results(directory="run"):
    return load_weights(directory), read_metrics(directory), read_summary(directory)


def snapshot_directory(directory="run"):
    paths = Path(directory).rglob("[!.]*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


class StubNetwork(torch.nn.Module):
    """Replaces a network with a function whose outputs are known."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def make_agent(script, output_dim=1, **overrides):
    """Return a small agent with one observation feature and a discount of 0.5."""
    torch.manual_seed(0)
    module = importlib.import_module(script)
    return module.Agent(1, output_dim, module.Args(**{"hidden": 16, "gamma": 0.5} | overrides))


def make_batch(script, **columns):
    """Return a Batch with the given columns. The other fields are zeros."""
    batch_type = importlib.import_module(script).Batch
    tensors = {
        name: torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1)
        for name, values in columns.items()
    }
    zeros = torch.zeros_like(next(iter(tensors.values())))
    return batch_type(**dict.fromkeys(batch_type._fields, zeros) | tensors)


def get_known_env_id(script, name):
    suffix = "Box" if script in ACTOR_CRITIC_SCRIPTS else "Discrete"
    return f"known_answer_envs:{name}{suffix}-v0"


def get_kill_env_id(script):
    return f"stub_envs:stubs/KillAtStep{DEFAULT_ENV_IDS[script]}"


def run_forked(script, flags, **environment):
    """Run a command line in a fork, which need not import torch again. Return its exit code."""
    argv = [script, *build_argv(script, **flags)]
    process = multiprocessing.get_context("fork").Process(target=run_main, args=argv)
    with mock.patch.dict(os.environ, environment):
        process.start()
    process.join()
    return process.exitcode


def run_script(script, flags, **environment):
    return run_subprocess(ROOT / f"algos/{script}.py", *build_argv(script, **flags), **environment)


def train_until_interrupted(script, step, env_fn=None, **overrides):
    """Train as train() does, but raise KeyboardInterrupt just before step is stored."""
    buffer_type = importlib.import_module(script).ReplayBuffer
    add = buffer_type.add

    def add_or_interrupt(buffer, *transition):
        if buffer.insert_count + 1 == step:
            raise KeyboardInterrupt
        add(buffer, *transition)

    with mock.patch.object(buffer_type, "add", add_or_interrupt), pytest.raises(KeyboardInterrupt):
        train(script, env_fn, **overrides)


def read_printed_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def filter_eval_metrics(row):
    return {key: value for key, value in row.items() if key.startswith("eval/")}
