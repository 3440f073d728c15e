"""Exports in Intel's NPU compiler."""

import json

import pytest

import gguf2ir
from tests.support.marks import thorough
from tests.support.tiny_models import write_tiny_model
from tools.npu_compiler import compile_for_npu, why_absent, windows_python

pytestmark = pytest.mark.skipif(bool(why_absent()), reason=str(why_absent()))


def exported(folder, kind, **options):
    source = write_tiny_model(folder / "model.gguf", kind, **options)
    return gguf2ir.export(source, folder / "out", device="NPU", quality="fast", verify=False).output


@pytest.mark.parametrize(
    ("kind", "platform", "prompt"),
    [
        ("gemma3", "5010", 1024),
        ("qwen3moe", "4000", 256),
        ("qwen35", "3720", 1024),
        ("granitehybrid", "4000", 1024),
        ("lfm2", "4000", 2048),
    ],
    ids=["windowed", "experts", "delta net", "Mamba 2", "convolution"],
)
def test_one_model_of_each_kind_compiles(tmp_path, kind, platform, prompt):
    # As in the published models. With the tiny one's 16 features, platform 3720 meets the fault in docs/devices.md.
    settings = {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]} if kind == "qwen35" else None
    assert compile_for_npu(exported(tmp_path, kind, settings=settings), platform, prompt).error == ""


@pytest.mark.thorough
def test_a_mixture_of_int4_and_int8_compiles(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "qwen3moe")
    (profile := tmp_path / "mixed.toml").write_text(
        'version = 1\nextends = "npu-int8"\n[[rule]]\nnames = ["token_embd.*", "output.*", "*.attn_q.*"]\n'
        'format = "int4"\ngroup_size = 128\n',
        encoding="utf-8",
    )
    folder = gguf2ir.export(source, tmp_path / "out", profile=profile, quality="fast").output
    assert compile_for_npu(folder, prompt=256).error == ""


def test_routed_experts_compile(tmp_path):
    compiled = compile_for_npu(exported(tmp_path, "gpt-oss", repeat=3), prompt=256)
    assert compiled.error == ""
    assert compiled.step
    assert not compiled.prefill  # which tells that the pipeline found the experts


def test_a_dense_model_compiles_each_layer_once_and_its_first_part_costs_less_than_two(tmp_path):
    compiled = compile_for_npu(exported(tmp_path, "llama", repeat=6))
    assert compiled.error == ""
    (first, _), (layer, repeats), _ = compiled.prefill
    assert repeats >= 11
    assert first < 2 * layer


@pytest.mark.parametrize(
    ("processor", "platform"), [thorough("Core Ultra 7 155H", "3720"), ("Core Ultra 7 258V", "4000")]
)
def test_the_command_writes_a_blob_for_a_named_processor(tmp_path, processor, platform):
    folder = exported(tmp_path, "llama")
    options = ("--platform", processor, "--json")
    done = windows_python("-m", "gguf2ir", "compile", folder, *options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["platform"] == platform
    assert b"\x7fELF" in (folder / f"npu-{platform}-1024.blob").read_bytes()  # the NPU's programs are ELF files
