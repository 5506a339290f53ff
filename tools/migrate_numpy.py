"""Convert runs of hill_climbing.py and g_learning.py from formats 1 and 2, for migrate.py."""

import io
from pathlib import Path
from typing import Any

import numpy as np

# Format 1 lacks these flags, and behaved as with these values.
IMPLIED_HILL_CLIMBING_FLAGS = {
    "exp_name": "hill_climbing",
    "single_feature": False,
    "normalize_weights": False,
    "escape_plateaus": False,
    "reevaluate_after": 0,
}
IMPLIED_G_LEARNING_FLAGS = {
    "exp_name": "g_learning",
    "omega": None,
    "beta": None,
    "exploration": "epsilon-greedy",
}


def remove_default_flags(flags: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A removed flag with another value stays, so that reports still tell its run apart."""
    return {name: value for name, value in flags.items() if (name, value) not in defaults.items()}


def convert_hill_climbing_flags(flags: dict[str, Any]) -> dict[str, Any]:
    flags = remove_default_flags(IMPLIED_HILL_CLIMBING_FLAGS | flags, {"antithetic": True})
    del flags["eval_every"]
    return flags


def convert_comparison_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags of compare_tabular.py."""
    is_format_1 = "omega" not in flags
    flags = IMPLIED_G_LEARNING_FLAGS | flags
    if is_format_1 and flags["eval_episodes"] == 20:  # its default
        flags["eval_episodes"] = None
    if is_format_1 and (flags["env"], flags["learner"], flags["k"]) == ("cliff", "g", None):
        flags["k"] = 1e-6
    if flags["omega"] is None:
        flags["omega"] = 0.8 if flags["env"] in ("gridworld", "cliff") else 0.6
    if flags["exp_name"] == "g_learning":
        flags["exp_name"] = "compare_tabular"
    return flags


def convert_g_learning_flags(flags: dict[str, Any]) -> dict[str, Any]:
    flags = IMPLIED_G_LEARNING_FLAGS | flags
    default_epsilon = 0.0 if flags["exploration"] == "soft" else 0.1
    defaults = {"omega": 0.6, "k": "auto", "eval_episodes": 20, "epsilon": default_epsilon}
    flags |= {name: value for name, value in defaults.items() if flags[name] is None}
    return remove_default_flags(flags, {"learner": "g", "costs": "random", "runs": 1})


def convert_policy(path: Path) -> dict[str, bytes]:
    """Turn [actions, runs, states] into the first run's [states, actions].

    With several runs, all_runs_NAME [runs, states, actions] keeps every one.
    """
    if not path.exists():  # the run stopped before its first evaluation
        return {}
    with np.load(path) as old_arrays:
        if old_arrays["table"].ndim == 2:  # an interrupted migration has converted the file
            return {}
        arrays = {}
        for name, array in old_arrays.items():
            run_arrays = array if name == "value" else np.moveaxis(array, 0, -1)
            arrays[name] = run_arrays[0]
            if len(run_arrays) > 1:
                arrays[f"all_runs_{name}"] = run_arrays
    file = io.BytesIO()
    np.savez(file, **arrays)
    return {path.name: file.getvalue()}


def convert_numpy_run(config: dict, directory: Path) -> tuple[dict, dict[str, bytes], list[str]]:
    """Return the new config, the files to replace, and how further training differs."""
    flags = {name: value for name, value in config["args"].items() if name != "evaluate"}
    config = {"env_fn": False} | config
    is_grid = flags["env"] in ("gridworld", "cliff") and not config["env_fn"]
    files = {}
    if "learner" not in flags:
        algorithm = "hill_climbing"
        flags = convert_hill_climbing_flags(flags)
        change = "it restarts without antithetic noise, and a re-evaluation takes one episode"
    elif is_grid or flags["learner"] != "g":  # the arrays of both have compare_tabular's layout
        algorithm = "compare_tabular"
        flags = convert_comparison_flags(flags)
        change = "it restarts under tools/compare_tabular.py"
        if not is_grid:
            change = "it cannot restart, as the baselines run only on the gridworld and the cliff"
    else:
        algorithm = "g_learning"
        flags = convert_g_learning_flags(flags)
        files = convert_policy(directory / "policy.npz")
        change = "it restarts with one agent, and measures its bias by rollouts"

    config |= {"algorithm": algorithm, "args": flags}
    if config["script"] == "g_learning":  # a renamed copy keeps its name
        config["script"] = algorithm
    is_finished = (directory / "summary.json").exists()
    return config, files, [] if is_finished else [change]
