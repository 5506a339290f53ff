"""Convert run directories of releases 0.1 to 0.6 to the current format, in place.

Weights, optimizer state, the replay buffer and the log are kept. If this command is interrupted,
run it again.
"""

import argparse
import json
import math
import os
import random
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import torch
from torch import Tensor

RUN_FORMAT = 2
ALGORITHMS = ("ddpg", "td3", "dqn", "double_dqn", "hill_climbing", "g_learning")
REMOVED_FLAGS = ("huber", "priority", "actor_critics", "gamma_power")
# Releases before 0.6 lack some of these flags, and behaved as with these values.
IMPLIED_ACTOR_CRITIC_FLAGS = {
    "first_noise": 0.0,
    "actor_norm": False,
    "layer_norm": False,
    "saturation_cost": 0.0,
}
# For each optimizer of format 1: its current name, and the key prefixes of its parameters.
OPTIMIZERS = {
    "actor_optimizer": ("actor", ("actor.",)),
    "critic_optimizer": ("critic", ("critic.", "critics.")),
    "optimizer": ("q", ("q.",)),
}


class MigrationError(ValueError):
    pass


def write_atomic(path: Path, write: Callable[[BinaryIO], Any]) -> None:
    temporary_path = path.with_name(f".tmp-{path.name}")
    try:
        with open(temporary_path, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def convert_flags(flags: dict[str, Any]) -> dict[str, Any]:
    if "tau" in flags:
        flags = IMPLIED_ACTOR_CRITIC_FLAGS | flags
    if flags.get("compile") is False:  # it was the default, which is now decided by run length
        flags = flags | {"compile": None}
    return {name: value for name, value in flags.items() if name not in REMOVED_FLAGS}


def convert_optimizer(state: dict[int, dict], parameters: list[Tensor]) -> list[Tensor]:
    """Return the step, then the first moments, then the second moments."""
    if not state:  # torch creates the state at the first update
        return [torch.zeros(()), *(torch.zeros_like(parameter) for parameter in parameters * 2)]
    entries = [state[index] for index in range(len(parameters))]
    exp_avgs = [entry["exp_avg"] for entry in entries]
    exp_avg_sqs = [entry["exp_avg_sq"] for entry in entries]
    return [entries[0]["step"], *exp_avgs, *exp_avg_sqs]


def compute_log_checksum(path: Path, size: int) -> int:
    log = path.read_bytes()[:size] if path.exists() else b""
    if len(log) < size:
        raise MigrationError(f"{path} must have at least {size} bytes, got {len(log)}; restore it")
    return zlib.crc32(log)


def convert_checkpoint(old: dict[str, Any], flags: dict[str, Any], directory: Path) -> dict:
    step = old["run"]["step"]
    summary = old["run"]["summary"]
    agent = dict(old["agent"])
    optimizers = {}
    for old_name, optimizer in old["adam"].items():
        name, prefixes = OPTIMIZERS[old_name]
        parameters = [tensor for key, tensor in agent.items() if key.startswith(prefixes)]
        optimizers[name] = convert_optimizer(optimizer["state"], parameters)

    if "tau" in flags:
        agent.setdefault("gamma", torch.tensor(flags["gamma"]))
    agent["learning_rate"] = torch.tensor(flags["learning_rate"])
    # Trained critics predict in the env's units, and a nonzero statistics_step keeps that scale.
    agent["reward_scale"] = torch.tensor(1.0)
    agent["statistics_step"] = torch.tensor(step if step > flags["learning_starts"] else 0)

    generator_name, key, *counters = np.random.RandomState(flags["seed"] % 2**32).get_state()
    has_final_policy = old["run"]["over"]
    return {
        "agent": agent,
        "optimizers": optimizers,
        # Releases 0.5 and 0.6 keep a TD error in the last column.
        "replay": old["replay"][:, :-1].clone() if "priority" in flags else old["replay"],
        "noise_scale": old["sigma"],
        "generators": {
            "python": random.Random(flags["seed"]).getstate(),
            "numpy": (generator_name, np.asarray(key).tolist(), *counters),
            "torch": old["random"],
            "cuda": [],
        },
        "step": step,
        "train_metrics": old["run"]["losses"],
        "run": {
            "summary": summary,
            "episode_count": len(old["run"]["returns"]),
            "recent_returns": old["run"]["returns"][-100:],
            "best_return": summary["eval/return"] if has_final_policy else -math.inf,
            "solved_step": step if summary["solved_episode"] else None,
            "is_stopped": bool(flags["stop_when_solved"] and summary["solved_episode"]),
            "log_size": old["log_size"],
            "log_checksum": compute_log_checksum(directory / "metrics.jsonl", old["log_size"]),
        },
    }


def migrate_checkpoint(directory: Path, flags: dict[str, Any]) -> None:
    path = directory / "checkpoint.pt"
    try:
        old = torch.load(path, map_location="cpu")
    except Exception as error:
        raise MigrationError(f"cannot read {path} ({error!r}); restore or delete it") from error
    if "optimizers" in old:  # an interrupted migration has converted it
        return
    checkpoint = convert_checkpoint(old, flags, directory)
    if old["run"]["over"]:  # an extension must not replace the final policy with a worse one
        write_atomic(directory / "best_policy.pt", partial(torch.save, checkpoint["agent"]))
    write_atomic(path, partial(torch.save, checkpoint))


def describe_changes(flags: dict[str, Any]) -> list[str]:
    """List how further training differs from what the run has had."""
    changes = []
    if flags.get("huber"):
        changes.append("the squared error replaces the Huber loss")
    if flags.get("priority"):
        changes.append("replay is uniform")
    if flags.get("actor_critics", 1) > 1:
        changes.append("the actor maximizes only the first critic")
    if flags.get("gamma_power", 1) > 1:
        changes.append("the discount is constant")
    if flags.get("saturation_cost"):
        changes.append("the saturation penalty applies only where tanh is saturated")
    if flags.get("normalize"):
        changes.append("the observation std has no floor, and large rewards are scaled down")
    if "epsilon_episodes" in flags:
        changes.append("epsilon reaches its floor by 50% of training")
    if "hidden" not in flags:
        changes.append("it starts over, as this script has no checkpoint")
    return changes


def migrate_run(directory: Path) -> str:
    """Migrate one directory, and return a description of the result."""
    config_path = directory / "config.json"
    config = json.loads(config_path.read_bytes())
    if config["format"] > RUN_FORMAT:
        raise MigrationError(f"format must be at most {RUN_FORMAT}, got {config['format']}")
    if config["format"] == RUN_FORMAT:
        return f"already has format {RUN_FORMAT}"
    flags = config["args"]
    config |= {"format": RUN_FORMAT, "args": convert_flags(flags)}
    if config["script"] in ALGORITHMS:  # otherwise the script is recognized by its file name
        config["algorithm"] = config["script"]
    with filelock.FileLock(directory / ".lock", timeout=0):
        if (directory / "checkpoint.pt").exists():
            migrate_checkpoint(directory, flags)
        # The config is written last, because its format marks the migration as complete.
        write_atomic(config_path, lambda file: file.write(json.dumps(config, indent=2).encode()))
    changes = "; ".join(describe_changes(flags))
    return (
        f"migrated; further training uses a changed algorithm: {changes}" if changes else "migrated"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="RUN_DIR")
    failures = []
    for directory in parser.parse_args().directories:
        try:
            print(f"{directory}: {migrate_run(directory.expanduser())}")
        except filelock.Timeout as error:
            failures.append(f"{directory} is in use; stop its run, or delete {error.lock_file}")
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            failures.append(f"cannot migrate {directory}: {type(error).__name__}: {error}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
