"""Build an export beside its destination, and let it appear only when it is whole."""

import errno
import gc
import os
import shutil
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from gguf2ir.errors import Aside, Gguf2irError, OutputError
from gguf2ir.folder.exchange import Exchange
from gguf2ir.folder.held_files import remove_patiently, rename_patiently, require_movable
from gguf2ir.folder.kept import KeptWork
from gguf2ir.folder.manifest import MAIN_MODEL_NAMES, MANIFEST_NAME, list_files, read_stored
from gguf2ir.folder.scratch import Scratch
from gguf2ir.system.arguments import user_path

_WORK_SUFFIX, _LOCK_NAME = ".gguf2ir-work", "lock"
_LONGEST_NAME = 48  # of those that every export may write, with their subfolders
_WINDOWS_LONG_PATH = 248  # From here on a folder's path is too long, unless long paths are enabled; a file's from 260.
_NEARLY_FULL = 2**20


class Staging(Scratch):
    """`folder` becomes the output on `publish`. `scratch` is for files that do not."""

    def __init__(self, output: Path, work: Path, overwrite: bool) -> None:
        super().__init__(work / "scratch", output)
        self._work, self._overwrite = work, overwrite
        self._exchange = Exchange(output, work)
        self.folder = self._exchange.incoming
        self.kept = KeptWork(work / "kept", self.folder)

    def prepare(self) -> None:
        self._exchange.undo()
        self.kept.settle()
        for path in self._leftovers():  # One that stayed would pass for a file of the export that is replaced.
            remove_patiently(path)
        if not self._overwrite:
            self._require_empty()
        self.earlier_files()
        self.folder.mkdir(parents=True)
        self.scratch.mkdir()
        (probe := self.folder / ("x" * _LONGEST_NAME)).touch()  # Better to fail now than after an hour.
        remove_patiently(probe)

    def earlier_manifest(self) -> dict[str, Any]:
        """As it is stored. Empty if the output holds no export."""
        return read_stored(self.output) if os.path.lexists(self.output / MANIFEST_NAME) else {}

    def holds_model(self) -> bool:
        return any(name in MAIN_MODEL_NAMES for name in self.earlier_files())

    def require_names(self, names: Iterable[str]) -> None:
        """Refuse if one of the user's own files has one of these names, or a program holds an earlier export's."""
        earlier = set(self.earlier_files())
        for name in names:
            if name in earlier:
                require_movable(self.output / name)
            elif os.path.lexists(self.output / name) or not self._is_inside(name):
                raise OutputError(
                    f"{self.output / name} was not written by an earlier export, so it will not be replaced; "
                    "move it away, or choose another folder."
                )

    def publish(self) -> None:
        if self.output.exists():
            if not self._overwrite:
                self._require_empty()
            self.require_names(list_files(self.folder))
            self._exchange.run(self.earlier_files())
        else:
            rename_patiently(self.folder, self.output)
        if self.kept.is_spent:
            self.kept.discard()

    def clear(self) -> None:
        """Remove what this run has left, but for finished work. An export that was being replaced goes back first."""
        self._exchange.undo()
        self.kept.settle()
        for path in self._leftovers():
            with suppress(OSError):  # The next export to this folder tries again.
                remove_patiently(path)

    def _leftovers(self) -> list[Path]:
        return [path for path in self._work.glob("*") if path.name != _LOCK_NAME and path != self.kept.folder]

    def _require_empty(self) -> None:
        if self.output.exists() and any(path.name != _WORK_SUFFIX for path in self.output.iterdir()):
            raise OutputError(
                f"{self.output} is not empty; choose a new folder, or add --overwrite, which replaces an earlier "
                "export and leaves other files alone."
            )

    def earlier_files(self) -> list[str]:
        return [
            name
            for name in dict.fromkeys(self.earlier_manifest().get("files", ()))
            if self._is_inside(name) and (self.output / name).is_file() and self.output / name not in self._kept
        ]

    def _is_inside(self, name: str) -> bool:
        """False where a linked subfolder leads elsewhere."""
        return (self.output / name).parent.resolve().is_relative_to(self.output)


@contextmanager
def staging_for(output: str | os.PathLike[str], overwrite: bool) -> Iterator[Staging]:
    """Take the output for this export alone. On leaving, only what was published or finished remains."""
    if not os.fspath(output).strip():
        raise OutputError("The output's name is empty; give a folder.")
    target = Path(os.path.realpath(user_path(output)))
    with ExitStack() as stack:
        outermost = stack.enter_context(ExitStack())
        stack.enter_context(_write_failures_explained(target))
        with suppress(FileNotFoundError):
            target.stat()  # raises for a loop of links, which `exists` takes for a missing file
        if target.exists() and not target.is_dir():
            raise OutputError(f"{target} is a file; give a folder for the output.")
        stack.enter_context(_parents_made(target))
        work = stack.enter_context(_work_folder(target))
        stack.enter_context(_locked(work / _LOCK_NAME, target))
        staging = Staging(target, work, overwrite)
        outermost.enter_context(_kept_work_announced(staging.kept))
        stack.callback(staging.clear)
        staging.prepare()
        stack.enter_context(_full_disk_noticed(staging.folder))
        try:
            yield staging
        except BaseException as error:
            if sys.platform == "win32":
                _release_locals(error)
            raise


@contextmanager
def _kept_work_announced(kept: KeptWork) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if kept.size():
            error.add_note(Aside(f"{kept.description()}. Export again to go on from there, or delete that folder."))
        raise


def _release_locals(error: BaseException | None) -> None:
    """A traceback keeps alive what has mapped the new files, such as a tokenizer, and Windows cannot remove those."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


@contextmanager
def _write_failures_explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "make room, or choose another disk"
        elif isinstance(error, PermissionError):
            advice = "close any program that has the model loaded, or choose a folder that you may write to"
        elif _is_path_too_long(error):
            advice = "the path is too long, so choose a shorter one, or on Windows enable long paths"
        else:
            advice = "choose another place"
        raise OutputError(f"Cannot write {output}: {error.strerror or error}; {advice}.") from error


def _is_path_too_long(error: OSError) -> bool:
    """Windows reports such a path as not found."""
    is_long = len(str(error.filename)) >= _WINDOWS_LONG_PATH
    return error.errno == errno.ENAMETOOLONG or (sys.platform == "win32" and error.errno == errno.ENOENT and is_long)


@contextmanager
def _full_disk_noticed(folder: Path) -> Iterator[None]:
    """OpenVINO and the tokenizers library report a full disk in their own ways, with no error number."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Gguf2irError | OSError) or shutil.disk_usage(folder.parent).free > _NEARLY_FULL:
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


@contextmanager
def _parents_made(path: Path) -> Iterator[None]:
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in missing:
            with suppress(OSError):  # It holds the export.
                parent.rmdir()


@contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """It is all that is made beside the output, since a Windows user may make folders in C:\\ but no files."""
    work = output / _WORK_SUFFIX
    if not (output.exists() and os.path.ismount(output)):  # A rename works only within one file system.
        try:  # On Windows, `os.access` calls every folder writable.
            (beside := output.parent / f".{output.name}{_WORK_SUFFIX}").mkdir(exist_ok=True)
            work = beside
        except OSError:
            if not output.exists():
                raise
    work.mkdir(exist_ok=True)
    try:
        yield work
    finally:
        with suppress(OSError):  # It is another export's, or holds what could not be removed.
            work.rmdir()


@contextmanager
def _locked(path: Path, output: Path) -> Iterator[None]:
    """The system drops the lock of a process that is killed."""
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OutputError(f"Another export is writing to {output}; wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Where Windows objects, filelock removes the file on release.
            path.unlink()
        lock.release()
