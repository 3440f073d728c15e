"""Files, split files and folders on this machine."""

import os
import re
import subprocess

import numpy as np
import pytest

from gguf2ir import OptionError, SourceError
from gguf2ir.source import find_files, resolve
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


def tensors_named(*names, shape=(2,)):
    return {name: np.ones(shape, np.float32) for name in names}


MTP_HEAD = gguf_bytes(
    {"general.architecture": "qwen35"}, tensors_named("token_embd.weight", "blk.32.nextn.eh_proj.weight")
)
OTHER_KINDS = {
    "projector": PROJECTOR,
    "--imatrix": IMATRIX,
    "LoRA adapter": LORA,
    "image or video generator": gguf_bytes({"general.architecture": "flux"}),
    "video generator": gguf_bytes({"general.architecture": "wan"}, tensors_named("patch", shape=(1,) * 5)),
    "ComfyUI or stable-diffusion.cpp": gguf_bytes({}, tensors_named("model.diffusion_model.out.0.weight")),
    "program other than llama.cpp": gguf_bytes({}, tensors_named("w" * 90)),
    "draft head.*MTP": MTP_HEAD,
    "draft head.*eagle3": gguf_bytes({"general.architecture": "eagle3"}),
    "draft head.*dflash": gguf_bytes({"general.architecture": "dflash"}),
    "draft head.*gemma4-assistant": gguf_bytes({"general.architecture": "gemma4-assistant"}),
    "vocoder": gguf_bytes({"general.architecture": "wavtokenizer-dec"}),
}


@pytest.mark.parametrize("cause", OTHER_KINDS)
def test_another_kind_of_gguf_is_named_and_passed_over_in_a_folder(tmp_path, cause):
    write_files(tmp_path, {"other.gguf": OTHER_KINDS[cause], "model.gguf": MODEL})
    with pytest.raises(SourceError, match=cause) as refusal:
        resolve(tmp_path / "other.gguf")
    assert not re.search("upgrade|again", str(refusal.value))
    assert resolve(tmp_path).paths == (tmp_path / "model.gguf",)


def test_a_model_that_has_its_mtp_head_is_a_model(tmp_path):
    data = gguf_bytes(LLAMA, tensors_named("blk.0.attn_q.weight", "blk.1.nextn.eh_proj.weight"))
    assert len(resolve(write_files(tmp_path, {"m-mtp-Q4_0.gguf": data})).tensors) == 2


@pytest.mark.parametrize("given", [0, 1, None])
@pytest.mark.parametrize("endings", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_the_command_for_a_file_cut_by_bytes_joins_it(tmp_path, endings, given):
    names = [f"my model.gguf{ending}" for ending in endings]
    write_files(tmp_path, dict(zip(names, (MODEL[:-20], MODEL[-20:]), strict=True)))
    with pytest.raises(SourceError, match="cut by bytes") as refusal:
        resolve(tmp_path if given is None else tmp_path / names[given])
    subprocess.run(str(refusal.value).split("`")[1], shell=True, cwd=tmp_path, check=True)
    assert resolve(tmp_path).paths[0].read_bytes() == MODEL


@pytest.mark.parametrize(
    ("given", "kind", "expected"),
    [
        ("gemma-4b-Q4_0.gguf", "projector", ["mmproj-gemma-4b-f16.gguf", "gemma-4b.mmproj-Q8_0.gguf", "eyes.gguf"]),
        ("gemma-12b-Q4_0.gguf", "projector", ["mmproj-gemma-12b-f32.gguf", "eyes.gguf"]),
        ("Q8_0/gemma-12b-Q8_0.gguf", "projector", ["mmproj-gemma-12b-f32.gguf", "eyes.gguf"]),
        ("other/gemma-12b-Q8_0.gguf", "projector", []),
        ("gemma-4b-Q4_0.gguf", "imatrix", ["gemma-4b.imatrix"]),
        ("gemma-12b-Q4_0.gguf", "imatrix", []),
    ],
)
def test_the_files_beside_a_model_come_best_first_without_those_of_other_models(tmp_path, given, kind, expected):
    projectors = ["mmproj-gemma-4b-f16.gguf", "gemma-4b.mmproj-Q8_0.gguf", "mmproj-gemma-12b-f32.gguf", "eyes.gguf"]
    models = dict.fromkeys(["gemma-4b-Q4_0.gguf", "gemma-12b-Q4_0.gguf", given], MODEL)
    write_files(tmp_path, models | dict.fromkeys(projectors, PROJECTOR) | {"gemma-4b.imatrix": b"data"})
    found = resolve(tmp_path / given).companions(kind)
    assert [each.fetch() for each in found] == [tmp_path / name for name in expected]


@pytest.mark.parametrize("metadata", [{}, {"general.architecture": 7}])
def test_a_file_without_an_architecture_is_refused(tmp_path, metadata):
    with pytest.raises(SourceError, match="names no architecture"):
        resolve(write_files(tmp_path, {"file.gguf": gguf_bytes(metadata)}) / "file.gguf")


@pytest.mark.parametrize(
    "text",
    [
        "missing.gguf",
        "./a/b.gguf",
        "models/typo.gguf",
        "models/a/b.gguf",
        "models/typo",
        "modles/a",
        "other/b.gguf",
        r"C:\models\a.gguf",
        "a" * 5000,
    ],
)
def test_a_missing_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, hub, text):
    (tmp_path / "models" / "a").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SourceError, match="There is no file or folder"):
        resolve(text)
    with pytest.raises(OptionError, match="There is no folder"):
        find_files(text, ["tokenizer.json"], "--tokenizer")
    assert hub.requests == []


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
