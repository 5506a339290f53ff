import gzip
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, get_exit_message
from noiserl_report.estimates import compute_iqm, estimate_iqm
from report_helpers import (
    make_episodes,
    plan_figures,
    read_report,
    run_report,
    write_group,
    write_run,
)


def get_numbers(row, *columns):
    return pytest.approx([float(row[column]) for column in columns])


def test_intervals_and_comparisons_match_analytic_values():
    for tau, scores in enumerate([(100, 101, 102), (90, 100, 110), (1, 2, 3), (5, 6)]):
        write_group(scores, tau=tau)
    text, rows = run_report()
    assert get_numbers(rows[1], "score", "margin_95") == [100, 4.302653 * 10 / 3**0.5]
    assert "tau=1: not statistically significant" in text
    assert "tau=2: worse (a difference of 99 ± 3.96)" in text  # t(4) at 1 - 0.025/6 is 4.851.
    assert "tau=3: too few seeds" in text
    assert "Solved" not in text  # The env may have no threshold.
    assert rows[0]["share_solved"] == ""


def test_samples_inside_tabular_directories_are_pooled():
    for seed, mean in enumerate([1, 5]):  # The samples are 0, 2 and 4, 6.
        row = {"global_step": 30, "eval/return": mean, "eval/return_std": 2**0.5}
        write_run(str(seed), [row], seed=seed, runs=2)
    _, (row,) = run_report()
    assert get_numbers(row, "score", "margin_95") == [3, 3.182446 * (20 / 3 / 4) ** 0.5]


def test_secondary_metrics_match_analytic_values():
    rows = make_episodes(range(1, 151))
    for step, value in {1500: 100, 1510: 1, 1520: 2, 1530: 9}.items():
        rows.append({"global_step": step, "eval/return": value, "eval/bias": -value})
    write_run("a", rows, learning_starts=1510)
    _, (row,) = run_report()
    columns = ["training_return", "last_evaluations", "bias", "mean_bias"]
    assert get_numbers(row, *columns) == [100.5, 4, -9, -5.5]


@pytest.mark.parametrize(
    ("solved_episodes", "expected_cells"),
    [
        # Of ten fair trials, at most one succeeds with probability 11/1024, and two with 56/1024.
        (range(1, 11), "| 100% | 55 | 5.5 (2 to 9) |"),
        ([1, 1, 1, 2, 3, None, None], "| 71% | 20 | 2 (1 to never) |"),
        ([1, None, None], "| 33% | never | never |"),
    ],
)
def test_unsolved_seed_counts_as_the_slowest(solved_episodes, expected_cells):
    for seed, episode in enumerate(solved_episodes):
        write_run(str(seed), make_episodes([7] * 10), solved_episode=episode, seed=seed)
    write_run("g", make_episodes([7]), config={"script": "g_learning"})
    text, rows = run_report()
    assert expected_cells in text
    assert "| 7 | n/a | n/a | n/a |" in text  # G-learning has no solved criterion.
    assert (rows[1]["metric"], rows[1]["score"]) == ("run/training_return", "7.0")


def test_iqm_of_normalized_scores_matches_analytic_value():
    # Normalized, the scores are 0, 0.1, 0.2, 1 and 0.5, 0.6, 0.9, 1.
    write_group([0, 10, 20, 100], env="A-v0")
    for seed, regret in enumerate([6, 5, 2, 1]):
        rows = [{"global_step": 10, "eval/regret": 11}, {"global_step": 30, "eval/regret": regret}]
        write_run(f"b{seed}", rows, env="B-v0", seed=seed)
    write_run("other", {30: 50}, env="A-v0", exp_name="ddpg")
    text, _ = run_report()
    assert "| td3 | 0.55 (" in text
    assert "| B-v0 | 11 | 1 |" in text
    assert "on some env:\n\n- ddpg" in text


def test_iqm_weighs_envs_equally_and_resamples_within_each():
    assert compute_iqm(np.zeros(2), np.ones(10)) == 0.5
    # A quarter of the resamples of [0, 1] are [0, 0], and a quarter are [1, 1].
    assert estimate_iqm([np.array([0.0, 1.0]), np.ones(2)]) == (1, 0.5, 1)


def test_failed_unfinished_repeated_and_corrupt_runs_are_listed():
    write_run("first", {30: 10})
    write_run("second", {30: 11})
    (write_run("short", {20: 4}, seed=2) / "summary.json").unlink()
    (write_run("empty", {30: 0}, seed=3) / "config.json").write_text("")
    (write_run("truncated", {30: 0}, seed=4) / "metrics.jsonl").write_text('{"global_step": 9}')
    write_run("nan", {20: 0, 30: math.nan}, seed=5)
    Path("grid/rejected.sweep.log").write_text("first\nunknown env\n")
    text, (row,) = run_report()
    assert (row["score"], row["each_seed"]) == ("10.0", "1:10 2:4*")
    for name in ("empty", "truncated", "nan"):
        assert f"- {name}: unreadable" in text
    assert "short: unfinished, at step 20" in text
    assert "second: repeats first" in text
    assert "its last line is: unknown env" in text


def test_labels_name_the_change_from_a_baseline():
    write_run("a", {30: 1}, critics=2, tau=1)
    write_run("b", {30: 1}, critics=1, tau=1)
    write_run("c", {30: 1}, critics=2, tau=2)
    _, rows = run_report("--label", "td3 tau=2", "Fast", "--label", "Env-v0", "Hopper")
    assert [row["setting"] for row in rows] == ["td3 critics=1", "td3", "Fast"]
    assert rows[0]["env"] == "Hopper"
    assert "two groups" in get_exit_message("report", "grid", "--label", "td3 tau=2", "td3")
    assert "unknown name 'dqn'" in get_exit_message("report", "grid", "--label", "dqn", "DQN")


@pytest.mark.parametrize(
    ("names", "seed", "config", "expected_word"),
    [
        (["td3_aaaaaaaaaaaa/x", "td3_bbbbbbbbbbbb/x"], 2, {}, "source=bbbbbbbbbbbb"),
        (["a/x", "b/x"], 1, {}, "directory=b"),
        (["a", "b"], 1, {"env_fn": True}, "directory=b"),
        (["a", "b"], 2, {"versions": {"noiserl": "0.9.0"}}, "version=0.9.0"),
    ],
)
def test_runs_of_different_origins_are_not_pooled(names, seed, config, expected_word):
    write_run(names[0], {30: 1})
    write_run(names[1], {30: 2}, seed=seed, config=config)
    _, (_, row) = run_report()
    assert (row["setting"], row["score"]) == (f"td3 {expected_word}", "2.0")


@pytest.mark.parametrize("env_fn", [True, False])
def test_pooled_factory_runs_are_announced(env_fn):
    write_run("slow", {30: 1}, seed=1, config={"env_fn": env_fn})
    write_run("fast", {30: 200}, seed=2)
    text, _ = run_report()
    assert ("pooled runs whose envs may differ" in text) == env_fn


def test_metric_option_tabulates_the_last_finite_value():
    for seed, value in enumerate([1, 3]):
        rows = [{"global_step": 20, "score": value}, {"global_step": 30, "score": math.nan}]
        write_run(str(seed), [*make_episodes([7], {"loss": 5}), *rows], seed=seed)
    text, (row,) = run_report("--metric", "score", "--metric", "loss")
    columns = ["score", "final_loss", "final_score", "final_score_margin_95"]
    assert get_numbers(row, *columns) == [7, 5, 2, 12.706205]
    assert "| td3 | 7 ± 0 | 2 ± 12.7 | 5 ± 0 |" in text
    assert "1 values of score are not finite" in text
    assert "'typo'" in get_exit_message("report", "grid", "--metric", "typo")


@pytest.mark.parametrize("suffix", ["md", "csv"])
def test_report_replaces_its_own_output_until_it_is_edited(suffix):
    write_run("a", {30: 1}, env="Old-v0")
    run_report()
    write_run("b", {30: 1}, env="New-v0")
    run_report()
    path = Path(f"grid/report.{suffix}")
    edited_content = path.read_bytes().replace(b"New-v0", b"My-v0")
    path.write_bytes(edited_content)
    run_report()
    run_report()
    assert b"My-v0" in path.read_bytes() == edited_content
    (new_path,) = Path("grid").glob("report.?.*")
    assert "New-v0" in new_path.read_text()


def test_export_has_no_local_path():
    for index, prior in enumerate(["/home/ada/x y/p.csv", "../ada/p.csv", r"C:\ada\p.csv"]):
        flags = {"prior": prior, "data": [prior], "exp_name": "/ada/td3", "env": "ALE/Pong-v5"}
        write_run(f"prior=-home-ada-p.csv_0000000{index}", {30: 1}, **flags)
    Path("grid/prior=-home-ada_00000003.sweep.log").write_text("cannot read /home/ada/p.csv")
    plan_figures("grid", "--export", "study.json.gz")
    assert b"ada" not in gzip.decompress(Path("study.json.gz").read_bytes())
    plan_figures("study.json.gz")
    text, rows = read_report("study")
    assert ["prior=p.csv" in row["setting"] for row in rows] == [True] * 3
    assert rows[0]["env"] == "ALE/Pong-v5"
    assert "failed" in text
    assert "not an archive" in get_exit_message("report", "grid", "--export", "study/report.md")


def test_stored_runs_and_their_archive_give_the_same_report():
    shutil.copytree(ROOT / "tests/data", "grid", ignore=shutil.ignore_patterns("*.pt"))
    text, rows = run_report("--export", "study.json.gz")
    assert "unreadable" not in text
    for path in Path("grid").glob("*/dqn-finished/summary.json"):
        summary = json.loads(path.read_text())
        expected = (summary["eval/return"], summary["eval/bias"])
        assert expected in [(float(row["score"]), float(row["bias"] or "nan")) for row in rows]
    plan_figures("study.json.gz")
    assert read_report("study") == (text, rows)


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.json.gz")), ids=lambda p: p.name)
def test_committed_archive_is_reported(path):
    plan_figures(path, "--out", "grid")
    _, rows = read_report()
    runs = json.loads(gzip.decompress(path.read_bytes()))["runs"]
    assert sum(int(row["runs"]) for row in rows) == len(runs)
    assert " ".join(rows[0]) == (
        "env setting runs finished metric score margin_95 share_solved steps_to_solve "
        "episodes_to_solve wall_seconds each_seed episodes_low_95 episodes_high_95 "
        "training_return training_return_margin_95 bias bias_margin_95 mean_bias "
        "mean_bias_margin_95 abs_error abs_error_margin_95 falls falls_margin_95 "
        "last_evaluations last_evaluations_margin_95"
    )
