"""The timing tool runs, and reports the median of paired ratios."""

import re

import speed
from helpers import run_main


def test_ratio_is_the_median_over_rounds(capsys):
    candidate = iter([10, 40, 90]).__next__
    baseline = iter([10, 10, 45]).__next__
    speed.compare_benchmarks({"candidate": candidate}, {"baseline": baseline}, round_count=3)
    expected = "candidate 40 steps/s 2.00x baseline baseline 10 steps/s"
    assert capsys.readouterr().out.split() == expected.split()


def test_script_is_timed_beside_its_baseline(capsys):
    run_main("speed", "hill_climbing", "--steps", "500", "--rounds", "1")
    assert re.search(r"hill_climbing +[\d,]+ steps/s +[\d.]+x the env", capsys.readouterr().out)
