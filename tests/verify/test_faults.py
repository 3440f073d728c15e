"""`verify` on exports with planted faults, and on the same ones without."""

import re
import shutil

import openvino as ov
import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.verification import runners
from tests.support.gguf_bytes import contents, edited
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model
from tests.verify import faults
from tests.weights.test_lora import pairs, write_adapter

pytestmark = pytest.mark.usefixtures("in_process")


def verified(source, profile="cpu", **options):
    folder = gguf2ir.export(
        source, source.with_name("out"), profile=profile, quality="fast", verify=False, overwrite=True
    ).output
    return gguf2ir.verify(source, folder, device="CPU", **{"tokens": 128} | options)


@pytest.mark.parametrize(
    ("kind", "file_type", "profile"),
    [("gpt-oss", "Q4_K_M", "cpu"), ("qwen35", "Q4_0", "gpu"), ("gemma2", "F16", "npu")],
)
def test_a_right_export_passes(tmp_path, kind, file_type, profile):
    result = verified(write_tiny_model(tmp_path / "tiny.gguf", kind, file_type), profile)
    assert result.problems == []
    assert (result.runs[0]["same_weights"] is None) == (profile == "cpu")
    assert ("pa" in [run["backend"] for run in result.runs]) == (kind == "gpt-oss")


@pytest.mark.parametrize("profile", ["cpu", "npu"])
def test_a_wrong_rotation_is_traced_to_its_layer(tmp_path, monkeypatch, profile):
    faults.plant(monkeypatch, faults.wrong_rotation, from_layer=1)
    result = verified(write_tiny_model(tmp_path / "tiny.gguf", "qwen3", "Q8_0"), profile, layers=True)
    # int4 costs this model more than the fault does.
    assert ("with the same weights" in result.problems[0]) == (profile == "npu")
    assert result.first_divergence.startswith("The two diverge before model.layers.1.self_attn.o_proj")


@pytest.mark.parametrize(("window", "profile"), [(300, "cpu"), (8, "npu")])
def test_a_dropped_window_is_caught_even_if_longer_than_the_text(tmp_path, monkeypatch, window, profile):
    source = write_tiny_model(tmp_path / "tiny.gguf", "gemma3", "Q4_K_M", settings={"attention.sliding_window": window})
    assert verified(source, profile).passed
    faults.plant(monkeypatch, faults.dropped_window)
    result = verified(source, profile)
    assert "past the attention window" in result.problems[0]
    assert not result.runs[0]["passed"]


def test_a_window_too_long_to_try_is_told(tmp_path):
    settings = {"attention.sliding_window": 4096, "context_length": 8192}
    result = verified(write_tiny_model(tmp_path / "tiny.gguf", "gemma3", settings=settings))
    assert any("4096 tokens was not tested" in notice and "--tokens 5120" in notice for notice in result.notices)


def test_a_window_that_only_paged_attention_drops(tmp_path):
    def hide_the_window(model):
        for node in model.get_ordered_ops():
            if node.get_type_name() == "Greater":
                same = opset.less(node.input_value(1), node.input_value(0))
                ov.utils.replace_node(node, opset.bitwise_and(same, same))

    source = write_tiny_model(tmp_path / "tiny.gguf", "gemma3")
    faults.edit_model(gguf2ir.export(source, tmp_path / "out", verify=False).output, hide_the_window)
    runs = gguf2ir.verify(source, tmp_path / "out", tokens=128).runs
    assert [(run["backend"], run["passed"]) for run in runs[:2]] == [("sdpa", True), ("pa", False)]


def test_a_fault_of_the_npu_pipeline_that_is_smaller_than_the_loss_of_int4(tiny_gguf, tmp_path, monkeypatch):
    folder, logits = (
        gguf2ir.export(tiny_gguf, tmp_path / "out", device="NPU", quality="fast").output,
        runners._static_logits,
    )
    monkeypatch.setattr(runners, "_static_logits", lambda *arguments: [1.05 * x for x in logits(*arguments)])
    result = gguf2ir.verify(tiny_gguf, folder, device="NPU.7", tokens=64)
    assert [(run["backend"], run["passed"]) for run in result.runs] == [("sdpa", True), ("pa", True), ("npu", False)]
    assert "with the same weights" in result.problems[0]


def test_another_models_weights(tiny_gguf, tmp_path):
    other = write_tiny_model(tmp_path / "other.gguf", file_type="Q8_0", seed=1)
    ours, theirs = (
        gguf2ir.export(x, tmp_path / x.stem, profile="npu", quality="fast", verify=False) for x in (tiny_gguf, other)
    )
    shutil.copy(theirs.output / "openvino_model.bin", ours.output)
    result = gguf2ir.verify(tiny_gguf, ours.output, device="CPU", tokens=64, layers=True)
    assert not any(run["passed"] for run in result.runs)
    assert result.first_divergence.endswith("it is the first.")


def test_a_pipeline_that_writes_other_tokens(tiny_gguf, tiny_export, monkeypatch):
    monkeypatch.setattr(runners, "written", lambda recipe, prompt, count, pixels: (prompt.rows[0][:count], 0))
    assert "which llama.cpp would not" in gguf2ir.verify(tiny_gguf, tiny_export, tokens=64).problems[0]


def test_other_token_ids_and_another_chat_template(tiny_gguf, folder, tmp_path):
    source, merges = tmp_path / "other.gguf", list(contents(tiny_gguf)[0]["tokenizer.ggml.merges"])
    source.write_bytes(edited(tiny_gguf, {"tokenizer.ggml.merges": merges[1:]}))
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant:", "assistant>"))
    ids, chat = gguf2ir.verify(source, folder, tokens=64).problems
    assert "its token ids differ" in ids
    assert "its chat prompt differs" in chat


def test_an_export_with_an_adapter_needs_it_at_the_same_scale(tiny_gguf, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf", pairs(tiny_gguf))
    export = gguf2ir.export(tiny_gguf, tmp_path / "out", lora=f"{adapter}:0.5")
    assert export.verification["kl_divergence"] == 0
    with pytest.raises(gguf2ir.OptionError, match=r"pass --lora adapter\.gguf:0\.5"):
        gguf2ir.verify(tiny_gguf, export.output)
    assert gguf2ir.verify(tiny_gguf, export.output, lora=f"{adapter}:0.5", tokens=64).passed
    wrong = gguf2ir.verify(tiny_gguf, export.output, lora=adapter, tokens=64)
    assert not wrong.passed
    assert "The folder was exported with --lora adapter.gguf:0.5." in wrong.notices


@pytest.mark.parametrize(
    ("encoder", "fault"),
    [
        (EMBEDDERS["nomic-bert"], faults.wrong_rotation),
        (EMBEDDERS["modern-bert"], faults.dropped_window),
        (RERANKERS["qwen3-reranker"], faults.wrong_rotation),
    ],
)
def test_embedders_and_rerankers(tmp_path, monkeypatch, encoder, fault):
    source = write_tiny_encoder(tmp_path / "tiny.gguf", encoder)
    right = verified(source, report=tmp_path / "report.html")
    assert [(run["backend"], run["passed"]) for run in right.runs] == [("model", True), ("pipeline", True)]
    assert right.passed
    assert "Error by text" in (tmp_path / "report.html").read_text("utf-8")
    faults.plant(monkeypatch, fault)
    assert re.search(r"before \S+(o_proj|attn_output)", verified(source, layers=True).first_divergence)
