"""A source that another program writes to while it is being exported."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gguf2ir
from gguf2ir.source import open_gguf
from tests.support.gguf_bytes import gguf_bytes
from tests.support.tiny_models import write_tiny_model

only_where_open_files_can_be_cut = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids it")
# In a process of its own, which a bus error would end.
CUT_DURING_EXPORT = """
import os, sys, gguf2ir
source, output, stage = sys.argv[1:]
try:
    gguf2ir.export(source, output, progress=lambda progress: stage in progress.stage and os.truncate(source, 8192))
except gguf2ir.SourceError as error:
    print(error)
"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def overwrite(source, other):
    with source.open("r+b") as file:
        file.write(other.read_bytes())


def rename_over(source, other):
    other.replace(source)


@pytest.fixture
def source(tiny_gguf, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(tiny_gguf.read_bytes())
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("change", [overwrite, pytest.param(rename_over, marks=only_where_open_files_can_be_cut)])
def test_a_change_fails_the_export_and_the_earlier_one_stays(source, tmp_path, change):
    pending = [write_tiny_model(tmp_path / "other.gguf", file_type="Q8_0", seed=1)]
    output = gguf2ir.export(source, tmp_path / "models" / "out", verify=False).output
    before = files_in(output.parent)

    def change_once(progress):
        if "weights" in progress.stage and pending:
            change(source, pending.pop())

    with pytest.raises(gguf2ir.SourceError, match=r"model\.gguf changed while it was being read"):
        gguf2ir.export(source, output, overwrite=True, verify=False, progress=change_once)
    assert files_in(output.parent) == before


@only_where_open_files_can_be_cut
@pytest.mark.parametrize("stage", ["Translating", "Comparing"])
def test_a_file_that_shrinks_under_either_process_is_named_as_the_cause(source, tmp_path, stage):
    run = subprocess.run(
        [sys.executable, "-c", CUT_DURING_EXPORT, source, tmp_path / "out", stage], capture_output=True, check=True
    )
    assert b"changed while it was being read" in run.stdout
    assert list(tmp_path.iterdir()) == [source]


@only_where_open_files_can_be_cut
def test_each_read_notices_a_change(source):
    model = open_gguf(source)
    os.truncate(source, 8192)
    with pytest.raises(gguf2ir.SourceError, match="changed"):
        model.tensor_bytes("output.weight")


@pytest.mark.parametrize("indices", [[], [7], [3, 4, 5], [5, 3, 3, 4], [599, 0, 300, 2, 301, 598]])
def test_rows_come_in_the_order_asked_for(tmp_path, indices):
    stack = np.arange(600 * 64, dtype="f4").reshape(2, 300, 64)
    (path := tmp_path / "stack.gguf").write_bytes(gguf_bytes({}, {"stack": stack}))
    with open_gguf(path) as model:
        rows = model.tensor_rows("stack", np.array(indices, int))
    np.testing.assert_array_equal(rows.view("f4"), stack.reshape(600, 64)[indices])
