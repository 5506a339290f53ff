"""The timing tool runs, and reports the median of paired ratios."""

import re

import pandas as pd
import speed
from helpers import run_main


def test_ratio_is_the_median_over_rounds():
    rates = pd.DataFrame({"candidate": [10, 40, 90], "baseline": [10, 10, 45]})
    table = speed.summarize_rounds(rates, baselines=["baseline"])
    assert table.to_numpy().tolist() == [[40, 2], [10, 1]]


def test_script_and_its_variant_are_timed_beside_the_baseline(capsys):
    run_main("speed", "hill_climbing", "--steps", "500", "--rounds", "1", "--gamma=0.5")
    names = re.findall(r"^(.+?) +\d+ +[\d.]+$", capsys.readouterr().out, re.M)
    assert names == ["hill_climbing", "hill_climbing --gamma=0.5", "the env alone"]
