import re
from pathlib import Path

import numpy as np
import pytest
from helpers import copy_stored_run, run_main, train
from report_helpers import (
    plan_figures,
    read_report,
    write_evaluations,
    write_fake_group,
    write_fake_run,
    write_linear_run,
)


def create_figure(name, *options):
    return plan_figures("grid", *options)[name]()


def get_band_vertices(axes):
    return np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)


def test_curve_shows_each_seed_their_mean_and_one_standard_error():
    write_fake_group([1, 2, 6])
    figure = create_figure("1-Env-v0-learning")
    axes = figure.axes[1]
    assert [line.get_ydata()[-1] for line in axes.lines] == [1, 2, 6, 3]
    assert get_band_vertices(axes)[:, 1].max() == pytest.approx(3 + (7 / 3) ** 0.5)
    assert "Mean ± 1 standard error, 3 seeds" in figure.legends[0].get_title().get_text()


def test_band_passes_only_through_steps_that_every_seed_measured():
    # The seeds cross, so an interpolated band would have no width at step 25.
    write_evaluations("a", {20: 0, 30: 2}, seed=1)
    write_evaluations("b", {20: 2, 25: 1, 30: 0}, seed=2)
    axes = create_figure("1-Env-v0-learning").axes[0]
    assert get_band_vertices(axes).tolist() == [[20, 0], [20, 2], [30, 0], [30, 2]]


@pytest.mark.parametrize(
    ("is_finished", "expected_points"),
    [(True, [[30, 1], [40, 3], [50, 5]]), (False, [[30, 1], [40, 3]])],
)
def test_mean_holds_the_last_value_of_finished_runs_only(is_finished, expected_points):
    write_evaluations("a", {30: 0, 40: 2}, seed=1)
    write_evaluations("b", {30: 2, 40: 4, 50: 8}, seed=2)
    if not is_finished:
        for path in Path().rglob("summary.json"):
            path.unlink()
    mean_line = create_figure("1-Env-v0-learning").axes[0].lines[-1]
    assert mean_line.get_xydata().tolist() == expected_points


def test_training_curve_averages_episodes_in_bins():
    write_linear_run("a", offset=0)
    points = create_figure("1-Env-v0-learning").axes[0].lines[0].get_xydata()
    assert points[:2].tolist() == [[4, 2.5], [8, 6.5]]
    assert points[-1].tolist() == [150, 147.5]  # Episodes 145 to 150, not a short remainder.


def test_smooth_option_applies_a_moving_average():
    write_linear_run("a", offset=0)
    figure = create_figure("1-Env-v0-learning", "--smooth", 3)
    values = figure.axes[0].lines[0].get_ydata()
    assert values[:2].tolist() == [(2.5 + 6.5) / 2, (2.5 + 6.5 + 10.5) / 3]
    assert "moving average" in figure.legends[0].get_title().get_text()


def test_rounding_error_is_not_drawn_as_a_difference():
    write_fake_group([0.3, 0.3 + 1e-12])
    axes = create_figure("1-Env-v0-learning").axes[0]
    assert axes.get_ylim() == pytest.approx((0.27, 0.33))
    assert create_figure("1-Env-v0-spread").axes[0].patches[0].get_data().values.max() == 1


def test_solved_fraction_counts_unsolved_seeds():
    write_fake_group([0, 0, 0, 0], tau=0)
    write_fake_group([0], tau=1)
    partly_solved, unsolved = create_figure("1-Env-v0-solved").axes[0].lines
    assert partly_solved.get_xydata()[1:-1].tolist() == [[1, 0.25], [2, 0.5], [3, 0.75]]
    assert not unsolved.get_ydata().any()


def test_return_histogram_covers_the_second_half_of_a_run():
    write_linear_run("a", offset=0)
    histogram = create_figure("1-Env-v0-spread").axes[0].patches[0].get_data()
    assert histogram.edges[[0, -1]].tolist() == [76, 150]
    assert histogram.values.sum() == pytest.approx(1)


def test_state_values_are_averaged_and_unvisited_cells_masked():
    values = np.array([[1], [3]]) * np.arange(64.0)
    np.savez(write_fake_run("a", 0, env="gridworld") / "policy.npz", value=values)
    cells = create_figure("1-gridworld-maze").axes[0].images[0].get_array()
    assert (cells[1, 2], cells.mask.sum()) == (20, 1)


def test_mean_bias_figure_orders_envs_by_number_and_shows_t_intervals():
    for env in ("module:Actions32-v0", "module:Actions8-v0"):
        write_linear_run(f"{env}-a", offset=0, seed=1, env=env)
        write_linear_run(f"{env}-b", offset=2, seed=2, env=env)
    axes = create_figure("all-mean-bias").axes[0]
    tick_labels = [label.get_text() for label in axes.get_yticklabels()]
    assert tick_labels == ["Actions8-v0", "Actions32-v0"]
    interval = axes.collections[0].get_segments()[0][:, 0]
    assert interval == pytest.approx([6 - 12.7062, 6 + 12.7062], abs=1e-4)


def test_label_keeps_its_color_across_envs():
    write_fake_run("a", 1, env="A-v0", exp_name="first")
    write_fake_run("b", 1, env="A-v0", exp_name="second")
    write_fake_run("c", 1, env="B-v0", exp_name="second")
    first_env_lines = create_figure("1-A-v0-learning").axes[1].lines
    (second_env_line,) = create_figure("2-B-v0-learning").axes[1].lines
    assert [line.get_color() for line in first_env_lines] == ["#0072B2", "#D55E00"]
    assert second_env_line.get_color() == "#D55E00"


def test_figure_of_many_groups_shows_the_best_in_distinct_styles():
    for tau in range(20):
        write_fake_run(str(tau), tau, tau=tau)
    figure = create_figure("1-Env-v0-learning")
    lines = figure.axes[1].lines
    assert [line.get_ydata()[-1] for line in lines] == list(range(6, 20))
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 14
    assert "The best 14 of 20" in figure.legends[0].get_title().get_text()


def test_report_escapes_user_input_and_saves_png_and_pdf():
    for index, prior in enumerate(["a|b<script>", r"$\nonsense$"]):
        write_evaluations(str(index), {30: 1}, env="=cmd()/../x", prior=prior)
    run_main("report", "grid")
    text, rows = read_report()
    assert r"a\|b\<script\>" in text
    assert rows[0]["env"] == "'=cmd()/../x"
    png_path, pdf_path = [Path("grid", name) for name in re.findall(r"\]\((.*?)\)", text)]
    assert png_path.read_bytes().startswith(b"\x89PNG")
    assert b"/MediaBox [ 0 0 237.6 " in pdf_path.read_bytes()  # 3.3 inches, in points
    assert b"/Type3" not in pdf_path.read_bytes()


def test_stored_run_gets_the_figures_that_apply():
    copy_stored_run("0.6.0/g_learning-finished", "grid")
    names = [name.rpartition("-")[2] for name in plan_figures()]
    assert names == ["value", "noise", "exact", "maze"]


@pytest.mark.parametrize(
    ("script", "overrides", "expected_names"),
    [
        ("td3", {"total_timesteps": 220}, "learning value noise spread"),
        ("dqn", {"eval_episodes": 0}, "learning noise spread"),
        ("g_learning", {"env": "cliff"}, "learning value noise exact cliff visits"),
    ],
)
def test_new_run_gets_the_figures_that_apply(script, overrides, expected_names):
    train(script, **overrides)
    factories = plan_figures("run")
    assert [name.rpartition("-")[2] for name in factories] == expected_names.split()
    for create in factories.values():
        assert create().axes[0].has_data()
