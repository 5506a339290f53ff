"""What --device cuda promises. These tests need an NVIDIA GPU."""

import pytest
import torch
from helpers import (
    ROOT,
    TORCH_SCRIPTS,
    get_kill_env_id,
    load_replay,
    load_weights,
    parametrize_scripts,
    read_metrics,
    read_results,
    run_script,
    run_subprocess,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
parametrize_compile = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def make_flags(script, **overrides):
    return {"env": get_kill_env_id(script), "total_timesteps": 400, "eval_every": 130} | overrides


@parametrize_scripts(TORCH_SCRIPTS)
@parametrize_compile
def test_gpu_training_matches_cpu(script, compiled):
    flags = make_flags(script, total_timesteps=100)
    if script == "td3":  # the GPU has its own generator
        flags["policy_noise"] = 0
    train(script, run_dir="cpu", **flags)
    agent = train(script, device="cuda", compile=compiled, **flags)
    assert all(parameter.is_cuda for parameter in agent.parameters())
    assert load_weights() == pytest.approx(load_weights("cpu"), abs=1e-3)
    assert load_replay() == pytest.approx(load_replay("cpu"), abs=1e-2)


@parametrize_scripts(TORCH_SCRIPTS)
@parametrize_compile
def test_gpu_resume_after_sigkill_is_exact(script, compiled):
    flags = make_flags(script, device="cuda", compile=compiled, noise="param")
    assert run_script(script, flags, KILL_AT="370").returncode == -9
    assert run_script(script, flags).returncode == 0
    train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")


@parametrize_scripts(["td3", "dqn"])
@parametrize_compile
def test_run_moves_between_gpu_and_cpu(script, compiled):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    gpu_flags = make_flags(script, device="cuda", compile=compiled)
    assert run_script(script, gpu_flags, KILL_AT="200").returncode == -9
    result = run_subprocess(ROOT / f"algos/{script}.py", "--evaluate=run", **no_gpu)
    assert "eval/bias" in result.stdout
    result = run_script(script, make_flags(script, device="cpu"), KILL_AT="200", **no_gpu)
    assert result.returncode == -9
    train(script, **gpu_flags)
    steps = [row["global_step"] for row in read_metrics(required_key="eval/return")]
    assert steps == [130, 260, 390, 400]


def test_evaluation_does_not_change_the_gpu_generator():
    train("td3", run_dir="frequent_eval", device="cuda", eval_every=25)
    state = torch.cuda.get_rng_state()
    train("td3", device="cuda")
    assert load_weights() == load_weights("frequent_eval")
    assert torch.cuda.get_rng_state().equal(state)
