"""The first edits that a user makes: an env factory, a network, an optimizer, a flag, a name."""

import importlib
import math
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from custom_networks import install_networks
from helpers import (
    REPRESENTATIVE_SCRIPTS,
    ROOT,
    get_known_env_id,
    load_replay,
    load_weights,
    make_test_args,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_printed_json,
    read_results,
    read_summary,
    run_main,
    train,
    train_until_interrupted,
)
from known_answer_envs import SingleInstance
from stub_envs import make_stub_env, register_stub_env


@pytest.fixture
def paste_script(monkeypatch):
    """Return a function that edits a copy of a script, and imports it in place of the original."""

    def paste(script, replacements):
        source = (ROOT / f"algos/{script}.py").read_text()
        for old, new in replacements:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        Path("mine.py").write_text(source)
        spec = importlib.util.spec_from_file_location(script, "mine.py")
        monkeypatch.setitem(sys.modules, script, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[script])

    return paste


def read_documented_edits():
    """Return the old and the new text of each hunk of the recipes."""
    page = (ROOT / "docs/your-project.md").read_text()
    hunks = "@@\n".join(re.findall(r"^```diff\n(.*?)^```", page, re.M | re.S)).split("@@\n")
    return [
        ["".join(re.findall(rf"^[ {sign}](.*\n)", hunk, re.M)) for sign in "-+"] for hunk in hunks
    ]


def train_with_a_resume(script, **flags):
    """Assert that an interrupted run equals an uninterrupted one, and return the agent."""
    env = register_stub_env(script, observation_function=lambda t: np.float32([t]))
    flags = {"env": env, "eval_every": 20, "total_timesteps": 64} | flags
    train_until_interrupted(script, step=50, **flags)
    train(script, **flags)
    agent = train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")
    return agent


@pytest.mark.parametrize("compiled", [False, True])
def test_documented_edits_train_and_resume(compiled, paste_script, traced_graphs):
    paste_script("td3", read_documented_edits())
    agent = train_with_a_resume("td3", compile=compiled, critics=1, policy_frequency=1)
    assert len(traced_graphs) == 3 * compiled  # one for each call of train
    critic_group = agent.optimizers["critic"].param_groups[0]
    assert (critic_group["weight_decay"], critic_group["lr"]) == pytest.approx((0.01, 1e-3 / 64))
    assert math.isnan(read_metrics(required_key="charts/success")[-1]["charts/success"])
    checkpoints = [torch.load(f"{name}/checkpoint.pt") for name in ("run", "uninterrupted")]
    assert checkpoints[0]["replay_counts"].equal(checkpoints[1]["replay_counts"])


def test_every_parameter_group_is_trained_with_its_learning_rate(paste_script):
    groups = '[{"params": self.q[0].parameters(), "lr": 0}, {"params": self.q[-1].parameters()}]'
    paste_script("dqn", [("get_trainable_params(self.q)", groups)])
    agent = train("dqn")
    assert agent.q[0].weight.equal(agent.target_q[0].weight)
    assert not agent.q[-1].weight.equal(agent.target_q[-1].weight)


@pytest.mark.parametrize(("buffer_size", "expected_count"), [(1000, 200 + 60), (230, 230)])
def test_preloaded_transitions_are_kept_across_a_resume(buffer_size, expected_count, paste_script):
    preload = "    for index in range(200 * (run.step == 0)):\n"
    preload += "        buffer.add(0, 0, index + 2, 0, False)\n    run.start()\n"
    paste_script("td3", [("    run.start()\n", preload)])
    flags = {"env": register_stub_env("td3"), "eval_every": 20, "buffer_size": buffer_size}
    train_until_interrupted("td3", step=250, **flags)
    train("td3", **flags)
    assert len(load_replay()) == expected_count
    assert load_replay()[30:200, 2].tolist() == list(range(32, 202))
    train("td3", run_dir="uninterrupted", **flags)
    assert load_weights() == load_weights("uninterrupted")


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_custom_network_trains_resumes_and_exports(script, monkeypatch, traced_graphs):
    install_networks(importlib.import_module(script), monkeypatch)
    flags = {"target_network_frequency": 8, "compile": True} if script == "dqn" else {}
    agent = train_with_a_resume(script, noise="param", **flags)
    state = agent.state_dict()
    for name in (name for name in state if name.endswith("running_mean")):
        assert state[name].abs().sum() > 0
        assert state[name].equal(state["target_" + name.removeprefix("target_")])
    assert all(state[name].eq(0.5).all() for name in state if "frozen" in name)
    obs = torch.linspace(-3, 3, 4)[:, None]
    actions = np.array([agent.act(row) for row in obs.numpy()])
    dynamic_shapes = [{0: torch.export.Dim("batch")}]
    policy = torch.export.export(agent, (obs[:2],), dynamic_shapes=dynamic_shapes).module()
    assert policy(obs).detach().numpy() == pytest.approx(actions, abs=1e-5)


def test_renamed_copy_opens_earlier_runs_and_saves_new_flags(paste_script):
    train("dqn")
    new_flags = "    sizes: tuple[int, ...] = (64, 64)\n    data: Path = Path('a')\n"
    paste_script("dqn", [("    # Extensions\n", new_flags)])
    run_main("dqn", "--run-dir=run", "--total-timesteps=70", "--sizes", "8", "4", "--data=b/c")
    args = sys.modules["dqn"].load_args("run")
    assert (args.sizes, args.data, read_config()["script"]) == ((8, 4), Path("b/c"), "mine")


def test_zero_eval_episodes_needs_one_env_instance(capsys):
    train("td3", env=get_known_env_id("td3", "SingleInstance"), eval_episodes=0)
    assert read_summary() == {"global_step": 60, "solved_episode": None}
    run_main("td3", "--evaluate", "run")
    assert read_printed_json(capsys)["eval/return"] < 0
    assert SingleInstance.open_count == 0


def test_failed_training_closes_its_envs_and_releases_the_directory():
    open_envs = []

    def make_env():
        env = make_stub_env("td3", reward_function=lambda t, action: 1 / (3 - t))
        env.close = lambda: open_envs.remove(env)
        open_envs.append(env)
        return env

    with pytest.raises(ZeroDivisionError):
        train("td3", make_env)
    assert open_envs == []
    train("td3", lambda: make_stub_env("td3", truncate_at=5))
    assert read_summary()["global_step"] == 60


def test_factory_that_returns_one_instance_is_rejected():
    env = gym.make("Pendulum-v1")
    with pytest.raises(ValueError, match="a new env on each call"):
        train("td3", lambda: env)


def test_script_trains_in_a_notebook_cell():
    namespace = {"__name__": "cell"}
    exec((ROOT / "algos/td3.py").read_text(), namespace)
    namespace["train"](namespace["Args"](**make_test_args("td3")))
    assert read_summary()["global_step"] == 60
