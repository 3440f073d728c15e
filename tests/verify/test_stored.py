"""llama.cpp with the export's own weights gives the export's logits, however those are laid out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.runtime.export import Export
from gguf2ir.source import open_gguf
from gguf2ir.verification import report, runners, stored
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.reference import Reference
from gguf2ir.weights.plan import describe_rows, parse_rows
from tests.lower.harness import tokens
from tests.support.tiny_models import write_tiny_model
from tests.verify.faults import edit_model
from tests.weights.test_lora import pairs, write_adapter

pytestmark = pytest.mark.usefixtures("in_process")
ZERO_POINT_A_ROW = 'version = 1\ndevice = "CPU"\n[[rule]]\nformat = "int4"\ngroup_size = "row"\nsymmetric = false\n'


@given(st.lists(st.integers(0, 12), min_size=1).map(tuple))
def test_any_order_of_rows_reads_back(order):
    assert tuple(row for each in parse_rows(describe_rows(order)) for row in each) == order


def test_half_split_rows_are_two_ranges():
    assert describe_rows((0, 2, 4, 1, 3, 5)) == "0:5:2 1:6:2"


# llama has rows reordered, gpt-oss two stacks interleaved, and deepseek2 a matrix for each head.
@pytest.mark.parametrize(
    ("kind", "profile"), [("llama", None), ("phi3", "npu"), ("gpt-oss", "gpu"), ("deepseek2", "npu-fp16")]
)
def test_llama_cpp_with_the_same_weights_has_the_exports_logits(tmp_path, kind, profile):
    source, own_profile = write_tiny_model(tmp_path / "tiny.gguf", kind, "Q4_K_M"), tmp_path / "own.toml"
    own_profile.write_text(ZERO_POINT_A_ROW)
    folder = gguf2ir.export(
        source, tmp_path / "out", profile=profile or own_profile, quality="fast", verify=False
    ).output
    export = Export.open(folder)
    passage = Passage((tokens(16),), 16)
    [logits] = runners.outputs(export, Backend.plain(export), [passage])
    with open_gguf(source) as model, LlamaProcess(model.paths) as llama:
        reference = Reference(model, llama, export)
        assert reference.compare(passage, logits).errors.min() > 1e-3
        assert reference.same_weights.compare(passage, logits).errors.max() < 1e-5


@pytest.mark.parametrize(
    ("kind", "file_type"), [("llama", "Q4_K_M"), ("deepseek2", "Q2_K"), ("qwen3moe", "Q5_1"), ("phi3", "IQ4_NL")]
)
def test_exact_layouts_read_back_as_the_sources_rows(tmp_path, monkeypatch, kind, file_type):
    source = write_tiny_model(tmp_path / "tiny.gguf", kind, file_type)
    folder = gguf2ir.export(source, tmp_path / "out", verify=False).output
    monkeypatch.setattr(stored, "_TIMES_THE_ROUNDING", 0)
    monkeypatch.setattr(stored, "_SHARE_OF_SIZE", 1e-5)
    with open_gguf(source) as model:
        assert stored.mismatched_tensors(model, Export.open(folder)) == []


def test_a_merged_adapter_is_not_applied_twice(tiny_gguf, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf", pairs(tiny_gguf))
    folder = gguf2ir.export(
        tiny_gguf, tmp_path / "out", profile="npu", quality="fast", lora=adapter, verify=False
    ).output
    result = gguf2ir.verify(tiny_gguf, folder, device="CPU", lora=adapter, tokens=64)
    assert result.runs[0]["same_weights"]["error"] < 0.003


def test_a_reworked_model_is_compared_with_the_source_alone(tiny_gguf, tmp_path):
    def forget_names(model):
        for number, node in enumerate(model.get_ordered_ops()):
            if node.get_type_name() == "Constant":
                node.set_friendly_name(f"constant {number}")

    folder = gguf2ir.export(tiny_gguf, tmp_path / "out", profile="npu", quality="fast", verify=False).output
    edit_model(folder, forget_names)
    result = gguf2ir.verify(tiny_gguf, folder, device="CPU", tokens=64)
    assert result.passed
    assert report.NO_SAME_WEIGHTS in result.notices
