"""Finding and deleting the saves in a checkpoint directory, which may also hold a user's files."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

PREFIX = "langevin_jax_"
_ENTRY_NAMES = ("arrays", "_CHECKPOINT_METADATA", "commit_success.txt", "manifest")
"""What a save consists of. The manifest identifies it, so it is deleted last."""


class SaveDirectory(NamedTuple):
    """`has_manifest` is false if the manifest is corrupt. Such a save is never deleted."""

    serial: int
    path: Path
    has_manifest: bool


def list_saves(directory: Path) -> list[SaveDirectory]:
    """The saves that this library wrote there, oldest first."""
    saves = []
    for path in directory.iterdir() if directory.is_dir() else ():
        match = re.fullmatch(PREFIX + r"([1-9][0-9]*)", path.name)
        if match is None or Path(str(path)).is_symlink() or not (path / "manifest").is_dir():
            continue
        serial, manifest = int(match[1]), _read_manifest(path)
        if manifest is None:
            if (path / "arrays" / "_METADATA").exists():
                saves.append(SaveDirectory(serial, path, False))
        # A user's copy of a save has another serial number in its name. Format 1 stores none.
        elif manifest.get("serial", serial) == serial:
            saves.append(SaveDirectory(serial, path, True))
    return sorted(saves)


def choose_next_save(directory: Path, saves: list[SaveDirectory]) -> SaveDirectory:
    """The first unused name after those of `saves`."""
    serial = saves[-1].serial + 1 if saves else 1
    while (path := directory / f"{PREFIX}{serial}").exists():
        serial += 1
    return SaveDirectory(serial, path, False)


def delete_save(save: SaveDirectory) -> None:
    """Delete the save's own entries, and its directory if a user has added nothing to it."""
    if not save.has_manifest:
        return
    for name in _ENTRY_NAMES:
        entry: Any = save.path / name
        if entry.is_dir():
            entry.rmtree()
        else:
            entry.unlink(missing_ok=True)
    if save.path.exists() and not any(save.path.iterdir()):
        save.path.rmdir()


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((path / "manifest" / "metadata").read_text())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None
    is_manifest = isinstance(manifest, dict) and {"format", "arrays", "checksum"} <= manifest.keys()
    return manifest if is_manifest else None
