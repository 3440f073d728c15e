"""The NPU's prefix cache, and the limit on prompts."""

import numpy as np
import openvino as ov
import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.npu import prompts
from gguf2ir.npu.properties import ON_THE_CPU, pipeline
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import recipe_here
from gguf2ir.verification.runners import step
from tests.lower.harness import EXACT, errors, tokens
from tests.support.tiny_models import write_tiny_model

SWITCH = "NPUW_LLM_ENABLE_PREFIX_CACHING"
GB = 10**9


def properties_for(folder, **own):
    return recipe_here(Export.open(folder), "NPU", ON_THE_CPU | own).properties


def last_logits(request, text):
    """After a prompt, and after one more token."""
    return np.array(
        [step(request, part, past)[0][0, -1] for part, past in ((text[:-1], 0), (text[-1:], len(text) - 1))]
    )


def as_loaded(folder, core):
    chosen = {name: x for name, x in properties_for(folder, MAX_PROMPT_LEN=512).items() if "NPUW_LLM" in name}
    assert chosen[SWITCH] == "YES"
    return core.compile_model(
        core.read_model(folder / "openvino_model.xml"), "NPU", pipeline(512) | ON_THE_CPU | chosen
    )


def from_a_blob(folder, core):
    blob = gguf2ir.compile(folder, max_prompt=512).blob.read_bytes()
    properties = {"NPU_USE_NPUW": "YES", "NPUW_LLM": "YES", "WEIGHTS_PATH": str(folder / "openvino_model.bin")}
    return core.import_model(blob, "NPU", properties | {"NPUW_DEVICES": "CPU"})


@pytest.mark.usefixtures("cpu_as_npu")
@pytest.mark.parametrize("load", [as_loaded, from_a_blob])
def test_prompts_that_share_any_beginning_get_their_own_logits(folder, load):
    """One of 384 tokens ends a chunk before the limit, where a larger cache returns the logits of the prompt before."""
    core = ov.Core()
    plain = core.compile_model(folder / "openvino_model.xml", "CPU", EXACT).create_infer_request()
    cached = load(folder, core).create_infer_request()
    first = tokens(513)
    second = np.append(first[:200], tokens(313))
    for text, length in ((first, 512), (first, 384), (first, 256), (second, 384), (second, 384), (first, 129)):
        assert errors(*(last_logits(each, text[: length + 1]) for each in (plain, cached))).max() < 1e-2


@pytest.mark.parametrize(("asked", "limit", "chunk"), [(512, 512, 128), (1100, 2048, 256), (9000, 9216, 512)])
def test_the_cache_is_sized_for_the_limit_that_the_pipeline_gets(npu_export, asked, limit, chunk):
    found = properties_for(npu_export, MAX_PROMPT_LEN=asked)
    assert (found["MAX_PROMPT_LEN"], found["NPUW_LLM_PREFILL_CHUNK_SIZE"]) == (limit, chunk)
    assert found["NPUW_LLM_PREFIX_CACHING_MAX_NUM_BLOCKS"] * chunk < limit - chunk


@pytest.mark.parametrize("own", [{"MAX_PROMPT_LEN": 64}, {"MAX_PROMPT_LEN": 960}, {"NPUW_LLM_PREFILL_HINT": "STATIC"}])
def test_it_yields_to_a_limit_that_chunks_do_not_fill_and_to_the_users_prefill(npu_export, own):
    assert SWITCH not in properties_for(npu_export, **own)


def test_recurrent_layers_get_only_its_short_chunks(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "lfm2")
    result = gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast", verify=False)
    found = properties_for(result.output, MAX_PROMPT_LEN=1024)
    assert SWITCH not in found
    assert found["NPUW_LLM_PREFILL_CHUNK_SIZE"] == 256


def test_nor_does_a_folder_that_does_not_tell_whether_it_has_any(npu_export):
    manifest = read_manifest(npu_export)
    assert manifest["backends"]["npu"].pop("cache_bytes_per_token") == 2 * 2 * 2 * 64 * 2  # layers, heads, f16
    assert prompts.reuse(manifest, 1024, None) == {}


@pytest.mark.parametrize(
    ("weights", "per_token", "free", "usual", "largest"),
    [
        (0.8 * GB, 32_768, 10 * GB, 4096, 32_768),  # Llama 3.2 1B, with its context set to this
        (0.4 * GB, 114_688, 10 * GB, 1024, 24_576),  # Qwen 3 0.6B, whose cache soon outweighs it
        (4.5 * GB, 147_456, 6.5 * GB, 2048, 2048),
        (4.5 * GB, 147_456, 3 * GB, 1024, 1024),
    ],
)
def test_the_limit_follows_the_model_and_the_memory(npu_export, weights, per_token, free, usual, largest):
    manifest = read_manifest(npu_export) | {"tensors": [{"bytes": int(weights)}], "context_length": 32_768}
    manifest["backends"]["npu"]["cache_bytes_per_token"] = per_token
    assert (prompts.usual_limit(manifest, int(free)), prompts.largest_limit(manifest, int(free))) == (usual, largest)
