"""Files from Ollama's converter, and old ones from llama.cpp's, become what llama.cpp's converter writes today."""

import numpy as np
import pytest

from gguf2ir import SourceError, UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source import make_loadable, open_gguf, plain_projector, resolve
from tests.source.ollama_layouts import EYES, MODEL, PRE, PROJECTORS, TEXT, TEXT_MODELS, A, Layout
from tests.support.gguf_bytes import LLAMA, contents, gguf_bytes, write_files


@pytest.fixture
def saved(tmp_path):
    return lambda layout, name="blob": write_files(tmp_path, {name: layout.to_bytes()}) / name


def stored(path):
    """Each value as the file has it, with its type, and the tensors. Their order does not count."""
    data = path.read_bytes()
    with open_gguf(path) as model:
        return {key: data[span.start : span.stop] for key, span in model.header.spans.items()}, contents(path)[1]


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_file_is_mended_and_llama_cpps_own_is_left_alone(tmp_path, saved, name):
    given, expected = TEXT_MODELS[name]
    mended = make_loadable(resolve(saved(given)), tmp_path, Reporter())
    assert stored(mended.paths[0]) == stored(saved(expected, "expected"))
    assert mended.origin == str(tmp_path / "blob")

    sound = resolve(tmp_path / "expected")
    assert make_loadable(sound, tmp_path, reporter := Reporter()) is sound
    assert not reporter.notices


@pytest.mark.parametrize("options", [{"preview": True}, {"vocab_only": True}])
def test_inspect_and_tokenizer_only_see_the_mended_file_and_need_no_room(tmp_path, saved, options):
    model = resolve(saved(TEXT_MODELS["gemma4"][0]))
    assert make_loadable(model, tmp_path, Reporter(), require_room=pytest.fail, **options).text(MODEL) == "gemma4"


@pytest.mark.parametrize(("pre", "expected"), [(None, "llama-bpe"), ("default", "llama-bpe"), ("smaug-bpe",) * 2])
def test_llama3s_vocabulary_gets_its_pre_tokenizer(tmp_path, saved, pre, expected):
    tokens = [""] * 128006 + ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]
    metadata = {MODEL: "gpt2", "tokenizer.ggml.tokens": tokens} | ({PRE: pre} if pre else {})
    assert make_loadable(resolve(saved(Layout("llama", metadata, TEXT))), tmp_path, Reporter()).text(PRE) == expected


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (Layout("deepseekocr", {}, TEXT), "DeepSeek-OCR in the layout of Ollama's"),
        (Layout("glmocr", {}, TEXT), "GLM-OCR in the layout of Ollama's"),
        (Layout("mllama", {}, TEXT), "Llama 3.2 Vision"),
        (Layout("persimmon", {}, TEXT), "no longer runs"),
        (Layout("unheard-of", {".rope.scaling.beta_fast": 64.0}, TEXT), "would ignore the setting"),
    ],
)
def test_what_is_not_mended_is_refused_by_name(tmp_path, saved, layout, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        make_loadable(resolve(saved(layout)), tmp_path, Reporter())


@pytest.mark.parametrize("second", [{"blk.0.ffn_up.2.weight": A}, {"blk.0.ffn_up.1.weight": A.T}])
def test_experts_that_do_not_stack_are_refused(tmp_path, saved, second):
    with pytest.raises(SourceError, match="damaged"):
        make_loadable(resolve(saved(Layout("llama", {}, {"blk.0.ffn_up.0.weight": A} | second))), tmp_path, Reporter())


@pytest.mark.parametrize("alignment", [1, 32, 256])
def test_the_text_model_is_copied_out_of_a_combined_file(tmp_path, alignment):
    metadata = LLAMA | {"tokens": ["a", "b"]}
    text = {"token_embd.weight": np.ones((3, 5), np.float32), "values.weight": np.arange(7, dtype=np.float32)}
    blob = gguf_bytes({"general.alignment": alignment} | metadata, EYES | text)
    model = make_loadable(resolve(write_files(tmp_path, {"blob": blob}) / "blob"), tmp_path, Reporter())
    assert model.paths[0].read_bytes() == gguf_bytes(metadata, text)


@pytest.mark.parametrize("name", PROJECTORS)
def test_an_encoder_becomes_an_ordinary_projector(tmp_path, saved, name):
    given, expected = PROJECTORS[name]
    assert stored(plain_projector(saved(given), tmp_path, Reporter())) == stored(saved(expected, "expected"))
    assert plain_projector(tmp_path / "expected", tmp_path, Reporter()) == tmp_path / "expected"


def test_a_combined_file_is_its_own_first_projector(tmp_path, saved):
    given, expected = PROJECTORS["gemma3"]
    beside = saved(expected, "mmproj.gguf")
    own, other = make_loadable(resolve(saved(given)), tmp_path, Reporter()).companions("projector")
    assert stored(own.fetch()) == stored(beside)
    assert other.fetch() == beside


def test_an_encoder_that_only_ollama_reads_is_refused_when_it_is_asked_for(tmp_path, saved):
    (own,) = make_loadable(resolve(saved(TEXT_MODELS["llama4"][0])), tmp_path, Reporter()).companions("projector")
    with pytest.raises(UnsupportedModelError, match="llama4 file has a layout that only Ollama reads"):
        own.fetch()
