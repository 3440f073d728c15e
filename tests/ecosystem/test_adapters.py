"""PEFT adapters at run time, against llama.cpp with what convert_lora_to_gguf.py would make of them."""

import gguf
import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest
from safetensors.numpy import save_file

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.evaluation import Request, evaluate
from tests.support.gguf_bytes import contents, gguf_bytes
from tests.support.tiny_architectures import (
    ARCHITECTURES,
    ATTENTION,
    GATED,
    HEAD,
    HIDDEN,
    MAMBA2,
    Architecture,
    norms,
    state_space,
)
from tests.support.tiny_models import write_tiny_model

RANK, SCALE, STEPS = 4, 0.75, 12
PROMPT = np.arange(5, 250, 13)
MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
MORE_ARCHITECTURES = {
    "smollm3": Architecture(ARCHITECTURES["llama"].layers * 2),  # Its fourth layer has no RoPE.
    "command-r": Architecture([norms("attn_norm") | ATTENTION | GATED] * 2),
    "glm4": Architecture(
        [ARCHITECTURES["phi3"].layers[0] | ATTENTION | norms("post_attention_norm", "post_ffw_norm")] * 2,
        {"rope.dimension_count": HEAD // 2},
    ),
    "ernie4_5": ARCHITECTURES["llama"],
    "falcon-h1": Architecture(
        [norms("attn_norm") | MAMBA2 | ATTENTION | GATED] * 2, state_space(inner=512, state=32, rank=8, groups=2)
    ),
}
WITHOUT_QKV = {f"blk.{layer}.attn_qkv.weight": None for layer in range(2)}
IN_F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@pytest.fixture(autouse=True)
def more_architectures(monkeypatch):
    for kind, architecture in MORE_ARCHITECTURES.items():
        monkeypatch.setitem(ARCHITECTURES, kind, architecture)


def write_adapters(model, moves_rows):
    """One adapter on all of the layers' matrices, as PEFT saves it and as a GGUF."""
    metadata, tensors = contents(model)
    random, for_peft, for_llama = np.random.default_rng(0), {}, {}
    for name, (shape, _, _) in tensors.items():
        layer, _, kind = name.removeprefix("blk.").removesuffix(".weight").partition(".")
        if kind not in MODULES:
            continue
        down, up = (random.normal(0, 0.1, size).astype("f4") for size in ((RANK, shape[1]), (shape[0], RANK)))
        module = "mlp.gate_up_proj" if kind == "ffn_up" and shape[0] == 2 * HIDDEN else MODULES[kind]
        prefix = f"base_model.model.model.layers.{layer}.{module}"
        for_peft |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
        if moves_rows and kind in ("attn_q", "attn_k"):
            up = up.reshape(-1, 2, HEAD // 2, RANK).swapaxes(1, 2).reshape(up.shape)
        for_llama |= {f"{name}.lora_a": down, f"{name}.lora_b": up}
    header = {"general.architecture": metadata["general.architecture"], "general.type": gguf.GGUFType.ADAPTER}
    paths = model.with_name("adapter_model.safetensors"), model.with_name("adapter.gguf")
    save_file(for_peft, paths[0])
    paths[1].write_bytes(gguf_bytes(header | {"adapter.type": "lora", "adapter.lora.alpha": float(RANK)}, for_llama))
    return paths


def adapted_pipeline(model, adapter, backend="SDPA"):
    folder = gguf2ir.export(model, model.with_name("out"), profile="cpu", verify=False, overwrite=True).output
    adapters = genai.AdapterConfig(genai.Adapter(adapter), SCALE)
    return genai.LLMPipeline(folder, "CPU", adapters=adapters, ATTENTION_BACKEND=backend, **IN_F32)


def assert_agrees(pipeline, model, gguf_adapters, **options):
    """The pipeline picks llama.cpp's best tokens, and finds them as likely."""
    result = pipeline.generate(
        ov.Tensor(PROMPT[None].copy()), max_new_tokens=STEPS, ignore_eos=True, logprobs=1, **options
    )
    tokens = result.tokens[0]
    with LlamaProcess([model]) as llama:
        llama.load_adapters([(str(path), SCALE) for path in gguf_adapters])
        request = Request("text-generation", None, [np.append(PROMPT, tokens[:-1])], STEPS, 0, {})
        logits = llama.call(evaluate, request).outputs
    assert tokens == logits.argmax(1).tolist()
    assert result.scores[0] == pytest.approx((logits.max(1) - np.logaddexp.reduce(logits, 1)).sum(), abs=0.01)


@pytest.mark.parametrize(
    ("kind", "moves_rows", "backend"),
    [
        ("llama", True, "PA"),
        ("llama", True, "SDPA"),
        ("smollm3", True, "PA"),
        ("qwen3", False, "PA"),
        ("phi3", False, "PA"),
    ],
)
def test_an_adapter_gives_the_right_logits_and_can_be_switched_off(kind, moves_rows, backend, tmp_path, capfd):
    model = write_tiny_model(tmp_path / "model.gguf", kind, "Q4_K_M")
    for_peft, for_llama = write_adapters(model, moves_rows)
    pipeline = adapted_pipeline(model, for_peft, backend)
    assert_agrees(pipeline, model, [for_llama])
    assert_agrees(pipeline, model, [], adapters=genai.AdapterConfig())
    assert "Unused LoRA tensor" not in capfd.readouterr().err


def test_the_npu_pipeline_takes_an_adapter(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", repeat=4)
    folder = gguf2ir.export(model, tmp_path / "out", device="NPU", quality="fast", verify=False).output
    adapters = genai.AdapterConfig(genai.Adapter(write_adapters(model, moves_rows=True)[0]), SCALE)

    def tokens(device, **properties):
        pipeline = genai.LLMPipeline(folder, device, **properties)
        return pipeline.generate(ov.Tensor(PROMPT[None].copy()), max_new_tokens=3, ignore_eos=True).tokens

    on_npu = tokens("NPU", adapters=adapters, NPUW_DEVICES="CPU", MAX_PROMPT_LEN=64, MIN_RESPONSE_LEN=64)
    assert on_npu == tokens("CPU", adapters=adapters, **IN_F32) != tokens("CPU", **IN_F32)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("command-r", {"tied": True}),
        ("glm4", {"tensors": WITHOUT_QKV}),
        ("glm4", {"tensors": WITHOUT_QKV, "settings": {"rope.dimension_sections": [4, 6, 6, 0]}}),  # with vision
        ("ernie4_5", {}),
        ("granite", {"settings": {"rope.scaling.finetuned": False}}),  # This is how Granite switches RoPE off.
    ],
)
def test_genai_warns_of_queries_and_keys_whose_row_order_is_in_doubt(kind, options, tmp_path, capfd):
    model = write_tiny_model(tmp_path / "model.gguf", kind, **options)
    assert unused_modules(model, capfd) == {"q_proj", "k_proj"}


def test_genai_warns_of_all_modules_where_the_converter_may_have_scaled_them(tmp_path, capfd):
    norm_weights = {f"blk.{layer}.ffn_norm": np.ones(HIDDEN, "f4") for layer in range(2)}
    model = write_tiny_model(tmp_path / "model.gguf", "falcon-h1", tensors=norm_weights)
    assert unused_modules(model, capfd) == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def unused_modules(model, capfd):
    adapted_pipeline(model, write_adapters(model, moves_rows=False)[0])
    return {line.rpartition(".")[2] for line in capfd.readouterr().err.splitlines() if "Unused LoRA tensor" in line}
