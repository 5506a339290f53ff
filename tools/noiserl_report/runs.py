"""What a report needs of a run, and the archive file that stores it for a whole study."""

import gzip
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

# The bounds reject NaN, and values whose variance would overflow.
FiniteFloat = Annotated[float, pydantic.Field(ge=-1e100, le=1e100)]


class ReportError(Exception):
    """An invalid argument, which the command line prints as one line."""


class Curve(pydantic.BaseModel):
    steps: list[int] = pydantic.Field(min_length=1)
    values: list[FiniteFloat]
    stds: list[FiniteFloat] | None = None  # across the --runs of one g_learning directory


class Args(pydantic.BaseModel, extra="allow"):
    env: str | None
    seed: int
    total_timesteps: int
    run_dir: Any = pydantic.Field(None, exclude=True, repr=False)  # An archive omits local paths.


class Config(pydantic.BaseModel):
    format: Literal[1, 2, 3]
    script: str
    args: Args
    versions: dict[str, str] = {}

    def get_flag(self, name: str, default: int) -> int:
        """Return a count that only some scripts have."""
        return int(getattr(self.args, name, None) or default)


class Summary(pydantic.BaseModel):
    solved_episode: pydantic.PositiveInt | None = None
    wall_seconds: FiniteFloat | None = None
    global_step: int = 0


class Run(pydantic.BaseModel):
    directory: Path  # relative to the root of the study
    source_digest: str | None  # of the script that sweep.py ran
    config: Config
    summary: Summary | None  # None until the run has finished
    last_step: int
    solved_step: int | None
    curves: dict[str, Curve]
    sample_count: int  # independent runs behind each eval/* value: g_learning's --runs
    second_half_episode_count: int
    second_half_returns: list[FiniteFloat]  # evenly spaced quantiles of those episodes' returns
    state_grid: list[list[FiniteFloat]] | None  # the gridworld's values, or the cliff's visits

    @property
    def env(self) -> str:
        return self.config.args.env or "unnamed env"

    @property
    def seed(self) -> int:
        return self.config.args.seed


class Study(pydantic.BaseModel):
    archive_format: Literal[1] = 1
    runs: list[Run]
    warnings: list[str]


def describe_error(error: Exception) -> str:
    """Describe an exception in one line."""
    if not isinstance(error, pydantic.ValidationError):
        return f"{type(error).__name__}: {error}"
    detail = error.errors()[0]
    location = ".".join(str(part) for part in (error.title, *detail["loc"]))
    return f"{location}: {detail['msg']}, got {detail['input']!r:.60}"


def load_archive(path: Path) -> Study:
    try:
        return Study.model_validate_json(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise ReportError(
            f"{path} is not an archive from --export; specify another path "
            f"({describe_error(error)})"
        ) from error


def save_archive(study: Study, path: Path) -> None:
    if path.exists():
        load_archive(path)  # Overwrite nothing but an archive.
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without a timestamp, exporting the same runs again gives the same bytes.
    path.write_bytes(gzip.compress(study.model_dump_json().encode(), mtime=0))
