"""Compilation changes only the speed, and a run trains without it."""

import importlib

import pytest
import torch
from helpers import (
    TORCH_SCRIPTS,
    get_kill_env_id,
    load_weights,
    parametrize_scripts,
    read_results,
    run_forked,
    run_main,
    run_script,
    train,
)


@parametrize_scripts(TORCH_SCRIPTS)
def test_update_is_traced_once_as_one_graph(script, traced_graphs):
    train(script, run_dir="eager")
    assert traced_graphs == []
    train(script, compile=True)
    assert len(traced_graphs) == 1
    assert load_weights() == pytest.approx(load_weights("eager"), abs=1e-4)


@parametrize_scripts(TORCH_SCRIPTS)
def test_default_run_is_long_enough_to_compile(script, monkeypatch):
    def stop_training(*arguments, **options):
        raise InterruptedError

    monkeypatch.setattr(torch, "compile", stop_training)
    with pytest.raises(InterruptedError):
        run_main(script)


def test_compiled_run_matches_eager_and_resumes_exactly_after_sigkill(capsys):
    flags = {"env": get_kill_env_id("td3"), "total_timesteps": 200, "eval_every": 60}
    flags["critics"] = 1  # A second critic adds nothing here but compilation time.
    train("td3", run_dir="eager", **flags)
    train("td3", run_dir="uninterrupted", compile=True, **flags)
    assert load_weights("uninterrupted") == pytest.approx(load_weights("eager"), abs=1e-3)
    assert run_forked("td3", flags | {"compile": True}, KILL_AT="170") == -9
    capsys.readouterr()
    run_main("td3", "--run-dir", "run")
    assert "step 120" not in capsys.readouterr().out
    assert read_results() == read_results("uninterrupted")


def test_missing_compiler_falls_back_to_eager(tmp_path):
    flags = {"env": get_kill_env_id("dqn"), "total_timesteps": 80_000}
    environment = {"CXX": "/nowhere", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_script("dqn", flags, KILL_AT="60", PYTHONUNBUFFERED="1", **environment)
    assert result.stdout.count("Training eagerly") == 1
    assert result.returncode == -9


def test_untraceable_network_falls_back_to_eager_unless_forced(monkeypatch, capsys):
    class DataDependentBranch(torch.nn.Module):
        def forward(self, inputs):
            return inputs.relu() if inputs.sum() > 0 else inputs

    monkeypatch.setattr(torch.nn, "ReLU", DataDependentBranch)
    with pytest.raises(Exception, match="Data-dependent"):
        train("dqn", run_dir="forced", compile=True)
    train("dqn", run_dir="eager")
    dqn = importlib.import_module("dqn")
    compile_update = dqn.compile_update
    monkeypatch.setattr(dqn, "compile_update", lambda agent, **_: compile_update(agent, 20_000))
    train("dqn")
    assert capsys.readouterr().out.count("Training eagerly") == 1
    assert load_weights() == load_weights("eager")
