"""Convert run directories of formats 1 and 2 to the current format, in place.

Weights, optimizer state, the replay buffer and the log are kept. If this command is interrupted,
run it again.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import filelock
from migrate_numpy import convert_numpy_run
from migrate_torch import convert_torch_run

RUN_FORMAT = 3
CONVERTERS = {
    "ddpg": convert_torch_run,
    "td3": convert_torch_run,
    "dqn": convert_torch_run,
    "double_dqn": convert_torch_run,
    "hill_climbing": convert_numpy_run,
    "g_learning": convert_numpy_run,
}


def write_atomic(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".tmp-{path.name}")
    with open(temporary_path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def migrate_run(directory: Path, default_algorithm: str | None) -> str:
    """Migrate one directory, and return a description of the result."""
    config = json.loads((directory / "config.json").read_bytes())
    if config["format"] > RUN_FORMAT:
        raise ValueError(f"format must be at most {RUN_FORMAT}, got {config['format']}")
    if config["format"] == RUN_FORMAT:
        return f"already has format {RUN_FORMAT}"
    algorithm = config.get("algorithm", config["script"])
    if algorithm not in CONVERTERS:  # format 1 records only the name of the file
        if default_algorithm is None:
            raise ValueError(f"the script {algorithm} is a renamed copy; specify --algorithm")
        algorithm = default_algorithm
    config = {"env_fn": False} | config | {"algorithm": algorithm}

    with filelock.FileLock(directory / ".lock", timeout=0):
        config, files, changes = CONVERTERS[algorithm](config, directory)
        for filename, content in files.items():
            write_atomic(directory / filename, content)
        # The config is written last, because its format marks the migration as complete.
        config["format"] = RUN_FORMAT
        write_atomic(directory / "config.json", json.dumps(config, indent=2).encode())
    if changes:
        return f"migrated; further training uses a changed algorithm: {'; '.join(changes)}"
    return "migrated"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--algorithm", choices=CONVERTERS, help="of a renamed copy's runs")
    args = parser.parse_args()
    failures = []
    for directory in args.directories:
        try:
            print(f"{directory}: {migrate_run(directory.expanduser(), args.algorithm)}")
        except Exception as error:  # one unreadable run must not stop the others
            failures.append(f"cannot migrate {directory}: {type(error).__name__}: {error}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
