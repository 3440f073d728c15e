"""tokenizer.ggml.suppress_tokens"""

import gguf
import numpy as np
import openvino as ov
import openvino_genai
import pytest

import gguf2ir
from tests.support.tiny_models import write_tiny_model

KEY = "tokenizer.ggml.suppress_tokens"
PROMPT, STEPS = [5, 70, 33, 120], 6


def greedy(folder, backend):
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND=backend)
    return pipeline.generate(ov.Tensor(np.array([PROMPT])), max_new_tokens=STEPS, ignore_eos=True).tokens[0]


@pytest.mark.parametrize(("kind", "backend"), [("llama", "PA"), ("gemma2", "SDPA")])  # The second caps its logits.
def test_a_suppressed_token_is_never_written(kind, backend, tmp_path, monkeypatch):
    favourites = greedy(
        gguf2ir.export(write_tiny_model(tmp_path / "a.gguf", kind), tmp_path / "a", verify=False).output, backend
    )
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_type_count", lambda writer, _: writer.add_array(KEY, favourites))
    result = gguf2ir.export(write_tiny_model(tmp_path / "b.gguf", kind), tmp_path / "b")  # Compared with llama.cpp.
    assert result.notices == []
    assert set(greedy(result.output, backend)).isdisjoint(favourites)

    ending = ov.Core().read_model(result.output / "openvino_model.xml").output(0).get_node().input_value(0).get_node()
    assert (ending.get_type_name(), ending.input_value(0).get_node().get_type_name()) == ("Add", "MatMul")
