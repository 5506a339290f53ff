"""The two NumPy scripts in someone else's project: envs, run directories and the command line."""

import errno
import importlib
import json
import os
import random
import re
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import filelock
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from helpers import (
    NUMPY_SCRIPTS,
    ROOT,
    build_argv,
    copy_stored_run,
    get_exit_message,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_results,
    read_summary,
    run_main,
    run_subprocess,
    snapshot_directory,
    train,
)
from stub_envs import StubEnv, make_stub_env, register_stub_env

for_both_scripts = parametrize_scripts(NUMPY_SCRIPTS)


def make_factory(script, instances=None, **overrides):
    """Return an env_fn for an unregistered env, which appends each env to `instances`."""

    def make_env():
        env = make_stub_env(script, **overrides)
        env.close = mock.Mock()
        if instances is not None:
            instances.append(env)
        return gym.wrappers.TimeLimit(env, max_episode_steps=4)

    return make_env


def interrupt_second_save(monkeypatch, error):
    save = np.savez
    saved_files = []

    def save_or_raise(file, **arrays):
        saved_files.append(file)
        if len(saved_files) == 2:
            file.write(b"truncated")
            raise error
        save(file, **arrays)

    monkeypatch.setattr(np, "savez", save_or_raise)


@for_both_scripts
def test_factory_env_trains_and_is_closed(script):
    instances = []
    default_env = importlib.import_module(script).Args.env
    train(script, make_factory(script, instances), env=default_env)
    assert read_summary()["eval/return"] == 4
    assert read_config()["args"]["env"] == "StubEnv"
    assert [env.close.call_count for env in instances] == [1, 1]
    assert "env_fn" in get_exit_message(script, "--evaluate", "run")


@for_both_scripts
def test_failed_run_raises_and_closes_its_envs(script):
    instances = []
    env_fn = make_factory(script, instances, reward_function=lambda t, _: np.nan if t == 3 else 1)
    with pytest.raises(ValueError, match="at step 3, the reward must be a finite scalar, got nan"):
        train(script, env_fn)
    assert [env.close.call_count for env in instances] == [1, 1]


@for_both_scripts
def test_zero_eval_episodes_uses_one_env(script):
    instances = []
    train(script, make_factory(script, instances), eval_episodes=0)
    assert len(instances) == 1
    assert read_metrics(required_key="eval/return") == []
    assert read_summary()["global_step"] == 60
    assert Path("run/policy.npz").exists()


@for_both_scripts
def test_factory_that_returns_one_instance_is_rejected(script):
    env = make_factory(script)()
    with pytest.raises(ValueError, match="env_fn must return a new env"):
        train(script, lambda: env)


@for_both_scripts
def test_global_generators_are_seeded_and_isolated_from_evaluation(script):
    env_fn = make_factory(script, reward_function=lambda t, _: np.random.randn() + random.random())
    train(script, env_fn, run_dir="first")
    train(script, env_fn, run_dir="second", eval_every=7)
    train(script, env_fn, run_dir="other_seed", seed=2)
    assert read_summary("first") == read_summary("second") != read_summary("other_seed")
    assert read_results("first")[0] == read_results("second")[0]


@for_both_scripts
def test_args_coerce_numpy_and_path_values(script):
    train(script, total_timesteps=1e2, seed=np.int64(1), run_dir=Path("coerced"))
    train(script, total_timesteps=100, seed=1)
    assert read_results("coerced") == read_results("run")


@for_both_scripts
def test_eval_episodes_accepts_scientific_notation(script):
    args = importlib.import_module(script).parse_args(["--eval-episodes=1e2"])
    assert args.eval_episodes == 100


@for_both_scripts
def test_config_has_format_two(script):
    train(script)
    config = read_config()
    assert config["format"] == 2
    assert config["script"] == config["algorithm"] == script
    assert config["versions"]["noiserl"] == "0.8.0"


@pytest.mark.parametrize(
    ("script", "env", "expected_message"),
    [
        ("hill_climbing", "WrongStepShapeBox-v0", "must have shape (1,), got (2,)"),
        ("hill_climbing", "SequenceObservationBox-v0", "must have a fixed size, got Dict("),
        ("hill_climbing", "NegativeIndex-v0", "must be in Discrete(1), got -1"),
        ("hill_climbing", "IndexTooLarge-v0", "must be in Discrete(1), got 1"),
        ("g_learning", "SequenceObservationDiscrete-v0", "must be Discrete, got Dict("),
        ("g_learning", "NegativeIndex-v0", "must be in Discrete(1), got -1"),
        ("g_learning", "IndexTooLarge-v0", "must be in Discrete(1), got 1"),
    ],
)
def test_invalid_observation_error_names_space_and_value(script, env, expected_message):
    argv = build_argv(script, env=f"known_answer_envs:{env}")
    assert expected_message in get_exit_message(script, *argv)


@for_both_scripts
def test_reset_without_seed_is_rejected(script, monkeypatch):
    monkeypatch.setattr(StubEnv, "reset", lambda self: (0, {}))
    argv = build_argv(script, env=register_stub_env(script))
    assert "reset must accept seed and options, got reset()" in get_exit_message(script, *argv)


@for_both_scripts
def test_bug_in_env_constructor_keeps_its_traceback(script):
    gym.register(f"Broken{script}-v0", entry_point=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_main(script, *build_argv(script, env=f"Broken{script}-v0"))


@pytest.mark.parametrize(("terminate_at", "expected_value"), [(None, 2), (1, 1)])
def test_tabular_update_distinguishes_truncation_from_termination(terminate_at, expected_value):
    env = register_stub_env(
        "g_learning", max_episode_steps=1, action_space=Discrete(1), terminate_at=terminate_at
    )
    policy = train("g_learning", env=env, total_timesteps=500, gamma=0.5)
    assert -policy["value"].item() == pytest.approx(expected_value, abs=0.01)


@for_both_scripts
def test_small_values_print_significant_digits(script, capsys):
    train(script, make_factory(script, reward_function=lambda t, _: -3e-5))
    assert "eval/return -0.00012" in capsys.readouterr().out


@for_both_scripts
def test_changed_flags_are_listed_in_one_error(script):
    train(script)
    before = snapshot_directory()
    message = get_exit_message(script, "--run-dir=run", "--seed=5", "--total-timesteps=70")
    assert "--seed 1 (got 5), --total-timesteps 60 (got 70)" in message
    assert snapshot_directory() == before


@for_both_scripts
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_interrupted_run_prints_the_command_that_completes_it(script, error, monkeypatch, capsys):
    train(script, eval_every=20, run_dir="uninterrupted")
    interrupt_second_save(monkeypatch, error)
    with pytest.raises(SystemExit) as exit_info:
        run_main(script, *build_argv(script, eval_every=20))
    message = capsys.readouterr().err + str(exit_info.value.code)
    assert f"resume with: {sys.executable} {script} --run-dir run" in message
    run_main(script, "--evaluate", "run")  # the first policy is intact
    Path("run/metrics.jsonl").write_text('{"global_step": 3')
    Path("run/summary.json").touch()
    run_main(script, "--run-dir", "run")
    assert read_results("run") == read_results("uninterrupted")


@for_both_scripts
def test_files_are_synced_before_they_are_renamed(script, monkeypatch):
    synced_names = []

    def record_sync(descriptor):
        paths = Path("run").iterdir()
        status = os.fstat(descriptor)
        synced_names.extend(path.name for path in paths if os.path.samestat(path.stat(), status))

    monkeypatch.setattr(os, "fsync", record_sync)
    train(script)
    expected = [".tmp-config.json", ".tmp-policy.npz", "metrics.jsonl", ".tmp-summary.json"]
    assert synced_names == expected


@for_both_scripts
def test_corrupt_policy_error_names_the_file(script):
    train(script)
    np.savez("run/policy.npz", weights=[1], table=[1], visits=[1], value=[1])
    assert "policy.npz must have shapes" in get_exit_message(script, "--evaluate", "run")
    Path("run/policy.npz").write_bytes(b"")
    assert "cannot load run/policy.npz" in get_exit_message(script, "--evaluate", "run")


@for_both_scripts
def test_locked_directory_is_rejected_before_wandb_starts(script):
    with filelock.FileLock("run/.lock"), mock.patch("wandb.init") as wandb_init:
        message = get_exit_message(script, *build_argv(script, track=True))
    assert "is in use; if no process is running, delete run/.lock" in message
    wandb_init.assert_not_called()


@for_both_scripts
def test_wandb_run_is_grouped_logged_and_closed(script, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    with mock.patch("wandb.init") as wandb_init:
        wandb_run = wandb_init.return_value
        wandb_run.configure_mock(dir=".", disabled=False)
        train(script, track=True, exp_name="trial")
        wandb_run.finish.assert_called_once_with()
        assert wandb_run.log.call_count == len(read_metrics())
        assert wandb_run.save.call_args.args == (f"./{script}.py",)
        assert Path(f"{script}.py").read_text() == (ROOT / f"algos/{script}.py").read_text()
        options = wandb_init.call_args.kwargs
        env_id = read_config()["args"]["env"]
        assert options["project"] == "noiserl"
        assert options["id"] == "chosen"
        assert options["group"] == f"trial-{env_id}"
        assert options["config"].items() >= {"algorithm": script, "env_id": env_id}.items()

        wandb_run.log.side_effect = ZeroDivisionError
        with pytest.raises(ZeroDivisionError):
            train(script, track=True, run_dir="failed")
        wandb_run.finish.assert_called_with(exit_code=1)


def test_capture_video_without_moviepy_names_the_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "moviepy", None)
    argv = build_argv("hill_climbing", capture_video=True)
    assert "needs the module moviepy" in get_exit_message("hill_climbing", *argv)


@pytest.mark.parametrize(
    ("name", "saved_step"),
    [
        ("g_learning-finished", 600),
        ("g_learning-frozenlake", 600),
        ("g_learning-interrupted", 200),
        ("hill_climbing-finished", 600),
        ("hill_climbing-interrupted", 200),
        ("hill_climbing-pendulum", 600),
    ],
)
def test_stored_policy_evaluates_to_its_stored_values(name, saved_step, capsys):
    copy_stored_run(f"0.6.0/{name}")
    before = snapshot_directory()
    run_main(name.split("-")[0], "--evaluate", "run")
    rows = read_metrics()
    stored = {
        key: value
        for row in rows
        for key, value in row.items()
        if row["global_step"] == saved_step and key.startswith("eval/")
    }
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(stored, rel=1e-12)
    assert snapshot_directory() == before


@for_both_scripts
def test_stored_interrupted_run_starts_again_in_format_two(script):
    copy_stored_run(f"0.6.0/{script}-interrupted")
    run_main(script, "--run-dir", "run")
    assert read_config()["format"] == 2
    assert read_summary()["global_step"] == 600


@for_both_scripts
def test_renamed_copy_opens_earlier_runs_under_optimization(script):
    train(script)
    shutil.copy(ROOT / f"algos/{script}.py", "mine.py")
    result = run_subprocess("-O", "-Ximporttime", "mine.py", "--evaluate", "run", PYTHONPATH="")
    assert json.loads(result.stdout).items() <= read_summary().items()
    assert not re.search(r"\| +(torch|wandb|moviepy|pybullet)$", result.stderr, re.M)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_g_learning_starts_no_blas_threads(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    code = "import g_learning, os; print(len(os.listdir('/proc/self/task')))"
    assert run_subprocess("-c", code, PYTHONPATH=str(ROOT / "algos")).stdout == "1\n"


@pytest.mark.parametrize(
    ("script", "optional_packages"),
    [("g_learning", set()), ("hill_climbing", {"moviepy", "pybullet-envs-gymnasium"})],
)
def test_inline_metadata_lists_every_dependency(script, optional_packages):
    source = (ROOT / f"algos/{script}.py").read_text()
    metadata = tomllib.loads(source.split("# ///")[1].removeprefix(" script").replace("# ", ""))
    packages = {re.match(r"[\w-]+", requirement)[0] for requirement in metadata["dependencies"]}
    imported = set(re.findall(r"^ *(?:import|from) (\w+)[\w. ]*$", source, re.M))
    expected = imported - sys.stdlib_module_names - {"numpy"}  # Gymnasium installs NumPy
    assert packages == expected | optional_packages
