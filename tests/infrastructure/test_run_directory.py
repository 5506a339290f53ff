"""What a run writes: its directory, its videos and its W&B record."""

import json
import struct
import tomllib
from pathlib import Path

import pytest
import torch
import wandb
from helpers import (
    ALL_SCRIPTS,
    REPRESENTATIVE_SCRIPTS,
    ROOT,
    TORCH_SCRIPTS,
    drop_timing_keys,
    filter_eval_metrics,
    get_exit_message,
    get_kill_env_id,
    parametrize_scripts,
    read_config,
    read_metrics,
    read_printed_json,
    read_summary,
    run_main,
    run_subprocess,
    snapshot_directory,
    train,
    train_until_interrupted,
)
from moviepy import VideoFileClip
from stub_envs import register_stub_env
from wandb.proto.wandb_internal_pb2 import Record


@parametrize_scripts(TORCH_SCRIPTS)
@pytest.mark.parametrize("steps", [1, 50])
def test_run_ends_at_total_timesteps_with_an_evaluation(script, steps):
    train(script, total_timesteps=steps)
    config = read_config()
    assert (config["format"], config["script"], config["algorithm"]) == (3, script, script)
    assert config["args"]["total_timesteps"] == steps
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert config["versions"]["noiserl"] == project["version"]
    assert read_summary()["global_step"] == read_metrics()[-1]["global_step"] == steps
    assert filter_eval_metrics(read_summary()) == filter_eval_metrics(read_metrics()[-1]) != {}
    assert read_summary()["solved_episode"] is None


@parametrize_scripts(ALL_SCRIPTS)
def test_default_run_directories_are_distinct(script):
    for _ in range(2):
        train(script, run_dir=None, total_timesteps=1)
    assert len(list(Path("runs").glob("*/summary.json"))) == 2


@parametrize_scripts(TORCH_SCRIPTS)
def test_evaluate_repeats_the_last_evaluation_and_writes_nothing(script, capsys):
    train(script, seed=3, eval_episodes=2)
    snapshot = snapshot_directory()
    run_main(script, "--evaluate", "run")
    assert read_printed_json(capsys) == filter_eval_metrics(read_summary())
    assert "gamma 0.9, got 0.5" in get_exit_message(script, "--evaluate=run", "--gamma=0.5")
    assert "absent holds no" in get_exit_message(script, "--evaluate", "absent")
    assert snapshot_directory() == snapshot


def test_hopper_evaluation_repeats_in_a_new_process(capsys):
    train("td3", env="HopperBulletEnv-v0", eval_every=30, eval_episodes=2, seed=3)
    expected = filter_eval_metrics(read_summary())
    result = run_subprocess(ROOT / "algos/td3.py", "--evaluate", "run")
    assert json.loads(result.stdout.splitlines()[-1]) == expected
    for flag in ("--seed=1", "--eval-episodes=5"):  # these values are also the defaults
        run_main("td3", "--evaluate", "run", flag)
        assert read_printed_json(capsys) != expected


@parametrize_scripts(REPRESENTATIVE_SCRIPTS)
def test_best_policy_keeps_the_best_evaluation_across_a_resume(script, capsys):
    actions = []

    def compute_reward(t, action):  # highest at the second evaluation
        return -abs(len(actions) - 42)

    env = register_stub_env(
        script, terminate_at=1, reward_function=compute_reward, recorded_actions=actions
    )
    flags = {"env": env, "eval_every": 20, "total_timesteps": 80}
    train_until_interrupted(script, step=45, **flags)
    train(script, **flags)
    values = [row["eval/q_predicted"] for row in read_metrics(required_key="eval/return")]
    run_main(script, "--evaluate", "run/best_policy.pt")
    assert read_printed_json(capsys)["eval/q_predicted"] == values[1] != values[-1]


def test_videos_show_the_evaluation_episodes():
    train("td3", env=get_kill_env_id("td3"), capture_video=True, eval_every=30)
    run_main("td3", "--evaluate", "run", "--eval-episodes", "3")
    assert len(list(Path("run/videos").iterdir())) == 1
    run_main("td3", "--evaluate", "run", "--capture-video", "--eval-episodes", "2")
    videos = sorted(Path("run/videos").iterdir())
    assert len(videos) == 2
    with VideoFileClip(videos[1]) as clip:
        assert 5 < clip.n_frames <= 31
        assert clip.get_frame(0).std() > 0


@pytest.mark.parametrize(("overrides", "expected"), [({"threads": 2}, 2), ({}, 1)])
def test_thread_count_defaults_to_one(overrides, expected):
    torch.set_num_threads(3)
    train("dqn", total_timesteps=1, **overrides)
    assert torch.get_num_threads() == expected


def read_wandb_records(directory):
    """Read W&B's offline log: a 7-byte header, then 32 KiB blocks of chunks."""
    (path,) = Path(directory).glob("*.wandb")
    data = path.read_bytes()
    offset = 7
    chunks = b""
    while offset + 7 <= len(data):
        remaining_bytes = -offset % 32768
        if remaining_bytes < 7:
            offset += remaining_bytes
        _, length, chunk_type = struct.unpack_from("<IHB", data, offset)
        chunks += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if chunk_type in (1, 4):  # a complete record, or its last chunk
            yield Record.FromString(chunks)
            chunks = b""


def read_wandb_history(directory):
    rows = []
    for record in read_wandb_records(directory):
        row = {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
        if "global_step" in row:
            rows.append({key: json.loads(row[key]) for key in row if not key.startswith("_")})
    return [drop_timing_keys(row) for row in rows]


def get_wandb_record(directory, field):
    records = read_wandb_records(directory)
    return next(getattr(record, field) for record in records if record.HasField(field))


def test_wandb_run_is_grouped_closed_and_resumed(monkeypatch):
    flags = {"track": True, "total_timesteps": 200, "eval_every": 100}
    monkeypatch.setenv("WANDB_RUN_ID", "chosen-id")
    train_until_interrupted("dqn", step=199, **flags)
    assert wandb.run is None
    wandb.teardown()
    next(Path("wandb").glob("offline-run-*")).rename("first")
    checkpoint_step = torch.load("run/checkpoint.pt")["step"]
    monkeypatch.delenv("WANDB_RUN_ID")
    train("dqn", **flags)
    assert wandb.run is None
    wandb.teardown()
    next(Path("wandb").glob("offline-run-*")).rename("second")

    rows = read_metrics()
    assert read_wandb_history("first") == [row for row in rows if row["global_step"] < 199]
    assert read_wandb_history("second") == [r for r in rows if r["global_step"] > checkpoint_step]
    assert [get_wandb_record(name, "exit").exit_code for name in ("first", "second")] == [1, 0]
    run = get_wandb_record("second", "run")
    assert (run.run_id, run.project, run.run_group) == ("chosen-id", "noiserl", "dqn-CartPole-v1")
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    expected = {"algorithm": "dqn", "exp_name": "dqn", "env_id": "CartPole-v1", "gamma": 0.9}
    assert expected.items() <= config.items()


def test_callers_wandb_run_stays_open():
    with wandb.init(id="caller") as caller_run:
        train("dqn", track=True)
        assert wandb.run is caller_run
        caller_run.log({"global_step": 1})
    wandb.teardown()
    assert read_wandb_history(next(Path("wandb").glob("*-caller"))) == [{"global_step": 1}]
    assert (
        read_wandb_history(next(Path("wandb").glob(f"*-{read_config()['id']}"))) == read_metrics()
    )
