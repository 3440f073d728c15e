"""Rename and remove files that another program may hold, which Windows refuses.

Virus scanners and indexers open every new file for a moment, and a killed process takes one to unmap its files.
"""

import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PAUSES = (0.05, 0.2, 0.5, 1, 2)  # seconds


def rename_patiently(source: Path, target: Path) -> None:
    _patiently(lambda: source.rename(target))


def replace_patiently(source: Path, target: Path) -> None:
    _patiently(lambda: source.replace(target))


def require_movable(path: Path) -> None:
    """A rename to the same name changes nothing, and fails where any other would."""
    _patiently(lambda: os.rename(path, path))  # noqa: PTH104


def remove_patiently(path: Path) -> None:
    _patiently(lambda: _remove(path))


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    except PermissionError:
        for each in path.rglob("*"):  # Windows does not remove a file that is marked read-only either.
            if not each.is_symlink():
                each.chmod(each.stat().st_mode | stat.S_IWUSR)
        raise


def _patiently(action: Callable[[], object]) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()
