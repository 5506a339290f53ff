"""The PyTorch scripts stand alone, so they repeat their infrastructure, in equal copies."""

import ast
import difflib

import pytest
from helpers import ROOT

ALGORITHM_NAMES = {"ALGORITHM", "Args", "Agent", "run_training_loop"}


def read_code(script):
    """Return the source that follows the module's docstring."""
    return (ROOT / "algos" / f"{script}.py").read_text().split('"""', 2)[2]


def parse_definitions(script):
    source = read_code(script)
    lines = source.splitlines()
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = getattr(node, "name", None) or ast.unparse(node.targets[0])
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            definitions[name] = lines[start - 1 : node.end_lineno]
    return definitions


@pytest.mark.parametrize(
    ("script", "expected"),
    [("ddpg", ALGORITHM_NAMES), ("dqn", ALGORITHM_NAMES | {"ParameterNoise", "make_env"})],
)
def test_shared_definitions_equal_those_of_td3(script, expected):
    td3 = parse_definitions("td3")
    other = parse_definitions(script)
    assert {name for name in td3.keys() & other.keys() if td3[name] != other[name]} == expected


def test_double_dqn_differs_from_dqn_in_one_statement():
    diff = difflib.ndiff(read_code("dqn").splitlines(), read_code("double_dqn").splitlines())
    assert [line.split()[1] for line in diff if line[0] == "+"] == ["ALGORITHM", "next_action"]
