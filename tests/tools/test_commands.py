"""Test benchmark.sh, with a shell script in place of Python."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT


def run_benchmark(*argv, sweep_status=0):
    """Return the exit status, and the tools' command lines with ROOT as a dot."""
    python = Path("python").resolve()
    python.write_text(f'#!/bin/sh\necho "$@"; case $1 in *sweep.py) exit {sweep_status}; esac\n')
    python.chmod(0o755)
    command = [ROOT / "benchmark.sh", *argv]
    environment = os.environ | {"PYTHON": str(python)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout.replace(str(ROOT), ".").splitlines()


def test_benchmark_redraws_every_archive_that_it_exports():
    _, export_lines = run_benchmark("--export", "all")
    status, redraw_lines = run_benchmark("--redraw", "all")
    exported = [
        line.split("--export ")[1].split()[0] for line in export_lines if "--export" in line
    ]
    assert status == 0
    assert "./docs/results/cliff.json.gz" in exported
    assert len(set(exported)) == len(redraw_lines)
    for archive, line in zip(exported, redraw_lines, strict=True):
        assert line.startswith("./tools/report.py")
        assert archive in line.split()


def test_quick_benchmark_does_not_export_over_the_results():
    _, lines = run_benchmark("--quick", "--export", "cliff")
    assert "--seeds 1 --total-timesteps 300" in lines[0]
    assert "--export runs/quick-studies/cliff.json.gz" in lines[-1]


@pytest.mark.parametrize(("sweep_status", "expected_tool"), [(1, "report.py"), (130, "sweep.py")])
def test_benchmark_reports_after_a_failure_but_not_an_interruption(sweep_status, expected_tool):
    status, lines = run_benchmark("cliff", sweep_status=sweep_status)
    assert status == sweep_status
    assert lines[-1].startswith(f"./tools/{expected_tool}")
