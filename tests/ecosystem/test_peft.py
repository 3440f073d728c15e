"""PEFT folders merged by --lora, against llama.cpp with what convert_lora_to_gguf.py would make of them."""

import json

import numpy as np
import openvino_genai as genai
import pytest
from safetensors.numpy import load_file, save_file

import gguf2ir
from gguf2ir.source import open_gguf
from gguf2ir.source.peft import adapter_gguf
from tests.ecosystem.test_adapters import (
    IN_F32,
    RANK,
    SCALE,
    WITHOUT_QKV,
    assert_agrees,
    more_architectures,  # noqa: F401  (a fixture)
    write_adapters,
)
from tests.support.tiny_models import write_tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def write_folder(model, moves_rows=True, edit=dict, **config):
    weights, for_llama = write_adapters(model, moves_rows)
    (folder := model.with_name("tuned")).mkdir()
    save_file(edit(load_file(weights)), folder / weights.name)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, for_llama


@pytest.mark.parametrize(
    ("kind", "moves_rows", "options"),
    [("llama", True, {}), ("phi3", False, {}), ("command-r", False, {"tied": True})],
)
def test_a_merged_folder_gives_the_right_logits_when_loaded_the_plain_way(tmp_path, kind, moves_rows, options):
    """At run time, GenAI would leave out Command R's queries and keys, and the alpha of all."""
    model = write_tiny_model(tmp_path / "model.gguf", kind, **options)
    folder, for_llama = write_folder(model, moves_rows)
    output = gguf2ir.export(model, tmp_path / "out", lora=folder, verify=kind == "llama").output
    assert_agrees(genai.LLMPipeline(output, "CPU", **IN_F32), model, [for_llama])


def in_multimodal_checkpoint(tensors):
    tower = "base_model.model.model.vision_tower.layers.0.self_attn.q_proj"
    untrained = {
        f"{tower}.lora_A.weight": np.ones((RANK, 8), "f4"),
        f"{tower}.lora_B.weight": np.zeros((8, RANK), "f4"),
    }
    return {name.replace("model.layers", "model.language_model.layers"): x for name, x in tensors.items()} | untrained


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"lora_alpha": 8, "use_rslora": True}, (4, 4)),
        ({"lora_alpha": 8, "alpha_pattern": {"layers.1.self_attn.k_proj": 2, "proj": 1}}, (2, 0.5)),
        ({"lora_alpha": 8, "edit": in_multimodal_checkpoint}, (2, 2)),
    ],
    ids=["rslora", "alpha_pattern", "multimodal"],
)
def test_the_scale_is_that_of_the_config(tmp_path, options, factors):
    folder, for_llama = write_folder(source := write_tiny_model(tmp_path / "model.gguf"), **options)
    with open_gguf(source) as model, open_gguf(adapter_gguf(model, folder)) as ours, open_gguf(for_llama) as unscaled:
        assert ours.tensors.keys() == unscaled.tensors.keys()
        for layer, factor in enumerate(factors):
            found, up = (file.tensor_bytes(f"blk.{layer}.attn_k.weight.lora_b").view("f4") for file in (ours, unscaled))
            np.testing.assert_array_equal(found, factor * up)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "not LORA"),
        ({"lora_alpha": None}, "no lora_alpha"),
        ({"edit": renamed("mlp.up_proj", "mlp.experts.0.up_proj")}, "no matrix .* is model.layers.0.mlp.experts"),
        ({"edit": renamed("layers.1", "layers.9")}, "no matrix .* is model.layers.9"),
        ({"edit": renamed(f"{Q}.lora_A", "base_model.model.lm_head")}, "lm_head.weight is not half"),
        ({"edit": lambda x: x | {f"{Q}.lora_A.weight": np.ones((RANK, 8), "f4")}}, "made for another model"),
        ({"edit": lambda x: {f"{Q}.lora_A.weight": x[f"{Q}.lora_A.weight"]}}, "half of its pair"),
    ],
)
def test_what_cannot_be_merged_whole_is_refused(tmp_path, options, message):
    folder, _ = write_folder(source := write_tiny_model(tmp_path / "model.gguf"), **options)
    with open_gguf(source) as model, pytest.raises(gguf2ir.OptionError, match=message):
        adapter_gguf(model, folder)


def test_rows_whose_order_is_in_doubt_are_refused(tmp_path):
    folder, _ = write_folder(source := write_tiny_model(tmp_path / "model.gguf", "glm4", tensors=WITHOUT_QKV))
    with open_gguf(source) as model, pytest.raises(gguf2ir.OptionError, match="how the converter changes"):
        adapter_gguf(model, folder)


def test_weights_without_their_config_are_refused(tmp_path):
    weights, _ = write_adapters(source := write_tiny_model(tmp_path / "model.gguf"), moves_rows=True)
    with open_gguf(source) as model, pytest.raises(gguf2ir.OptionError, match="holds the adapter's scale"):
        adapter_gguf(model, weights)
