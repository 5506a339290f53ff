"""Find and hash the files whose content determines the result of a run."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

TOOLS_DIRECTORY = Path(__file__).resolve().parents[1]
ALGOS_DIRECTORY = TOOLS_DIRECTORY.parent / "algos"
if not ALGOS_DIRECTORY.is_dir():  # When installed, the scripts are the modules of the package.
    ALGOS_DIRECTORY = TOOLS_DIRECTORY.parent


def find_script(name: str) -> Path:
    filename = name.lower().replace("-", "_") + ".py"
    for path in (ALGOS_DIRECTORY / filename, TOOLS_DIRECTORY / filename, Path(name)):
        if path.is_file():
            return path.resolve()
    sys.exit(f"no script {name!r}; specify a file, or a name such as td3")


def find_module_files(module_name: str, directory: Path) -> list[Path]:
    """Return the local files that importing the dotted module_name executes."""
    for root in (directory, Path.cwd(), ALGOS_DIRECTORY, TOOLS_DIRECTORY):
        candidates = []
        for part in module_name.removeprefix("noiserl.").split("."):
            candidates += [root / f"{part}.py", root / part / "__init__.py"]
            root /= part
        if module_files := [path for path in candidates if os.path.isfile(path)]:
            return module_files
    return []


def follow_imports(entry_points: list[Path], directory: Path) -> set[Path]:
    """Return entry_points and the local files that they import, recursively."""
    visited = set()
    pending = set(entry_points)
    while pending:
        path = pending.pop()
        visited.add(path)
        for node in ast.walk(ast.parse(path.read_bytes(), filename=path)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    pending.update(find_module_files(alias.name, directory))
            elif isinstance(node, ast.ImportFrom):
                package = path.parents[node.level - 1] if node.level else directory
                prefix = f"{node.module}." if node.module else ""
                for alias in node.names:
                    pending.update(find_module_files(prefix + alias.name, package))
        pending -= visited
    return visited


def find_referenced_files(value: str, directory: Path) -> set[Path]:
    """Return the file that a flag's value names, or the local source of a `module:id`."""
    if os.path.isfile(value):
        return {Path(value).resolve()}
    if ":" not in value:
        return set()
    return follow_imports(find_module_files(value.partition(":")[0], directory), directory)


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the contents of the files that exist. Their names and order have no effect."""
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths if path.exists())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12]
