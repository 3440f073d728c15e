"""The output appears whole or not at all, and the user's own files are never touched."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gguf2ir import OutputError
from gguf2ir.folder.manifest import MANIFEST_NAME, MODEL_NAME, read_stored, write_manifest
from gguf2ir.folder.staging import staging_for
from tests.support.gguf_bytes import read_files, write_files

OLD = {MODEL_NAME: b"old graph", "openvino_model.bin": b"old weights", "templates/old.jinja": b"old"}
NEW = {MODEL_NAME: b"new graph", "openvino_model.bin": b"new weights", "extra/new.jinja": b"new"}
USERS = {"notes.txt": b"mine", "templates/mine.jinja": b"mine too"}

needs_links = pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege on Windows")


def publish(output, files, overwrite=False, keep=(), meanwhile=lambda: None):
    with staging_for(output, overwrite) as staging:
        staging.keep(keep)
        write_manifest(write_files(staging.folder, files), {})
        write_files(staging.scratch, {"temporary": b""})
        meanwhile()
        staging.publish()


def exported(folder):
    return {name: data for name, data in read_files(folder).items() if name != MANIFEST_NAME}


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out é 模型"


@pytest.fixture
def earlier(out):
    publish(out, OLD)
    return read_files(write_files(out, USERS))


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_output_remains(out, exists):
    if exists:
        out.mkdir()
    publish(out, NEW)
    assert exported(out) == NEW
    assert read_stored(out)["files"] == sorted([*NEW, MANIFEST_NAME])
    assert list(out.parent.iterdir()) == [out]


def test_work_happens_beside_an_output_that_is_not_there_yet(out):
    with staging_for(out, overwrite=False) as staging:
        assert staging.folder.is_relative_to(out.parent)
        assert staging.scratch.is_relative_to(out.parent)
        assert not out.exists()


def test_the_working_folder_stays_the_same_folder(out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    publish(".", NEW)
    assert exported(Path()) == NEW


def test_a_mount_point_holds_its_own_work(out, monkeypatch):
    out.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    beside = []
    publish(out, NEW, meanwhile=lambda: beside.extend(out.parent.iterdir()))
    assert beside == [out]
    assert exported(out) == NEW


@needs_links
def test_a_linked_output_stays_a_link(out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    publish(tmp_path / "link", NEW)
    assert (tmp_path / "link").is_symlink()
    assert exported(out) == NEW


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("a bug")])
def test_a_failure_leaves_nothing_not_even_parents(tmp_path, error):
    with pytest.raises(type(error)):
        publish(tmp_path / "a" / "b" / "out", NEW, meanwhile=raising(error))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "cause"), [("file", "is a file"), ("file/out", "Cannot write"), ("x" * 300, "Cannot write")]
)
def test_an_impossible_output(tmp_path, name, cause):
    write_files(tmp_path, {"file": b"mine"})
    with pytest.raises(OutputError, match=cause):
        publish(tmp_path / name, NEW, overwrite=True)
    assert read_files(tmp_path) == {"file": b"mine"}


def test_a_folder_that_is_not_empty_is_refused_before_any_work(out, earlier):
    with pytest.raises(OutputError, match="--overwrite"):
        publish(out, NEW, meanwhile=raising(AssertionError()))
    assert read_files(out) == earlier


def test_a_folder_that_is_filled_meanwhile_is_refused(out):
    with pytest.raises(OutputError, match="not empty"):
        publish(out, NEW, meanwhile=lambda: write_files(out, USERS))
    assert read_files(out) == USERS


def test_overwrite_replaces_the_export_and_nothing_else(out, earlier):
    publish(out, NEW, overwrite=True)
    assert exported(out) == NEW | USERS
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("after_an_export", [False, True])
def test_overwrite_never_replaces_a_users_file(out, after_an_export):
    if after_an_export:
        publish(out, OLD)
    before = read_files(write_files(out, {"extra/new.jinja": b"mine"}))
    with pytest.raises(OutputError, match="not written by an earlier export"):
        publish(out, NEW, overwrite=True)
    assert read_files(out) == before


def list_in_manifest(out, name):
    manifest = read_stored(out)
    (out / MANIFEST_NAME).write_text(json.dumps(manifest | {"files": [*manifest["files"], name]}))


def test_the_source_stays_even_if_the_manifest_lists_it(out, earlier):
    list_in_manifest(write_files(out, {"model.gguf": b"source"}), "model.gguf")
    publish(out, NEW, overwrite=True, keep=[out / "model.gguf"])
    assert exported(out) == NEW | USERS | {"model.gguf": b"source"}


@pytest.mark.parametrize("name", ["../outside", r"..\outside", "{outside}", "C:outside", "", 7])
def test_a_manifest_cannot_name_a_file_outside(out, earlier, name):
    outside = write_files(out.parent, {"outside": b"mine"}) / "outside"
    list_in_manifest(out, str(outside) if name == "{outside}" else name)
    with pytest.raises(OutputError, match="not a manifest that gguf2ir wrote"):
        publish(out, NEW, overwrite=True)
    assert outside.exists()


@needs_links
def test_nothing_is_removed_or_written_through_a_linked_subfolder(out, earlier, tmp_path):
    (out / "link").symlink_to(write_files(tmp_path / "elsewhere", {"file": b"mine"}))
    list_in_manifest(out, "link/file")
    publish(out, NEW, overwrite=True)
    with pytest.raises(OutputError):
        publish(out, {"link/added": b""}, overwrite=True)
    assert read_files(tmp_path / "elsewhere") == {"file": b"mine"}


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "Cannot read"), ("[]", "not a manifest"), ('{"format_version": 3}', "newer gguf2ir")]
)
def test_an_unreadable_manifest_stops_an_overwrite(out, earlier, text, cause):
    (out / MANIFEST_NAME).write_text(text)
    with pytest.raises(OutputError, match=cause):
        publish(out, NEW, overwrite=True)
    assert exported(out) == OLD | USERS


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_an_overwrite_that_fails_at_any_move_leaves_the_old_export(out, earlier, monkeypatch, error):
    rename = Path.rename
    for failing in range(len(OLD) + len(NEW) + 2):
        calls = itertools.count()
        monkeypatch.setattr(
            Path, "rename", lambda *paths, n=failing, c=calls: (raising(error) if next(c) == n else rename)(*paths)
        )
        with pytest.raises((OutputError, KeyboardInterrupt)):
            publish(out, NEW, overwrite=True)
        assert read_files(out) == earlier
        assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("refusals", [2, 1000], ids=["a virus scanner", "a program that has it loaded"])
def test_a_file_that_windows_holds_open(out, earlier, monkeypatch, refusals):
    rename, calls = Path.rename, itertools.count()

    def refuse_to_move_the_old_weights(source, target):
        if source == out / "openvino_model.bin" and next(calls) < refusals:
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", refuse_to_move_the_old_weights)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    if refusals < 1000:
        publish(out, NEW, overwrite=True)
        assert exported(out) == NEW | USERS
    else:
        with pytest.raises(OutputError, match="close any program"):
            publish(out, NEW, overwrite=True)
        assert read_files(out) == earlier


DIE_AT_A_MOVE = """
import itertools, os, pathlib, sys
from gguf2ir.folder.manifest import write_manifest
from gguf2ir.folder.staging import staging_for

rename, calls = pathlib.Path.rename, itertools.count()
pathlib.Path.rename = lambda *paths: os._exit(9) if next(calls) == int(sys.argv[2]) else rename(*paths)
with staging_for(sys.argv[1], overwrite=True) as staging:
    for name in ("openvino_model.xml", "openvino_model.bin"):
        (staging.folder / name).write_text("killed")
    write_manifest(staging.folder, {})
    staging.publish()
"""


@pytest.mark.parametrize("move", range(len(OLD) + 4))
def test_after_a_kill_at_any_move_no_mixture_loads_and_the_next_run_restores(out, earlier, move):
    assert subprocess.run([sys.executable, "-c", DIE_AT_A_MOVE, out, str(move)], check=False).returncode == 9
    assert read_files(out) == earlier or not (out / MODEL_NAME).exists()
    with pytest.raises(OutputError, match="not empty"):
        publish(out, NEW)
    assert read_files(out) == earlier
    assert list(out.parent.iterdir()) == [out]


def test_a_second_export_to_one_folder_is_refused_and_harms_nothing(out):
    def second():
        for _ in range(2):
            with pytest.raises(OutputError, match="Another export"):
                publish(out, OLD, overwrite=True)

    publish(out, NEW, meanwhile=second)
    assert exported(out) == NEW


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), RuntimeError("basic_ios::clear")])
def test_a_disk_that_fills_up(out, earlier, monkeypatch, error):
    usage = shutil.disk_usage(out)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    with pytest.raises(OutputError, match="make room"):
        publish(out, NEW, overwrite=True, meanwhile=raising(error))
    assert read_files(out) == earlier
    assert list(out.parent.iterdir()) == [out]


def refusing(monkeypatch, owner, name, is_refused, error=PermissionError, number=errno.EACCES):
    """Makes the function fail for some paths, as Windows would."""
    function = getattr(owner, name)

    def guarded(path, *arguments, **options):
        if is_refused(Path(path)):
            raise error(number, os.strerror(number), os.fspath(path))
        return function(path, *arguments, **options)

    monkeypatch.setattr(owner, name, guarded)
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_no_file_is_made_beside_the_output_as_the_root_of_a_windows_drive_takes_only_folders(out):
    with staging_for(out, overwrite=False):
        assert [path.is_dir() for path in out.parent.iterdir()] == [True]


def test_a_parent_that_only_seems_writable(out, earlier, monkeypatch):
    refusing(monkeypatch, Path, "mkdir", lambda path: path.parent == out.parent and not path.exists())
    publish(out, NEW, overwrite=True)
    assert exported(out) == NEW | USERS
    with pytest.raises(OutputError, match="a folder that you may write to"):
        publish(out.with_name("other"), NEW)


def test_a_path_too_long_for_windows_is_refused_before_any_work(tmp_path, monkeypatch):
    refusing(monkeypatch, Path, "touch", lambda path: len(str(path)) >= 260, FileNotFoundError, errno.ENOENT)
    monkeypatch.setattr("gguf2ir.folder.staging.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(OutputError, match="enable long paths"):
        publish(tmp_path / ("x" * (200 - len(str(tmp_path)))), NEW, meanwhile=raising(AssertionError()))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "nt", reason="Only Windows locks a file that is open")
def test_an_open_file_is_noticed_before_any_work(out, earlier):
    held, refusal = out / "openvino_model.bin", pytest.raises(OutputError, match="close any program")
    with held.open("rb"), refusal, staging_for(out, overwrite=True) as staging:
        staging.require_names(NEW)
    assert read_files(out) == earlier


def test_work_files_that_are_held_for_a_moment_or_read_only_are_removed(out, earlier, monkeypatch):
    calls = itertools.count()
    (out / "openvino_model.bin").chmod(stat.S_IRUSR)
    refusing(monkeypatch, shutil, "rmtree", lambda path: next(calls) < 2)
    publish(out, NEW, overwrite=True)
    assert list(out.parent.iterdir()) == [out]


def test_old_weights_that_could_be_moved_but_not_removed_never_come_back(out, earlier, monkeypatch):
    with monkeypatch.context() as mapped:
        refusing(mapped, shutil, "rmtree", lambda path: path.name == "old")
        publish(out, NEW, overwrite=True)
        with pytest.raises(OutputError, match="close any program"):
            publish(out, OLD, overwrite=True)
    assert exported(out) == NEW | USERS
    publish(out, OLD, overwrite=True)
    assert list(out.parent.iterdir()) == [out]
