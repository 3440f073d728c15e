"""MTP heads, which run in VLMPipeline."""

import re

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest
from PIL import Image

import gguf2ir
from gguf2ir.draft import mtp
from gguf2ir.graph import ops
from tests.draft.heads import write_with_mtp
from tests.draft.test_drafting import IN_F32
from tests.support.command import refuse, succeed
from tests.support.tiny_architectures import VOCABULARY, WIDTH
from tests.support.tiny_models import _noise
from tests.support.tiny_projectors import write_tiny_projector
from tests.vision.pairs import FAMILIES


def assert_chat_is_unchanged(folder, *options):
    arguments, typed = ("chat", folder, "--max-new-tokens", "24", "--stats", *IN_F32, *options), "a b " * 40 + "\nc\n"
    drafted = succeed(*arguments, typed=typed)
    plain = succeed(*arguments, "--no-draft", typed=typed)
    assert drafted.stdout == plain.stdout
    assert re.findall(r"Prompt: \d+", drafted.stderr) == re.findall(r"Prompt: \d+", plain.stderr)
    assert 0 < max(map(int, re.findall(r"(\d+) of them accepted", drafted.stderr))) < 24


def test_a_text_model_drafts_with_the_head_beside_it(tmp_path, capsys):
    model, folder = write_with_mtp(tmp_path / "model.gguf", "deepseek2", parts="model"), tmp_path / "out"
    write_with_mtp(tmp_path / "mtp-model.gguf", "deepseek2", parts="head")
    summary = succeed("export", model, folder, "--draft", "auto").stdout
    assert "mtp-model.gguf, an MTP head" in summary
    summary = succeed("inspect", folder).stdout
    exec(summary[summary.index("import openvino_genai") :].replace("=config", "=config, max_new_tokens=8"))
    assert capsys.readouterr().out.strip()
    assert_chat_is_unchanged(folder)
    assert gguf2ir.verify(model, folder, tokens=32).problems == []
    with pytest.raises(RuntimeError, match="pixel_values"):
        genai.VLMPipeline(folder, "CPU").generate("What is it?", image=ov.Tensor(np.zeros((8, 8, 3), np.uint8)))


def test_a_recurrent_model_with_a_projector_drafts_with_its_own_head(tmp_path):
    family, folder = FAMILIES["qwen3.5"], tmp_path / "out"
    model = write_with_mtp(tmp_path / "model.gguf", "qwen35", file_type="Q4_0", special=family.tokens)
    mmproj = write_tiny_projector(tmp_path / "mmproj.gguf", family.projector)
    assert "--paged-attention" in refuse("export", model, folder, "--draft", "auto")
    assert "no MTP head on the NPU" in refuse("export", model, folder, "--draft", "auto", "--device", "NPU")
    result = gguf2ir.export(model, folder, mmproj=mmproj, draft="auto", paged_attention=True)
    assert result.draft["trial"]["accepted_tokens"] > 0
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(tmp_path / "a.png")
    assert_chat_is_unchanged(folder, "--image", tmp_path / "a.png")


def test_the_head_of_another_model_is_refused(tmp_path):
    model, other = write_with_mtp(tmp_path / "model.gguf", "deepseek2"), _noise("other", (VOCABULARY, WIDTH), 0)
    head = write_with_mtp(tmp_path / "head.gguf", "deepseek2", parts="head", tensors={"output.weight": other})
    assert "another model, as its output matrix" in refuse("export", model, tmp_path / "out", "--draft", head)


def test_a_wrong_head_is_not_kept(tmp_path, monkeypatch):
    def swapped(*arguments):
        graph = right(*arguments)
        first = next(node for node in graph.nodes() if isinstance(node.op, ops.Concat))
        first.inputs = first.inputs[::-1]
        return graph

    right = mtp.lift_head
    monkeypatch.setattr(mtp, "lift_head", swapped)
    with pytest.raises(gguf2ir.VerificationError, match="the draft's states differ"):
        gguf2ir.export(write_with_mtp(tmp_path / "model.gguf", "deepseek2"), tmp_path / "out", draft="auto")
