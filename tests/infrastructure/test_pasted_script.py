"""The first edits that a user makes: an env factory, another network, a flag, a metric, a name."""

import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from custom_networks import install_networks
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    ROOT,
    TORCH_SCRIPTS,
    build_argv,
    filter_eval_metrics,
    get_known_env_id,
    interrupt_at_step,
    make_test_args,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_printed_json,
    read_results,
    read_summary,
    run_main,
    train,
)
from known_answer_envs import SingleInstance, Slider
from stub_envs import make_stub_env, register_stub_env


def paste_script(script, filename, replacements=()):
    source = (ROOT / f"algos/{script}.py").read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(filename).write_text(source)
    return SimpleNamespace(**runpy.run_path(filename, run_name="pasted"))


@parametrize_scripts(TORCH_SCRIPTS)
def test_unregistered_wrapped_env_trains(script):
    def make_env():
        env = Slider(discrete=script not in ACTOR_CRITIC_SCRIPTS, obs_offset=3.0)
        return gym.wrappers.TransformReward(gym.wrappers.TimeLimit(env, 20), lambda reward: 2.0)

    agent = train(script, make_env)
    assert read_summary()["eval/return"] == 40
    assert 1 < agent.obs_mean < 5


@parametrize_scripts(TORCH_SCRIPTS)
def test_zero_eval_episodes_needs_one_env_instance(script, capsys):
    train(script, env=get_known_env_id(script, "SingleInstance"), eval_episodes=0)
    assert read_summary() == {"global_step": 60, "solved_episode": None}
    run_main(script, "--evaluate", "run")
    assert read_printed_json(capsys)["eval/return"] < 0
    assert SingleInstance.open_count == 0


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"reward_function": lambda t, action: 1 / (3 - t)}, ZeroDivisionError),
        ({"action_space": gym.spaces.MultiBinary(2)}, ValueError),
        ({"observation_function": lambda t: np.ones(2)}, ValueError),
    ],
)
def test_failed_training_raises_and_closes_its_envs(script, overrides, error_type):
    open_envs = []

    def make_env():
        env = make_stub_env(script, **overrides)
        env.close = lambda: open_envs.remove(env)
        open_envs.append(env)
        return env

    with pytest.raises(error_type):
        train(script, make_env)
    assert open_envs == []
    train(script, lambda: make_stub_env(script, truncate_at=5))  # the lock was released
    assert read_summary()["global_step"] == 60


def test_factory_that_returns_one_instance_is_rejected():
    env = gym.make("Pendulum-v1")
    with pytest.raises(ValueError, match="a new env on each call"):
        train("td3", lambda: env)


@parametrize_scripts(TORCH_SCRIPTS)
def test_custom_network_trains_resumes_and_exports(script, monkeypatch):
    install_networks(importlib.import_module(script), monkeypatch)
    flags = {"env": register_stub_env(script, observation_function=lambda t: np.float32([t]))}
    flags |= {"eval_every": 20, "noise": "param", "total_timesteps": 64}
    flags |= {} if script in ACTOR_CRITIC_SCRIPTS else {"target_network_frequency": 8}
    interrupt_at_step(monkeypatch, script, step=50)
    with pytest.raises(KeyboardInterrupt):
        train(script, **flags)
    train(script, **flags)
    agent = train(script, run_dir="uninterrupted", **flags)
    assert read_results() == read_results("uninterrupted")

    state = agent.state_dict()
    for name in (name for name in state if name.endswith("running_mean")):
        assert state[name].abs().sum() > 0
        assert state[name].equal(state["target_" + name.removeprefix("target_")])
    assert all(state[name].eq(0.5).all() for name in state if "frozen" in name)
    obs = torch.linspace(-3, 3, 50)[:, None]
    actions = np.array([agent.act(row) for row in obs.numpy()])
    assert agent(obs).detach().numpy() == pytest.approx(actions, abs=1e-5)
    if script in ("td3", "dqn"):
        assert torch.export.export(agent, (obs,)).module()(obs).equal(agent(obs))


@pytest.mark.parametrize("script", ["td3", "dqn"])
def test_new_flags_and_metrics_are_saved_logged_and_resumed(script, monkeypatch):
    new_flags = "    sizes: tuple[int, ...] = (64, 64)\n    data: Path = Path('a')\n"
    replacements = [
        ("    # Extensions\n", new_flags),
        ("    return metrics\n", "    return metrics | {'charts/new': np.float32(0.5)}\n"),
    ]
    pasted = paste_script(script, "mine.py", replacements)
    argv = build_argv(script, env=register_stub_env(script))
    pasted.train(pasted.parse_args([*argv, "--sizes", "8", "4", "--data", "b/c"]))
    args = pasted.parse_args(["--run-dir", "run", "--total-timesteps", "80"])
    assert (args.sizes, args.data) == ((8, 4), Path("b/c"))
    pasted.train(args)
    assert read_config()["args"]["sizes"] == [8, 4]
    last_row = read_metrics(required_key="charts/new")[-1]
    assert (last_row["global_step"], last_row["charts/new"]) == (80, 0.5)


@parametrize_scripts(TORCH_SCRIPTS)
def test_renamed_script_opens_its_earlier_runs(script, capsys):
    first = paste_script(script, "first.py")
    first.train(first.Args(**make_test_args(script)))
    second = paste_script(script, "second.py")
    second.train(second.parse_args(["--evaluate", "run"]))
    assert read_printed_json(capsys) == filter_eval_metrics(read_summary())
    second.train(second.parse_args(["--run-dir", "run", "--total-timesteps", "80"]))
    assert read_summary()["global_step"] == 80


def test_script_trains_in_a_notebook_cell():
    namespace = {"__name__": "cell"}
    exec((ROOT / "algos/td3.py").read_text(), namespace)
    namespace["train"](namespace["Args"](**make_test_args("td3")))
    assert read_summary()["global_step"] == 60
