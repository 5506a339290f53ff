"""Find and hash the files whose content determines the result of a run."""

import ast
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


def find_module_files(module_name: str, directory: Path) -> list[Path]:
    """Return the files under directory that importing the dotted module_name executes."""
    candidates = []
    for part in module_name.split("."):
        candidates.append(directory / f"{part}.py")
        directory = directory / part
        candidates.append(directory / "__init__.py")
    return [path for path in candidates if os.path.isfile(path)]


def find_imported_files(path: Path, directory: Path) -> list[Path]:
    """Return the files under directory that the import statements in path name."""
    imported_files = []
    for node in ast.walk(ast.parse(path.read_bytes(), filename=path)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                imported_files += find_module_files(alias.name, directory)
        elif isinstance(node, ast.ImportFrom):
            package = path.parents[node.level - 1] if node.level else directory
            prefix = f"{node.module}." if node.module else ""
            for alias in node.names:
                imported_files += find_module_files(prefix + alias.name, package)
    return imported_files


def follow_imports(entry_points: list[Path], directory: Path) -> set[Path]:
    """Return entry_points and the files under directory that they import, recursively."""
    visited = set()
    pending = list(entry_points)
    while pending:
        path = pending.pop()
        if path not in visited:
            visited.add(path)
            pending += find_imported_files(path, directory)
    return visited


def find_referenced_files(value: str) -> set[Path]:
    """Return the file that a flag's value names, or the local source of a `module:id`."""
    if os.path.isfile(value):
        return {Path(value).resolve()}
    module_name, separator, _ = value.partition(":")
    if not separator:
        return set()
    return follow_imports(find_module_files(module_name, Path.cwd()), Path.cwd())


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the contents of the files. Their names and order have no effect."""
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12]
