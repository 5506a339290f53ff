"""The commands, snippets and links of the docs work. Runs are cut to a few steps."""

import importlib
import itertools
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
import yaml
from helpers import ALL_SCRIPTS, ROOT, run_main
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = r"^python (?:algos/\w+|tools/(?:sweep|report|compare_tabular))\.py .*"


def extract_code_blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.M | re.S)


def has_runnable_code(page):
    return extract_code_blocks(page, "python") or re.search(COMMAND_PATTERN, page.read_text(), re.M)


def count_finished_steps():
    paths = Path().rglob("summary.json")
    return sum(yaml.safe_load(path.read_text())["global_step"] for path in paths)


def run_command(line, total_timesteps):
    _, path, *argv = shlex.split(line, comments=True)
    script = Path(path).stem
    if script == "report" or "--evaluate" in argv:
        run_main(script, *argv)
        return
    if "--total-timesteps" in argv:
        index = argv.index("--total-timesteps")
        del argv[index : index + 2]
    step_count = count_finished_steps()
    run_main(script, *argv, "--total-timesteps", total_timesteps)
    assert count_finished_steps() > step_count, line


def run_snippet(source, namespace):
    filename = re.match(r"# (\w+\.py)\n", source)
    if filename:
        Path(filename[1]).write_text(source)
        return
    step_count = count_finished_steps()
    exec(re.sub(r"total_timesteps=[\d_]+", "total_timesteps=200", source), namespace)
    assert (count_finished_steps() > step_count) == ("train(" in source), source


@pytest.mark.parametrize("page", list(filter(has_runnable_code, PAGES)), ids=lambda page: page.name)
def test_commands_and_snippets_run(page, monkeypatch):
    package = types.ModuleType("noiserl")  # .ci/wheel checks the installed package
    monkeypatch.setitem(sys.modules, "noiserl", package)
    for script in ALL_SCRIPTS:
        setattr(package, script, importlib.import_module(script))
        monkeypatch.setitem(sys.modules, f"noiserl.{script}", getattr(package, script))
    monkeypatch.setattr("dqn.QNetwork", package.dqn.QNetwork)  # a snippet replaces it
    monkeypatch.syspath_prepend(Path.cwd())
    namespace = {}
    totals = itertools.count(200, 10)  # increasing, so that a command can extend an earlier run
    for language, source in extract_code_blocks(page, "sh|python"):
        if language == "python":
            run_snippet(source, namespace)
        for line in re.findall(COMMAND_PATTERN, source, re.M):
            run_command(line, next(totals))


def test_wandb_agent_command_lines_are_accepted():
    ((_, source),) = extract_code_blocks(ROOT / "docs/sweeps.md", "yaml")
    sweep = yaml.safe_load(source)
    module = importlib.import_module((ROOT / sweep["program"]).stem)
    parameters = sweep["parameters"]
    choices = [spec.get("values", [spec.get("value")]) for spec in parameters.values()]
    for values in itertools.product(*choices):
        config = {name: {"value": value} for name, value in zip(parameters, values, strict=True)}
        args = module.parse_args(create_sweep_command_args({"args": config})["args"])
        assert (args.noise, args.expl_noise) == values[-2:]
        assert (args.track, args.anneal_lr, args.total_timesteps) == (True, False, 20_000)


def test_documented_command_gives_the_settings_of_the_td3_paper():
    text = (ROOT / "docs/ddpg-td3.md").read_text()
    (flags,) = re.findall(r"^python algos/td3\.py (.*--hidden 400.*)", text, re.M)
    args = importlib.import_module("td3").parse_args(flags.split())
    assert (args.learning_rate, args.tau, args.gamma, args.batch_size) == (1e-3, 0.005, 0.99, 100)
    assert (args.noise, args.expl_noise) == ("gaussian", 0.1)
    assert (args.policy_noise, args.noise_clip) == (0.2, 0.5)
    assert (args.critics, args.policy_frequency) == (2, 2)
    assert args.saturation_cost == 0
    assert not any([args.normalize, args.anneal_lr, args.layer_norm, args.actor_norm])


def test_readme_has_the_line_count_of_each_script():
    counts = re.findall(r"^\| \[`(\w+\.py)`\S+ \| (\d+) ", (ROOT / "README.md").read_text(), re.M)
    expected = {path.name: path.read_text().count("\n") for path in ROOT.glob("algos/*.py")}
    assert {name: int(count) for name, count in counts} == expected


def parse_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in re.findall(r"""(?:\]\(|src=")([^):"]+)[)"]""", page.read_text()):
        filename, _, anchor = link.partition("#")
        target = page.parent / filename if filename else page
        assert target.exists(), link
        assert not anchor or anchor in parse_anchors(target), link
