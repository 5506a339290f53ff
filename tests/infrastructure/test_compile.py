"""Compilation changes only the speed, and a run trains without it."""

import importlib
from pathlib import Path

import pytest
import torch
from custom_networks import install_networks
from helpers import (
    ROOT,
    TORCH_SCRIPTS,
    build_argv,
    get_exit_message,
    get_kill_env_id,
    load_weights,
    parametrize_scripts,
    read_results,
    read_summary,
    run_main,
    run_script,
    run_subprocess,
    train,
)
from torch._dynamo.utils import counters

NOTICE = "Training without compilation; --compile shows the cause.\n"


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Record each graph that torch traces, and run it without generating code."""
    graphs = []
    compile_function = torch.compile

    def record_graph(graph, inputs, options):
        graphs.append(graph)
        return graph.forward

    def compile_with_recording(function, **options):
        return compile_function(function, backend=record_graph, **options)

    monkeypatch.setattr(torch, "compile", compile_with_recording)
    return graphs


@parametrize_scripts(TORCH_SCRIPTS)
def test_long_run_traces_its_update_as_one_graph(script, compiled_graphs, monkeypatch, capsys):
    monkeypatch.setattr(f"{script}.MIN_COMPILED_UPDATES", 5)
    train(script, run_dir="eager", compile=False)
    assert compiled_graphs == []
    train(script)
    assert len(compiled_graphs) == 1
    assert capsys.readouterr().err == ""
    assert load_weights() == pytest.approx(load_weights("eager"), abs=1e-4)


@parametrize_scripts(TORCH_SCRIPTS)
def test_default_total_timesteps_is_long_enough_to_compile(script, monkeypatch):
    def stop_training(*arguments, **options):
        raise InterruptedError

    monkeypatch.setattr(torch, "compile", stop_training)
    train(script, run_dir="short")
    with pytest.raises(InterruptedError):
        run_main(script)


def test_compiled_update_matches_eager():
    graph_count = counters["stats"]["unique_graphs"]
    train("double_dqn", compile=True, total_timesteps=104)
    assert counters["stats"]["unique_graphs"] > graph_count
    train("double_dqn", run_dir="eager", total_timesteps=104)
    assert load_weights() == pytest.approx(load_weights("eager"), abs=1e-4)


def test_compiled_custom_network_resumes_exactly_after_sigkill(monkeypatch, capsys):
    flags = {"env": get_kill_env_id("td3"), "total_timesteps": 200, "eval_every": 60}
    flags |= {"compile": True}
    Path("mine.py").write_text(
        "import custom_networks, td3\n"
        "td3.Actor = custom_networks.Network\n"
        "td3.Critic = custom_networks.Critic\n"
        "td3.main()\n"
    )
    install_networks(importlib.import_module("td3"), monkeypatch)
    train("td3", run_dir="uninterrupted", **flags)
    search_path = f"{ROOT}/tests:{ROOT}/algos"
    result = run_subprocess(
        "mine.py", *build_argv("td3", **flags), KILL_AT="170", PYTHONPATH=search_path
    )
    assert result.returncode == -9
    capsys.readouterr()
    run_main("td3", "--run-dir", "run")
    assert "global_step 120" not in capsys.readouterr().out
    assert read_results() == read_results("uninterrupted")


def test_missing_compiler_falls_back_with_one_notice_unless_forced(tmp_path):
    environment = {"CXX": "/nowhere", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = {"total_timesteps": 20_000, "learning_starts": 19_990, "train_frequency": 1}
    result = run_script("dqn", flags, **environment)
    assert (result.returncode, result.stderr) == (0, NOTICE)
    assert read_summary()["global_step"] == 20_000
    result = run_script("dqn", {"compile": True, "run_dir": "forced"}, **environment)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--no-compile" in result.stderr
    assert "C++ compiler" in result.stderr


@parametrize_scripts(["td3", "dqn"])
def test_untraceable_network_falls_back_with_one_notice(
    script, compiled_graphs, monkeypatch, capsys
):
    class DataDependentBranch(torch.nn.Module):
        def forward(self, inputs):
            return inputs.relu() if inputs.sum() > 0 else inputs

    monkeypatch.setattr(torch.nn, "ReLU", lambda inplace: DataDependentBranch())
    monkeypatch.setattr(f"{script}.MIN_COMPILED_UPDATES", 5)
    assert "--no-compile" in get_exit_message(
        script, *build_argv(script, compile=True, run_dir="x")
    )
    train(script)
    assert capsys.readouterr().err == NOTICE
    assert not torch._dynamo.config.disable
    train(script, run_dir="eager", compile=False)
    assert load_weights() == load_weights("eager")
