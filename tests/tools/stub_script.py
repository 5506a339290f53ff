"""Stands in for a training script: usage: [--seed INT] [--gamma FLOAT] [--env STR] [--prior STR]
[--threads INT] [--anneal-lr | --no-anneal-lr] [--wait-for STR] [--run-dir STR]"""

import json
import sys
import time
from pathlib import Path


def main():
    import filelock

    flags = dict(argument[2:].split("=", maxsplit=1) for argument in sys.argv[1:])
    directory = Path(flags["run-dir"])
    if flags.get("env", "Good-v0").rpartition(":")[2] != "Good-v0":
        sys.exit(f"unknown env {flags['env']}")
    with filelock.FileLock(directory / ".lock", timeout=0):
        print("started")
        (directory / "flags.json").write_text(json.dumps(flags))
        while not Path(flags.get("wait-for", ".")).exists():
            time.sleep(0.02)
        (directory / "summary.json").write_text("{}")


if "--help" in sys.argv:
    print(__doc__)
else:
    main()
