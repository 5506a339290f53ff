"""What a report needs of a run, and the archive file that stores it for a whole study."""

import gzip
import re
import sys
import zlib
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

import pydantic

MAX_MAGNITUDE = 1e100  # The variance of larger values could overflow.
FiniteFloat = Annotated[float, pydantic.Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
# sweep.py names a run after its flags, paths included, followed by their hash.
FLAGS_IN_RUN_NAME = re.compile(r"[^/]*=[^/]*_(?=[0-9a-f]{8})")


class Curve(pydantic.BaseModel):
    steps: list[int] = pydantic.Field(min_length=1)
    values: list[FiniteFloat]
    stds: list[FiniteFloat] | None = None  # across the --runs of one compare_tabular directory


class Args(pydantic.BaseModel, extra="allow"):
    env: str | None
    seed: int
    total_timesteps: int
    run_dir: Any = pydantic.Field(None, exclude=True)


class Config(pydantic.BaseModel):
    format: Literal[1, 2, 3]
    script: str
    algorithm: str | None = None
    env_fn: bool = False
    args: Args
    versions: dict[str, str] = {}


class Summary(pydantic.BaseModel):
    solved_episode: pydantic.PositiveInt | None = None
    wall_seconds: FiniteFloat | None = None
    global_step: int = 0


class Run(pydantic.BaseModel):
    directory: str  # relative to the root of the study
    source_digest: str | None  # of the script that sweep.py ran
    config: Config
    summary: Summary | None  # None until the run has finished
    last_step: int
    solved_step: int | None
    curves: dict[str, Curve]
    sample_count: int  # independent runs behind each eval/* value: compare_tabular's --runs
    second_half_episode_count: int
    second_half_returns: list[FiniteFloat]  # evenly spaced quantiles of those episodes' returns
    state_grid: list[list[FiniteFloat]] | None  # the gridworld's values, or the cliff's visits


class Study(pydantic.BaseModel):
    archive_format: Literal[1] = 1
    runs: list[Run]
    warnings: list[str]  # The lines after the first quote an error, which may name local paths.


def load_archive(path: Path) -> Study:
    try:
        return Study.model_validate_json(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        sys.exit(f"{path} is not an archive from --export ({error})")


def redact_paths(value: Any) -> Any:
    """Replace each path in a flag's value by its file name, and a hash that keeps it distinct."""
    if isinstance(value, list):
        return [redact_paths(item) for item in value]
    if isinstance(value, dict):
        return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    if isinstance(value, str) and re.search(r"[/\\]", value):
        return f"{PureWindowsPath(value).name}@{zlib.crc32(value.encode()):08x}"
    return value


def save_archive(study: Study, path: Path) -> None:
    """Save the study without local paths, since archives are published."""
    if path.exists():
        load_archive(path)  # Overwrite nothing but an archive.
    study = study.model_copy(deep=True)
    study.warnings = [FLAGS_IN_RUN_NAME.sub("", text.splitlines()[0]) for text in study.warnings]
    for run in study.runs:
        run.directory = FLAGS_IN_RUN_NAME.sub("", run.directory)
        for flag, value in run.config.args:
            # In a name such as ALE/Pong-v5, the slash follows a namespace.
            is_name = flag in ("env", "exp_name") and re.fullmatch(r"\w[^\\]*", str(value))
            if not is_name:
                setattr(run.config.args, flag, redact_paths(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without a timestamp, exporting the same runs again gives the same bytes.
    path.write_bytes(gzip.compress(study.model_dump_json().encode(), mtime=0))
