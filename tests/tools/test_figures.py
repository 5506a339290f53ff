import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run_main
from report_helpers import (
    create_figure,
    make_episodes,
    plan_figures,
    read_report,
    write_group,
    write_run,
)


def test_curve_shows_one_standard_error_at_the_steps_that_every_seed_measured():
    write_run("a", {20: 0, 30: 2}, seed=1)  # It has finished, so it keeps its last value.
    write_run("b", {20: 2, 25: 9, 30: 0, 40: 8}, seed=2)
    (axes,) = create_figure("1-Env-v0-learning").axes
    assert axes.lines[-1].get_xydata().tolist() == [[20, 1], [30, 1], [40, 5]]
    band = np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)
    assert band.tolist() == [[20, 0], [20, 2], [30, 0], [30, 2], [40, 2], [40, 8]]


def test_training_curve_averages_episodes_in_bins_and_then_smooths():
    write_run("a", make_episodes(range(1, 101)))  # The bins end at steps 16, 32, 48 and 64.
    (axes,) = create_figure("1-Env-v0-learning", "--smooth", 3).axes
    expected = [(1 + 2.5) / 2, (1 + 2.5 + 4) / 3, (2.5 + 4 + 5.5) / 3]
    assert axes.lines[0].get_ydata()[:3] == pytest.approx(expected)


def test_solved_fraction_counts_unsolved_seeds():
    for seed, episode in enumerate([1, 3, None, 3]):
        write_run(str(seed), make_episodes([0] * 3), solved_episode=episode, seed=seed)
    (line,) = create_figure("1-Env-v0-solved").axes[0].lines
    assert line.get_xydata()[1:-1].tolist() == [[1, 0.25], [3, 0.75]]


def test_each_noise_unit_and_user_metric_has_its_own_axes():
    for noise, scale in {"epsilon": 0.5, "param": 0.01}.items():
        rows = make_episodes([0], {"charts/noise_scale": scale, "my/loss": 3})
        write_run(noise, rows, noise=noise)
    panels = create_figure("1-Env-v0-noise").axes
    scales = {axes.get_ylabel(): axes.lines[0].get_ydata()[0] for axes in panels}
    assert scales == {"Epsilon": 0.5, "Parameter noise std": 0.01}
    (axes,) = create_figure("1-Env-v0-metrics", "--metric", "my/loss").axes
    assert (axes.get_ylabel(), axes.lines[0].get_ydata()[0]) == ("my/loss", 3)


def test_figure_of_many_groups_shows_the_best_in_distinct_styles():
    for tau in range(20):
        write_run(str(tau), {10: 0, 30: tau}, tau=tau)
    lines = create_figure("1-Env-v0-learning").axes[0].lines
    assert [line.get_ydata()[-1] for line in lines] == list(range(6, 20))
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 14


@pytest.mark.parametrize(
    ("archive", "names"),
    [
        ("action-count", ["all-iqm", "all-bias", "all-mean-bias"]),
        ("hopper-noise", ["1-HopperBulletEnv-v0-spread"]),
        ("cliff", ["1-cliff-visits"]),
        ("gridworld-learners", ["1-gridworld-maze"]),
    ],
)
def test_committed_archive_is_drawn(archive, names):
    plan = plan_figures(ROOT / f"docs/results/{archive}.json.gz", "--out", "grid")
    for name in names:
        assert plan[f"report-{name}"]().axes[0].has_data()


def test_user_text_stays_text_and_an_edited_figure_is_kept():
    write_group([1], env="=cmd()/../x")
    options = ["--label", "td3", r"@a|<b> $\nonsense$"]
    run_main("report", "grid", *options)
    text, (row,) = read_report()
    assert r"| @a\|\<b\> \$\\nonsense\$ |" in text
    assert (row["env"], row["setting"]) == ("'=cmd()/../x", r"'@a|<b> $\nonsense$")
    png_path, pdf_path = [Path("grid", name) for name in re.findall(r"\]\((.*?)\)", text)]
    assert png_path.parent == Path("grid")
    pdf_path.write_text("annotated")
    plan_figures("grid")  # It draws nothing, so both figures are outdated.
    assert (png_path.exists(), pdf_path.read_text()) == (False, "annotated")
