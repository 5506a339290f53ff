"""Functions that run sweep.py on a copy of stub_script.py."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from helpers import ROOT

SWEEP_PATH = ROOT / "tools/sweep.py"
STUB_ARGV = ["mine.py", "--out", "grid"]


def copy_stub_script(path="mine.py"):
    Path(path).parent.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("stub_script.py"), path)


def wait_until(condition, timeout=120, poll_interval=0.05):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(poll_interval)


def count_started_runs():
    return sum(path.read_text().count("started") for path in Path().rglob("*.sweep.log"))


def read_run_flags():
    return [json.loads(path.read_text()) for path in Path().rglob("flags.json")]


@contextlib.contextmanager
def start_sweep(*argv):
    """Run sweep.py in a process. Leaving the block releases runs that --wait-for release."""
    process = psutil.Popen(
        [sys.executable, SWEEP_PATH, *argv],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=reset_signal_handlers,
    )
    try:
        yield process
    finally:
        Path("release").touch()
        if process.poll() is None:
            process.terminate()
        process.communicate()


def reset_signal_handlers():
    """A process in the background or under nohup passes on ignored signals."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
