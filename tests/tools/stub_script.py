"""Stands in for a training script. Its summary holds its flags."""

import json
import os
import sys
import time
from pathlib import Path

flags = dict(argument[2:].split("=", maxsplit=1) for argument in sys.argv[1:])
if not flags.get("env", "Good-v0").endswith("Good-v0"):
    sys.exit(f"unknown env {flags['env']}")
directory = Path(flags["run-dir"])
directory.mkdir(exist_ok=True)
print("started", os.getpid())
if "wait-for" in flags:
    import filelock

    lock = filelock.FileLock(directory / ".lock", timeout=0)
    lock.acquire()
    print("locked")
    while not Path(flags["wait-for"]).exists():
        time.sleep(0.02)
if "edit" in flags:
    Path(__file__).write_text(Path(__file__).read_text() + "EDITED = True\n")
(directory / "summary.json").write_text(json.dumps(flags))
