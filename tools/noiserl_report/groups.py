"""Put the runs in a frame. Those that differ only in their seed share an env and a label."""

import re
import sys
import textwrap
from pathlib import PurePath
from typing import Any

import pandas as pd
from noiserl_report.runs import Run

# These flags have no effect on the distribution of the final score.
LOGGING_FLAGS = {"evaluate", "eval_every", "capture_video", "track"}
IGNORED_FLAGS = {"seed", "threads", "compile", "device", *LOGGING_FLAGS}
NOISE_UNITS = {
    "epsilon": "Epsilon",
    "param": "Parameter noise std",
    "gaussian": "Action noise std",
    "ou": "Action noise std",
    "hill_climbing": "Weight noise std",
    "g_learning": "Temperature 1 / β",
    "compare_tabular": "Temperature 1 / β",
}
GROUP = ["env", "label"]


def get_sort_key(value: Any) -> tuple[Any, ...]:
    """Order numbers by value, also within text: Actions8 comes before Actions32."""
    if isinstance(value, int | float):
        return ("", value)
    parts = re.split(r"(\d{1,18})", str(value))
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def create_record(run: Run) -> dict[str, Any]:
    config = run.config
    algorithm = config.algorithm or config.script
    flags = dict(sorted(config.args.model_dump(exclude=IGNORED_FLAGS).items()))
    env = flags.pop("env") or "unnamed env"
    name = str(flags.pop("exp_name", None) or config.script)
    version = config.versions.get("noiserl", "0.6.0-or-older")
    # The baselines of G-learning log their epsilon as the noise scale.
    noise = flags.get("noise", algorithm) if flags.get("learner", "g") == "g" else "epsilon"
    return {
        **dict(run),
        **dict(run.summary or {}),
        "env": env,
        "name": name,
        "version": version,
        "script": config.script,
        "seed": config.args.seed,
        "flags": {flag.replace("_", "-"): str(value) for flag, value in flags.items()},
        "sort_key": tuple(map(get_sort_key, [env, name, version, *flags.values()])),
        "parent": str(PurePath(run.directory).parent),
        "env_fn": config.env_fn,
        "finished": run.summary is not None,
        "tracks_solved": algorithm not in ("g_learning", "compare_tabular"),
        "noise_unit": NOISE_UNITS.get(str(noise), "Noise scale"),
    }


def create_labels(groups: pd.DataFrame) -> pd.DataFrame:
    """Return each group's label, and the flags that differ within its env but are not in it."""
    flags = pd.DataFrame(groups["flags"].tolist(), index=groups.index).sort_index(axis="columns")
    script = [groups["name"], groups["version"]]
    labels = groups["name"]
    for flag, values in flags.items():
        varies = values.groupby([groups["env"], *script]).transform("nunique") > 1
        # A value that most groups share is an ablation's baseline, which needs no mention.
        share = varies.groupby([*script, values]).transform("sum")
        share /= varies.where(values.notna(), 0).astype(int).groupby(script).transform("sum")
        labels = labels.mask((share <= 0.5) & (values != "None"), labels + f" {flag}=" + values)
    has_versions = groups.groupby("name")["version"].transform("nunique") > 1
    labels = labels.mask(has_versions, labels + " version=" + groups["version"])
    origins = {"script": "script", "source_digest": "source", "parent": "directory"}
    for key, values in [*flags.items(), *groups[list(origins)].rename(columns=origins).items()]:
        words = f" {key}=" + values.fillna("unset")
        is_ambiguous = words.groupby([groups["env"], labels]).transform("nunique") > 1
        labels = labels.mask(is_ambiguous, labels + words)
    other_flags = pd.Series("", index=groups.index)
    for flag, values in flags.items():
        varies = values.groupby(groups["env"]).transform("nunique") > 1
        is_omitted = varies & values.notna() & ~labels.str.contains(f" {flag}=", regex=False)
        other_flags = other_flags.mask(is_omitted, other_flags + f" {flag}=" + values)
    return pd.DataFrame({"label": labels, "other_flags": other_flags})


def rename_groups(runs: pd.DataFrame, new_names: dict[str, str]) -> None:
    """Apply --label to the labels and the envs."""
    names = {*runs["env"], *runs["label"]}
    if unknown_names := new_names.keys() - names:
        sys.exit(f"--label got the unknown name {min(unknown_names)!r}; use one of {sorted(names)}")
    runs[GROUP] = runs[GROUP].map(lambda name: new_names.get(name, name))
    groups = runs.drop_duplicates("group")
    if duplicates := list(groups["label"][groups.duplicated(GROUP)]):
        sys.exit(f"--label gives two groups the name {duplicates[0]!r}; change one")


def group_runs(run_list: list[Run], new_names: dict[str, str], warnings: list[str]) -> pd.DataFrame:
    """Return a row for each run, sorted by env, group and seed."""
    runs = pd.DataFrame(map(create_record, run_list))
    identity = runs[["env", "name", "version", "flags", "script", "source_digest"]].map(str)
    configuration = identity.groupby(list(identity), sort=False).ngroup()
    # Factory runs with the same seed and flags need not be repetitions, as their envs may differ.
    has_sibling = runs.groupby([configuration, "parent", "seed"])["seed"].transform("size") > 1
    runs["parent"] = runs["parent"].mask(runs["env_fn"] & has_sibling, runs["directory"])
    # One seed in two directories suggests two versions of a script, which must not be pooled.
    parent_counts = runs.groupby([configuration, "seed"])["parent"].transform("nunique")
    is_split = parent_counts.groupby(configuration).transform("max") > 1
    runs["parent"] = runs["parent"].where(is_split, "unset")
    runs["group"] = runs.groupby([configuration, "parent"], sort=False).ngroup()

    # A repeated seed is not a new sample, so only its most complete run counts.
    runs = runs.sort_values(["finished", "last_step"], ascending=False)
    kept_directories = runs.groupby(["group", "seed"])["directory"].transform("first")
    is_repeated = runs.duplicated(["group", "seed"])
    repetitions = runs["directory"] + ": repeats " + kept_directories + ", so is excluded"
    warnings += sorted(repetitions[is_repeated])
    runs = runs[~is_repeated].sort_values(["sort_key", "group", "seed"])

    runs = runs.join(create_labels(runs.groupby("group").head(1).set_index("group")), on="group")
    rename_groups(runs, new_names)
    has_factory = runs.groupby("group")["env_fn"].transform("any")
    for (env, label), group in runs[has_factory].groupby(GROUP, sort=False):
        if len(group) > 1:
            directories = textwrap.shorten(", ".join(group["directory"]), width=300)
            warnings.append(
                f"{label} on {env}: pooled runs whose envs may differ, since an env_fn made them; "
                f"a different --exp-name separates them ({directories})"
            )
    runs = runs.drop(columns=["config", "summary", "flags", "sort_key"])  # slow to send to workers
    # A group is reported from its finished runs, or from all of them while none has finished.
    runs["reported"] = runs["finished"] | ~runs.groupby("group")["finished"].transform("any")
    return runs
