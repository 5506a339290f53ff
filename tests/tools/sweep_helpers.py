"""Functions that run sweep.py on a copy of stub_script.py."""

import contextlib
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from helpers import ROOT

STUB_ARGV = ["mine.py", "--out", "grid"]


def copy_stub_script():
    shutil.copy(Path(__file__).with_name("stub_script.py"), "mine.py")


def wait_until(condition, timeout=120, poll_interval=0.05):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(poll_interval)


def read_logs():
    return "".join(path.read_text() for path in Path().rglob("*.sweep.log"))


@contextlib.contextmanager
def start_sweep(*argv):
    """Run sweep.py in a process. Leaving the block ends the runs that have --wait-for=release."""
    process = subprocess.Popen(
        [sys.executable, ROOT / "tools/sweep.py", *argv],
        stdout=subprocess.PIPE,
        text=True,
        # A background process inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        Path("release").touch()
        process.terminate()
        process.communicate()
