import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, get_exit_message
from noiserl_report.aggregate import compute_iqm, estimate_iqm
from noiserl_report.estimates import compute_median_interval
from report_helpers import (
    get_labels,
    plan_figures,
    read_report,
    run_report,
    write_evaluations,
    write_fake_group,
    write_fake_run,
    write_linear_run,
)

FORMAT_1_CONFIG = {"format": 1, "versions": {}}


def test_table_and_comparisons_match_analytic_values():
    for tau, scores in enumerate([(100, 101, 102), (90, 100, 110), (1, 2, 3), (5, 6)]):
        write_fake_group(scores, tau=tau, gamma=0.9)
    text, rows = run_report()
    assert [row["setting"] for row in rows] == [f"td3 tau={tau}" for tau in range(4)]
    expected = {
        "score": 100,
        "margin_95": 4.302653 * 10 / 3**0.5,
        "share_solved": 2 / 3,
        "steps_to_solve": 20,
        "wall_seconds": 2,
    }
    assert {column: float(rows[1][column]) for column in expected} == pytest.approx(expected)
    assert "tau=1: not statistically significant" in text
    assert "tau=2: worse (a difference of 99 ± 3.96)" in text  # t(4) at 1 - 0.025/6 is 4.851.
    assert "tau=3: too few seeds to tell; run at least 3" in text


def test_csv_keeps_its_columns():
    write_fake_run("a", 1)
    _, (row,) = run_report()
    assert " ".join(row) == (
        "env setting runs finished metric score margin_95 share_solved steps_to_solve "
        "episodes_to_solve wall_seconds each_seed episodes_low_95 episodes_high_95 "
        "training_return training_return_margin_95 bias bias_margin_95 mean_bias "
        "mean_bias_margin_95 abs_error abs_error_margin_95 falls falls_margin_95 "
        "last_evaluations last_evaluations_margin_95"
    )


def test_samples_inside_g_learning_directories_are_pooled():
    for seed, mean in enumerate([1, 5]):  # The samples are 0, 2 and 4, 6.
        write_fake_run(str(seed), mean, evaluation={"eval/return_std": 2**0.5}, seed=seed, runs=2)
    _, (row,) = run_report()
    assert float(row["margin_95"]) == pytest.approx(3.182446 * (20 / 3 / 4) ** 0.5)


def test_training_return_and_bias_match_analytic_values():
    write_linear_run("a", offset=0, seed=1)
    write_linear_run("b", offset=2, seed=2)
    text, (row,) = run_report()
    assert [float(row[name]) for name in ("training_return", "bias", "mean_bias")] == [101.5, 2, 6]
    assert "| td3 | 102 ± 12.7 | 2 ± 12.7 | 6 ± 12.7 |" in text  # t(1) is 12.7.
    assert row["falls"] == ""
    assert "Falls" not in text


def test_last_evaluations_are_the_mean_of_three():
    write_evaluations("a", {10: 100, 20: 1, 30: 2, 40: 6})
    text, (row,) = run_report()
    assert float(row["last_evaluations"]) == 3
    assert "Last 3 evaluations" in text


def test_mean_bias_excludes_the_untrained_network():
    write_linear_run("a", offset=0, learning_starts=149)
    _, (row,) = run_report()
    assert float(row["mean_bias"]) == 1


def test_score_is_the_training_return_without_evaluations():
    write_fake_run("a", 7, evaluation={"eval/return": None}, eval_episodes=0)
    _, (row,) = run_report()
    assert (row["metric"], row["score"]) == ("run/training_return", "7.0")


def test_score_of_a_long_curve_is_its_last_value():
    write_evaluations("a", {step: step for step in range(1, 1002)})
    _, (row,) = run_report()
    assert row["score"] == "1001.0"


@pytest.mark.parametrize(
    ("solved_episodes", "expected_cells"),
    [
        ([1, 1, 1, 2, 3, None, None], "| 71% | 20 | 2 (1 to never) |"),
        ([1, None, None], "| 33% | never | never |"),
        ([None, None, None], "| 0% | n/a | n/a |"),  # The env may have no threshold.
    ],
)
def test_unsolved_seed_counts_as_the_slowest(solved_episodes, expected_cells):
    for seed, episode in enumerate(solved_episodes):
        write_fake_run(str(seed), 5, seed=seed, solved_episode=episode)
    text, _ = run_report()
    assert expected_cells in text


def test_median_interval_matches_binomial_ranks():
    # Of ten fair trials, at most one succeeds with probability 11/1024, and two with 56/1024.
    assert compute_median_interval(list(range(10, 0, -1))) == (2, 9)
    assert compute_median_interval(list(range(6))) == (0, 5)
    assert np.isnan(compute_median_interval(list(range(5)))).all()


def test_iqm_of_normalized_scores_matches_analytic_value():
    # Normalized, the scores are 0, 0.1, 0.2, 1 and 0.5, 0.6, 0.9, 1.
    write_fake_group([0, 10, 20, 100], env="A-v0")
    for seed, regret in enumerate([6, 5, 2, 1]):
        write_evaluations(f"b{seed}", {10: 11, 30: regret}, "eval/regret", env="B-v0", seed=seed)
    write_fake_run("other", 50, env="A-v0", config={"script": "ddpg"})
    text, _ = run_report()
    assert "| td3 | 0.55 (" in text
    assert "| B-v0 | 11 | 1 |" in text
    assert "one of these envs:\n\n- ddpg" in text


def test_iqm_weighs_envs_equally():
    assert compute_iqm(np.zeros(2), np.ones(10)) == 0.5


def test_iqm_interval_resamples_within_each_env():
    assert estimate_iqm([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
    # A quarter of the resamples of [0, 1] are [0, 0], and a quarter are [1, 1].
    assert estimate_iqm([np.array([0.0, 1.0]), np.ones(2)]) == (1, 0.5, 1)


def test_report_lists_unfinished_and_repeated_runs():
    write_fake_run("finished", 10)
    write_fake_run("duplicate", 10)
    (write_fake_run("short", 4, seed=2) / "summary.json").unlink()
    directory = write_fake_run("new", 0, seed=3)
    (directory / "summary.json").unlink()
    (directory / "metrics.jsonl").unlink()
    Path("grid/rejected.sweep.log").write_text("first\nunknown env\n")
    text, (row,) = run_report()
    assert (row["score"], row["finished"], row["runs"]) == ("10.0", "1", "3")
    assert row["each_seed"] == "1:10 2:4* 3:none*"
    assert "short: unfinished, at step 30" in text
    assert "new: unfinished, at step 0" in text
    assert "finished: repeats duplicate" in text
    assert "its last line is: unknown env" in text


@pytest.mark.parametrize(
    ("filename", "content", "expected_run_count"),
    [
        ("policy.npz", b"", 2),
        ("policy.npz", b"PK\x03\x04 truncated", 2),
        ("summary.json", b'{"solved_episode": null}', 2),
        ("summary.json", b"", 1),
        ("summary.json", b"[]", 1),
        ("summary.json", b'{"wall_seconds": "long"}', 1),
        ("config.json", b"{", 1),
        ("config.json", b'{"format": 3, "script": "td3"}', 1),
        ("config.json", b'{"format": 2, "script": "td3", "args": {}}', 1),
        ("metrics.jsonl", b"\x00\xff" * 10, 1),
        ("metrics.jsonl", b'{"global_step": 10, "eval/return": 1}\n', 1),
        ("metrics.jsonl", b'{"global_step": 30, "eval/return": NaN}\n', 1),
        ("metrics.jsonl", b'{"global_step": 30, "eval/return": [1]}\n', 1),
        ("metrics.jsonl", b'5\n{"a": 1}\n{"global_step": 30, "eval/return": 3}\n', 2),
    ],
)
def test_corrupt_run_is_listed_and_the_rest_reported(filename, content, expected_run_count):
    for seed, name in enumerate(["intact", "corrupt"]):
        directory = write_fake_run(name, 3, env="gridworld", seed=seed)
        np.savez(directory / "policy.npz", value=np.ones((1, 64)))
    (directory / filename).write_bytes(content)
    assert "1-gridworld-maze" in plan_figures()
    text, (row,) = read_report()
    assert "- corrupt: " in text
    assert "intact" not in text
    assert (float(row["score"]), int(row["runs"])) == (3, expected_run_count)


def test_report_of_only_unreadable_runs_lists_them():
    (write_fake_run("corrupt", 1) / "config.json").write_text("")
    text, rows = run_report()
    assert "- corrupt: unreadable" in text
    assert rows == []


@pytest.mark.parametrize(("last_line", "expected_score"), [("9}", "9.0"), ("9", "1.0")])
def test_unterminated_last_line_is_read_if_complete(last_line, expected_score):
    with open(write_fake_run("a", 1) / "metrics.jsonl", "a") as file:
        file.write('{"global_step": 40, "eval/return": ' + last_line)
    text, (row,) = run_report()
    assert row["score"] == expected_score
    assert "corrupt" not in text


def test_stored_runs_of_format_1_are_reported():
    shutil.copytree(ROOT / "tests/data", "grid", ignore=shutil.ignore_patterns("0.7.0"))
    text, rows = run_report()
    summary = json.loads(Path("grid/0.6.0/dqn-finished/summary.json").read_text())
    scores = {(row["env"], row["setting"]): float(row["score"]) for row in rows}
    assert scores["CartPole-v1", "dqn"] == summary["eval/return"]
    assert len(scores) == len(rows)
    assert "unreadable" not in text


@pytest.mark.parametrize(
    ("old_flags", "new_flags", "expected_labels"),
    [
        ({"huber": True}, {}, ["td3 version=0.6.0-or-older", "td3 version=0.7.0"]),
        (
            {},
            {"first_noise": 0.1, "config": FORMAT_1_CONFIG},
            ["td3 first-noise=unset", "td3 first-noise=0.1"],
        ),
    ],
)
def test_two_releases_get_two_labels_and_a_comparison(old_flags, new_flags, expected_labels):
    for seed in range(3):
        write_fake_run(f"old{seed}", seed, seed=seed, config=FORMAT_1_CONFIG, **old_flags)
        write_fake_run(f"new{seed}", seed + 50, seed=seed, **new_flags)
    assert sorted(get_labels()) == sorted(expected_labels)
    text, _ = read_report()
    assert f"- {expected_labels[0]}: worse" in text


def test_two_versions_of_a_script_are_not_pooled():
    write_fake_run("td3_aaaaaaaaaaaa/run", 1, seed=1)
    write_fake_run("td3_bbbbbbbbbbbb/run", 2, seed=2)
    assert get_labels() == ["td3 source=aaaaaaaaaaaa", "td3 source=bbbbbbbbbbbb"]


def test_one_seed_in_two_directories_is_not_pooled():
    write_fake_run("before/run", 1)
    write_fake_run("after/run", 2)
    assert get_labels() == ["td3 directory=after", "td3 directory=before"]


def test_labels_name_only_the_change_from_a_baseline():
    write_fake_run("a", 1, critics=2, tau=1)
    write_fake_run("b", 1, critics=1, tau=1)
    write_fake_run("c", 1, critics=2, tau=2)
    write_fake_run("d", 1, critics=2, tau=3, exp_name="wide")
    assert get_labels() == ["td3 critics=1", "td3", "td3 tau=2", "wide"]
    text, _ = read_report()
    assert "- wide: critics=2 tau=3" in text


def test_label_option_renames_labels_and_envs():
    write_fake_run("a", 1, tau=1)
    write_fake_run("b", 1, tau=2)
    _, rows = run_report("--label", "td3 tau=2", "Fast", "--label", "Env-v0", "Hopper")
    assert [(row["env"], row["setting"]) for row in rows] == [
        ("Hopper", "td3 tau=1"),
        ("Hopper", "Fast"),
    ]


@pytest.mark.parametrize("filename", ["report.md", "report.csv"])
def test_report_keeps_a_file_that_the_user_wrote(filename):
    write_fake_run("a", 1)
    path = Path("grid", filename)
    path.write_text("# Report\n\nMy conclusions\n")
    plan_figures()
    plan_figures()
    assert path.read_text() == "# Report\n\nMy conclusions\n"
    (generated_path,) = Path("grid").glob("report.?.*")
    assert "Env-v0" in generated_path.read_text()


def test_report_replaces_its_own_output_until_it_is_edited():
    directory = write_fake_run("a", 1, env="Old-v0")
    run_report()
    stale_figure = Path("grid/report-1-Old-v0-learning.png")
    stale_figure.touch()
    shutil.rmtree(directory)
    write_fake_run("a", 1, env="New-v0")
    text, _ = run_report()
    assert "New-v0" in text
    assert not stale_figure.exists()
    edited_text = text.replace("# Report", "# My report")
    Path("grid/report.md").write_text(edited_text)
    assert run_report()[0] == edited_text


def test_archive_gives_the_same_report_as_its_runs():
    shutil.copytree(ROOT / "tests/data/0.6.0", "grid")
    figures = plan_figures("grid", "--export", "results/study.json.gz")
    expected_report = read_report()
    shutil.rmtree("grid")
    archived_figures = plan_figures("results/study.json.gz")
    assert read_report("results/study") == expected_report
    assert b"run_dir" not in gzip.decompress(Path("results/study.json.gz").read_bytes())
    assert archived_figures.keys() == figures.keys()
    for name, factory in figures.items():
        assert repr(archived_figures[name].args) == repr(factory.args)


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["nowhere"], "no runs in nowhere"),
        (["notes.txt"], "notes.txt is not an archive"),
        (["grid", "--export", "notes.txt"], "notes.txt is not an archive"),
        (["grid", "--out", "notes.txt"], "check the path and --out"),
        (["grid", "--smooth", 0], "--smooth must be at least 1, got 0"),
        (["grid", "--width", "nan"], "--width must be from 2.5 to 20 inches, got nan"),
        (
            ["grid", "--label", "dqn", "DQN"],
            "unknown name 'dqn'; use one of ['Env-v0', 'td3 tau=1'",
        ),
        (["grid", "--label", "td3 tau=1", "td3 tau=2"], "two groups the name 'td3 tau=2'"),
    ],
)
def test_report_rejects_invalid_args(argv, expected_message):
    write_fake_run("a", 1, tau=1)
    write_fake_run("b", 1, tau=2)
    Path("notes.txt").write_text("notes")
    assert expected_message in get_exit_message("report", *argv)
    assert Path("notes.txt").read_text() == "notes"
