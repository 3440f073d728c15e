"""The closing check of an export for the NPU."""

import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.lower.tensors import ints
from tests.conformance import zoo
from tests.lower.harness import Pair, tokens
from tests.support.command import succeed
from tests.support.deep_models import write_deep_model
from tests.support.marks import thorough
from tests.support.tiny_models import write_tiny_model


def test_the_summary_states_the_prompt_limit_and_how_to_compile_once(tiny_gguf, tmp_path):
    """It needs no properties, although its attention does not repeat often enough for the pipeline."""
    result = succeed("export", tiny_gguf, tmp_path, "-d", "NPU", "--context-length", "4096")
    assert "Trying the NPU pipeline" in result.stderr
    assert "1,024 tokens" in result.stdout
    details = succeed("inspect", tmp_path).stdout
    for part in ("MAX_PROMPT_LEN", "CACHE_DIR", "gguf2ir compile", '"NPU").generate'):
        assert part in details


def test_a_model_that_is_wrong_without_properties_is_refused(tiny_gguf, tmp_path, monkeypatch):
    """With attention that does not repeat left for the pipeline to recognise, chunks go wrong."""
    monkeypatch.setattr("gguf2ir.lower.npu.parts.REPEATS", 1)
    with pytest.raises(gguf2ir.UnsupportedModelError, match="NPU pipeline changes its logits"):
        gguf2ir.export(tiny_gguf, tmp_path, device="NPU", quality="fast")


def test_the_properties_that_it_finds_reach_the_summary_and_chat(tmp_path, monkeypatch):
    """Spelled plainly, this model raises without them, for prompts in chunks."""
    monkeypatch.setattr("gguf2ir.verification.npu.set_unusual_ops_apart", lambda xml: False)
    source = zoo.build(zoo.load_skeletons()["limite-dense"], tmp_path / "model.gguf")
    summary = succeed("export", source, tmp_path / "out", "-d", "NPU", "--quality", "fast").stdout
    assert '"NPU", NPUW_LLM_PREFILL_ATTENTION_HINT="STATIC").generate' in summary
    properties = ("NPUW_DEVICES=CPU", "MAX_PROMPT_LEN=2048", f"CACHE_DIR={tmp_path / 'cache'}")
    options = [part for each in properties for part in ("--property", each)]
    chat = ("chat", tmp_path / "out", "--prompt", "Hello", "--max-new-tokens", "3")
    chat += ("--property", "INFERENCE_PRECISION_HINT=f32")
    assert succeed(*chat, *options).stdout == succeed(*chat, "--device", "CPU").stdout


@pytest.mark.parametrize("name", [thorough("limite-dense"), "hrm_text-dense", "hy_v4-moe", thorough("kimi-k31-moe")])
def test_like_blocks_with_other_connections_need_no_properties(tmp_path, name):
    source = zoo.build(zoo.load_skeletons()[name], tmp_path / "model.gguf")
    backend = gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast").backends["npu"]
    assert (backend["supported"], backend["properties"]) == (True, {})


@pytest.mark.parametrize(
    "name",
    [
        thorough("gpt-oss"),  # With this many choices, f16 tips near ties between experts, which is no fault.
        thorough("gemma3n"),  # Its joined rows are spelled for the compiler,
        "gemma4",  # and so are the norms of its large heads.
    ],
)
def test_a_model_at_its_real_depth_needs_no_properties(tmp_path, name):
    source = write_deep_model(tmp_path / "model.gguf", name)
    result = gguf2ir.export(source, tmp_path / "out", profile="npu-int8", quality="fast")
    assert result.backends["npu"]["properties"] == {}


@pytest.mark.parametrize("kind", ["gemma3", "gpt-oss"])
def test_a_graph_that_is_right_but_for_the_npu_pipeline_is_refused(tmp_path, monkeypatch, kind):
    """A window that is measured in slots is right on the CPU, and wrong where padding follows the past."""
    in_slots = property(lambda inputs: opset.add(inputs.slots, ints([[1]])))
    monkeypatch.setattr("gguf2ir.lower.inputs.Inputs.tokens_so_far", in_slots)
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"NPU pipeline changes its logits .* --device GPU"):
        gguf2ir.export(write_tiny_model(tmp_path / "model.gguf", kind), tmp_path / "out", device="NPU", quality="fast")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["jamba-dense", "kimi-linear-moe", "inkling2-moe"])
def test_what_the_compiler_would_unroll_token_by_token_is_respelled_and_agrees(tmp_path, name):
    source = zoo.build(zoo.load_skeletons()[name], tmp_path / "model.gguf")
    result = gguf2ir.export(source, tmp_path / "out", device="NPU", profile="cpu", quality="fast", verify=False)
    assert result.backends["npu"]["properties"] == {}
    pair = Pair(source, result.output, None, [])
    assert pair.regrets(pair.pipeline("npu", MAX_PROMPT_LEN=192), tokens(150), tokens(40)).max() < 0.05
