"""Convert the files of a PyTorch script's run from format 1 or 2. migrate.py writes them."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

REMOVED_FLAGS = ("huber", "priority", "actor_critics", "gamma_power", "first_noise")
# Format 1 may lack these flags, and behaved as with these values.
IMPLIED_ACTOR_CRITIC_FLAGS = {"actor_norm": False, "layer_norm": False, "saturation_cost": 0.0}
IMPLIED_DQN_FLAGS = {"layer_norm": True}
REMOVED_BUFFERS = ("gamma", "learning_rate")
RENAMED_BUFFERS = {
    "obs_mean": "normalizer.obs_mean",
    "obs_std": "normalizer.obs_std",
    "reward_scale": "normalizer.reward_scale",
    "statistics_step": "normalizer.sample_count",
}
RENAMED_OPTIMIZERS = {"actor_optimizer": "actor", "critic_optimizer": "critic", "optimizer": "q"}


def convert_flags(config: dict[str, Any]) -> dict[str, Any]:
    implied_flags = IMPLIED_ACTOR_CRITIC_FLAGS if "tau" in config["args"] else IMPLIED_DQN_FLAGS
    flags = implied_flags | config["args"]
    if config["format"] == 1 and flags["compile"] is False:  # the default, which is now None
        flags["compile"] = None
    return {name: value for name, value in flags.items() if name not in REMOVED_FLAGS}


def convert_weights(weights: dict[str, Tensor], sample_count: int = 0) -> dict[str, Tensor]:
    # Format 1 did not scale rewards. A nonzero sample_count keeps the scale of 1.
    converted = {
        "normalizer.reward_scale": torch.tensor(1.0),
        "normalizer.sample_count": torch.tensor(sample_count),
    }
    for name, tensor in weights.items():
        if name not in REMOVED_BUFFERS:
            converted[RENAMED_BUFFERS.get(name, name)] = tensor
    return converted


def convert_adam_state(tensors: list[Tensor]) -> dict[int, dict[str, Tensor]]:
    """Format 2 lists the step, then every first moment, then every second moment."""
    step, *moments = tensors
    count = len(moments) // 2
    return {
        index: {
            "step": step.clone(),
            "exp_avg": moments[index],
            "exp_avg_sq": moments[count + index],
        }
        for index in range(count)
    }


def read_rows(path: Path, step: int, byte_count: int) -> list[dict]:
    """Return the log as of a checkpoint's step. A kill may have truncated a later line."""
    log = path.read_bytes()
    if len(log) < byte_count:
        raise ValueError(f"{path} must have at least {byte_count} bytes, got {len(log)}")
    rows = [json.loads(line) for line in log.splitlines() if line.endswith(b"}")]
    return [row for row in rows if row["global_step"] <= step]


def convert_format_1(old: dict[str, Any], flags: dict[str, Any], log_path: Path) -> dict[str, Any]:
    step = old["run"]["step"]
    sample_count = step if step > flags["learning_starts"] else 0
    return {
        "step": step,
        "is_stopped": bool(flags["stop_when_solved"] and old["run"]["summary"]["solved_episode"]),
        "rows": read_rows(log_path, step, byte_count=old["log_size"]),
        "agent": convert_weights(old["agent"], sample_count),
        "optimizers": {RENAMED_OPTIMIZERS[key]: adam["state"] for key, adam in old["adam"].items()},
        # Prioritized replay kept a TD error in the last column.
        "replay": old["replay"][:, :-1].clone() if "priority" in flags else old["replay"],
        "insert_count": step,
        "noise_scale": old["sigma"],
    }


def convert_format_2(old: dict[str, Any], log_path: Path) -> dict[str, Any]:
    return {
        "step": old["step"],
        "is_stopped": old["run"]["is_stopped"],
        "rows": read_rows(log_path, old["step"], byte_count=old["run"]["log_size"]),
        "agent": convert_weights(old["agent"]),
        "optimizers": {key: convert_adam_state(adam) for key, adam in old["optimizers"].items()},
        "replay": old["replay"],
        "insert_count": old["step"],
        "noise_scale": old["noise_scale"],
    }


def convert_checkpoint(directory: Path, flags: dict[str, Any]) -> dict[str, Any]:
    checkpoint = torch.load(directory / "checkpoint.pt", map_location="cpu")
    if "adam" in checkpoint:
        checkpoint = convert_format_1(checkpoint, flags, directory / "metrics.jsonl")
    elif "run" in checkpoint:  # otherwise an interrupted migration has converted it
        checkpoint = convert_format_2(checkpoint, directory / "metrics.jsonl")
    if flags["noise"] in ("gaussian", "ou"):  # the saved scale may be one of a removed schedule
        checkpoint["noise_scale"] = flags["expl_noise"]
    return checkpoint


def describe_changes(config: dict[str, Any]) -> list[str]:
    """List how further training differs from what the run has had."""
    flags = config["args"]
    is_format_1 = config["format"] == 1
    conditions = {
        "the squared error replaces the Huber loss": flags.get("huber"),
        "replay is uniform": flags.get("priority"),
        "the actor maximizes only the first critic": flags.get("actor_critics", 1) > 1,
        "the discount is constant": flags.get("gamma_power", 1) > 1,
        "the exploration std is constant": flags.get("first_noise", 0) > flags.get("expl_noise", 0),
        "only a saturated tanh is penalized": is_format_1 and flags.get("saturation_cost"),
        "epsilon reaches its floor by mid-run": is_format_1 and "epsilon_episodes" in flags,
        "normalization clips outliers, and keeps its reward scale": flags["normalize"],
    }
    return [change for change, applies in conditions.items() if applies]


def serialize_tensors(data: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(data, buffer)
    return buffer.getvalue()


def convert_torch_run(config: dict, directory: Path) -> tuple[dict, dict[str, bytes], list[str]]:
    """Return the new config, the files to replace by name, and the changes to further training."""
    files = {}
    for filename in ("policy.pt", "best_policy.pt"):
        if (directory / filename).exists():
            weights = torch.load(directory / filename, map_location="cpu")
            files[filename] = serialize_tensors(convert_weights(weights))
    if (directory / "summary.json").exists() and "policy.pt" in files:
        # Format 1 has no best policy, and an extension would replace its final one.
        files.setdefault("best_policy.pt", files["policy.pt"])
    if (directory / "checkpoint.pt").exists():
        files["checkpoint.pt"] = serialize_tensors(convert_checkpoint(directory, config["args"]))
    return config | {"args": convert_flags(config)}, files, describe_changes(config)
