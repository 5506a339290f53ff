"""The scripts stand alone, so they repeat their infrastructure. The copies must stay equal."""

import ast
import difflib
import importlib
import re
import tomllib

import pytest
from helpers import (
    ACTOR_CRITIC_SCRIPTS,
    ALL_SCRIPTS,
    DQN_SCRIPTS,
    NUMPY_SCRIPTS,
    ROOT,
    TORCH_SCRIPTS,
    parametrize_scripts,
)

COMMON_NAMES = """
    PositiveInt NonNegativeInt NonNegativeFloat UnitInterval EnvFactory SCRIPT_PATH RUN_FORMAT
    EVALUATION_FLAGS RunError StorageError seed_generators EnvAdapter require_module load_policy
    get_run_directory read_config load_args format_flag format_validation_error Run
    open_for_writing open_atomic normalize_argv parse_flags parse_args format_resume_hint main
"""
TORCH_NAMES = """
    PARAM_NOISE_INTERVAL MAX_NORMALIZED_VALUE STATISTICS_GROWTH MAX_EPISODE_LENGTH build_mlp Batch
    ReplayBuffer update_statistics perturb_network MIN_COMPILED_UPDATES MAX_EXTRA_EVAL_STEPS
    SOLVED_WINDOW RUNTIME_FLAGS MIGRATION_HINT Adam get_trainable_parameters training_mode
    compile_update allow_eager_fallback make_agent allocate_storage get_generator_states
    set_generator_states check_observation make_registered_env make_env check_video_support
    open_envs Episode run_episodes compute_discounted_returns evaluate_policy
    is_solved convert_to_finite_scalars evaluate_and_save_policy
    record_videos evaluate_saved_policy save_checkpoint load_checkpoint
"""
ACTOR_CRITIC_NAMES = """
    MAX_PREACTIVATION OU_THETA Actor Critic update_target ActionNoise ParameterNoise make_noise
    sample_random_action run_training_loop train adapt_actions
"""
NUMPY_NAMES = "convert_to_finite_scalars isolate_generators get_time_limit check_evaluation_flags"


def read_source(script):
    return (ROOT / "algos" / f"{script}.py").read_text()


def parse_definitions(script):
    source = read_source(script)
    lines = source.splitlines()
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = getattr(node, "name", None) or ast.unparse(node.targets[0])
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            definitions[name] = lines[start - 1 : node.end_lineno]
    return definitions


@pytest.mark.parametrize(
    ("scripts", "names"),
    [
        (TORCH_SCRIPTS, COMMON_NAMES + TORCH_NAMES),
        (ACTOR_CRITIC_SCRIPTS, ACTOR_CRITIC_NAMES),
        (NUMPY_SCRIPTS, COMMON_NAMES + NUMPY_NAMES),
    ],
    ids=["torch", "actor_critic", "numpy"],
)
def test_shared_definitions_are_identical(scripts, names):
    expected, *others = map(parse_definitions, scripts)
    for definitions in others:
        for name in names.split():
            assert definitions[name] == expected[name], name


def test_double_dqn_differs_from_dqn_in_one_statement():
    sources = [read_source(script).split('"""', 2)[2].splitlines() for script in DQN_SCRIPTS]
    changes = [line for line in difflib.ndiff(*sources) if line[0] in "+-"]
    changes = [line for line in changes if not re.search('ALGORITHM = |"""Train', line)]
    assert len(changes) == 2
    assert all("next_action = " in line for line in changes)


@parametrize_scripts(ALL_SCRIPTS)
def test_every_definition_is_used(script):
    source = read_source(script)
    names = filter(str.isidentifier, parse_definitions(script))
    assert [name for name in names if len(re.findall(rf"\b{name}\b", source)) < 2] == []


@parametrize_scripts(ALL_SCRIPTS)
def test_release_matches_the_package_version(script):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == importlib.import_module(script).RELEASE
