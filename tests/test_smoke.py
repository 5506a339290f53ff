"""Each script, copied to an empty directory, trains on a real env from the command line."""

import re
import shutil

from helpers import (
    ALL_SCRIPTS,
    ROOT,
    TORCH_SCRIPTS,
    build_argv,
    parametrize_scripts,
    read_config,
    read_summary,
    run_subprocess,
)


@parametrize_scripts(ALL_SCRIPTS)
def test_copied_script_trains_without_optional_imports(script):
    shutil.copy(ROOT / "algos" / f"{script}.py", "mine.py")
    result = run_subprocess("-Ximporttime", "mine.py", *build_argv(script), PYTHONPATH="")
    assert "Run directory: run" in result.stdout
    assert read_summary()["global_step"] >= 60
    assert (read_config()["script"], read_config()["algorithm"]) == ("mine", script)
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.M))
    assert not imported & {"wandb", "moviepy", "pybullet", "numba"}
    assert ("torch" in imported) == (script in TORCH_SCRIPTS)


def test_readme_command_trains_hopper():
    argv = ["--env", "HopperBulletEnv-v0", "--expl-noise", "0.02", "--run-dir", "run"]
    argv += ["--total-timesteps", "300", "--learning-starts", "200"]
    assert run_subprocess(ROOT / "algos/td3.py", *argv).returncode == 0
    assert read_summary()["eval/return"] > 0
