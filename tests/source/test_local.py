"""Files, split files and folders on this machine."""

import os

import numpy as np
import pytest

from gguf2ir import OptionError, SourceError
from gguf2ir.source import resolve
from tests.support.gguf_bytes import LLAMA, gguf_bytes, split_files, write_files

MODEL = gguf_bytes()
PROJECTOR = gguf_bytes({"general.architecture": "clip"})
IMATRIX = gguf_bytes({"general.type": "imatrix"})
LORA = gguf_bytes(LLAMA | {"general.type": "adapter", "adapter.type": "lora"})
TENSORS = {f"tensor{number}": np.full(3, number, np.float32) for number in range(5)}
PARTS = split_files("model", LLAMA, TENSORS, 3)
FIRST, SECOND, THIRD = PARTS

needs_links = pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege on Windows")


@pytest.mark.parametrize("name", ["my model é 模型.gguf", "sha256-0123abcd", "MODEL.GGUF", "~old.gguf"])
def test_any_name_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(write_files(tmp_path, {name: MODEL}))
    assert resolve(name).paths == (tmp_path / name,)


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(write_files(tmp_path, {"model.gguf": MODEL})))
    assert resolve("~/model.gguf").paths == (tmp_path / "model.gguf",)


@pytest.mark.parametrize(("data", "cause"), [(PROJECTOR, "projector"), (IMATRIX, "--imatrix"), (LORA, "LoRA adapter")])
def test_a_companion_file_is_not_a_model(tmp_path, data, cause):
    with pytest.raises(SourceError, match=cause):
        resolve(write_files(tmp_path, {"file.gguf": data}) / "file.gguf")


@pytest.mark.parametrize("metadata", [{}, {"general.architecture": 7}])
def test_a_file_without_an_architecture_is_refused(tmp_path, metadata):
    with pytest.raises(SourceError, match="names no architecture"):
        resolve(write_files(tmp_path, {"file.gguf": gguf_bytes(metadata)}) / "file.gguf")


@pytest.mark.parametrize("text", ["missing.gguf", "./a/b.gguf", "models/typo.gguf", r"C:\models\a.gguf", "a" * 5000])
def test_a_missing_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, hub, text):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SourceError, match="There is no file or folder"):
        resolve(text)


def test_a_revision_of_a_local_file_is_refused(tmp_path):
    with pytest.raises(OptionError, match="--revision"):
        resolve(write_files(tmp_path, {"model.gguf": MODEL}), revision="v1")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes in folders")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(SourceError, match="not an ordinary file"):
        resolve(tmp_path / "pipe.gguf")


@pytest.mark.parametrize("given", [*PARTS, "."])
def test_any_part_opens_the_whole_model(tmp_path, given):
    model = resolve(write_files(tmp_path, PARTS) / given)
    assert [path.name for path in model.paths] == list(PARTS)
    assert model.architecture == "llama"
    assert {name: model.tensor_bytes(name).tobytes() for name in model.tensors} == {
        name: values.tobytes() for name, values in TENSORS.items()
    }


@pytest.mark.parametrize("missing", [FIRST, THIRD])
@pytest.mark.parametrize("given", [SECOND, "."])
def test_a_missing_part_is_named(tmp_path, given, missing):
    (write_files(tmp_path, PARTS) / missing).unlink()
    with pytest.raises(SourceError, match=f"lacks {missing}"):
        resolve(tmp_path / given)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SECOND: PARTS[THIRD], THIRD: PARTS[SECOND]}, "not the part that its name says"),
        (
            {
                THIRD: split_files("model", LLAMA, dict(reversed(TENSORS.items())) | {"more": TENSORS["tensor0"]}, 3)[
                    THIRD
                ]
            },
            "one model",
        ),
        ({THIRD: PARTS[THIRD][:-30]}, f"{THIRD} is cut short"),
    ],
    ids=["swapped", "foreign", "cut"],
)
def test_parts_that_do_not_fit_are_refused(tmp_path, changes, cause):
    with pytest.raises(SourceError, match=cause):
        resolve(write_files(tmp_path, PARTS | changes) / FIRST)


def test_a_renamed_part_says_so(tmp_path):
    with pytest.raises(SourceError, match="part 2 of 3, but has been renamed"):
        resolve(write_files(tmp_path, {"model.gguf": PARTS[SECOND]}) / "model.gguf")


def test_a_merged_file_may_keep_a_part_name(tmp_path):
    write_files(tmp_path, {FIRST: gguf_bytes(LLAMA | {"split.count": np.uint16(0)})})
    assert len(resolve(tmp_path / FIRST).paths) == 1


@needs_links
@pytest.mark.parametrize("link", ["current.gguf", SECOND])
def test_parts_are_found_through_a_link(tmp_path, link):
    (tmp_path / link).symlink_to(write_files(tmp_path / "store", PARTS) / SECOND)
    assert len(resolve(tmp_path / link).tensors) == len(TENSORS)


@needs_links
def test_a_dangling_link_is_a_missing_file(tmp_path):
    (tmp_path / "model.gguf").symlink_to(tmp_path / "gone")
    with pytest.raises(SourceError, match="Cannot read"):
        resolve(tmp_path / "model.gguf")


@pytest.mark.parametrize("inner", ["", "publisher/repository/"])
def test_a_folder_gives_its_model_whatever_the_other_files_are_called(tmp_path, inner):
    files = {"a.gguf": PROJECTOR, "b.gguf": IMATRIX, "c.gguf": LORA, "._imatrix.gguf": b"junk", "imatrix.GGUF": MODEL}
    write_files(tmp_path / inner, files | {"README.md": b"text"})
    assert resolve(tmp_path).paths == (tmp_path / inner / "imatrix.GGUF",)


def test_a_folder_with_several_models_lists_them_with_sizes(tmp_path):
    with pytest.raises(SourceError) as refusal:
        resolve(write_files(tmp_path, PARTS | {"whole.gguf": MODEL, "mmproj.gguf": PROJECTOR}))
    assert [line.split(maxsplit=2) for line in str(refusal.value).splitlines()[:-1]] == [
        [str(len(MODEL)), "bytes", str(tmp_path / "whole.gguf")],
        [str(sum(map(len, PARTS.values()))), "bytes", str(tmp_path / FIRST)],
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no readable .gguf file"),
        ({"mmproj.gguf": PROJECTOR}, "mmproj.gguf is a vision"),
        ({"model.safetensors": b""}, "safetensors"),
        ({"model.gguf": MODEL[:40]}, "cut short"),
    ],
)
def test_a_folder_without_a_sound_model_says_what_it_has(tmp_path, files, cause):
    with pytest.raises(SourceError, match=cause):
        resolve(write_files(tmp_path, files))
