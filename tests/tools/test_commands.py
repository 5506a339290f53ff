"""Test benchmark.sh and the Makefile, with shell scripts in place of Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT


def write_executable(path, body):
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def run_benchmark(*argv, sweep_status=0):
    """Return the exit status, and the tools' command lines with ROOT as a dot."""
    python = write_executable(
        "python", f'echo "$@"; case $1 in *sweep.py) exit {sweep_status}; esac'
    )
    command = [ROOT / "benchmark.sh", *argv]
    environment = os.environ | {"PYTHON": str(python)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout.replace(str(ROOT), ".").splitlines()


def run_make(*argv):
    shutil.copy(ROOT / "Makefile", ".")
    Path("requirements.txt").touch()
    environment = {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    return subprocess.run(["make", *argv], env=environment, capture_output=True, text=True)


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


@pytest.mark.parametrize(("status", "expected_python"), [(0, "python3.11"), (127, "python3")])
def test_make_prefers_a_working_python_3_11(status, expected_python):
    write_executable("bin/python3.11", f"exit {status}")
    assert f"\n{expected_python} -m venv .venv\n" in run_make("--dry-run", "test").stdout


@pytest.mark.parametrize(("minor_version", "is_warned"), [(11, False), (13, True)])
def test_make_announces_a_pybullet_build_before_installing(minor_version, is_warned):
    set_version = f"import sys; sys.version_info = (3, {minor_version}, 0)"
    write_executable(".venv/bin/python", f'exec {sys.executable} -c "{set_version}; $2"')
    write_executable(".venv/bin/pip", "echo installing")
    output = run_make("--silent", ".venv/installed").stdout
    assert output.endswith("installing\n")
    assert ("pip will compile it" in output) == is_warned


def test_make_rejects_an_older_python():
    set_version = "import sys; sys.version_info = (3, 10, 0)"
    python = write_executable("old-python", f'exec {sys.executable} -c "{set_version}; $2"')
    result = run_make("test", f"PYTHON={python}")
    assert result.returncode != 0
    assert "PYTHON must be 3.11 or later" in result.stderr
