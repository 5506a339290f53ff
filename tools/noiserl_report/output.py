"""Write a report's files without overwriting one that the user wrote or edited."""

import hashlib
from pathlib import Path

CHECKSUMS_NAME = ".report.sha256"  # lists the files of the last report, as sha256sum does


def format_checksum(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"


def find_unedited_files(directory: Path) -> list[Path]:
    checksums_path = directory / CHECKSUMS_NAME
    checksums = checksums_path.read_text() if checksums_path.exists() else ""
    paths = [path for path in directory.glob("report[.-]*") if path.is_file()]
    return [path for path in paths if format_checksum(path) in checksums]


def write_report_files(directory: Path, text: str, files: dict[str, bytes]) -> list[Path]:
    """Replace the last report by files and by text, which links them. Return their paths."""
    unedited_paths = find_unedited_files(directory)
    has_edited_text = any(path not in unedited_paths for path in directory.glob("report*.md"))
    stems = {Path(name).stem for name in files}
    for path in unedited_paths:
        # An edited text may link a figure that the new report lacks.
        if path.name.partition(".")[0] in stems or not has_edited_text:
            path.unlink()
    paths = []
    for name in [*files, "report.md"]:
        path = directory / name
        number = 1
        while path.exists():
            number += 1
            path = (directory / name).with_suffix(f".{number}{path.suffix}")
        if number > 1:
            print(f"kept {directory / name}, which may have your edits; wrote {path.name}")
            text = text.replace(f"]({name})", f"]({path.name})")
        path.write_bytes(files[name] if name in files else text.encode())
        paths.append(path)
    (directory / CHECKSUMS_NAME).write_text("".join(map(format_checksum, paths)))
    return paths
