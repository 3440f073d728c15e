"""Mend files that llama.cpp would refuse or misread, most of them from Ollama's own converter.

The facts about those are the ones that Ollama's `llama/compat` applies when it loads them. Each mend leaves a file
from llama.cpp's converter as it is.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source.header import DEFAULT_ALIGNMENT
from gguf2ir.source.model import GgufFile, GgufModel
from gguf2ir.source.projectors import plain_projector, with_plain_projectors
from gguf2ir.source.rewrite import Rewrite

ADVICE = "some of Ollama's files suit only Ollama, so take a GGUF of the same model from the Hub"

_ENCODERS = r"^(v|a|mm|model\.vision_tower)\."  # vision, audio, and the projectors that join them to the text model
_PRE_TOKENIZER = "tokenizer.ggml.pre"
_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_NORMAL_TOKEN, _BYTE_TOKEN = 1, 6
_SECTIONS = "{}.rope.dimension_sections"
# llama.cpp would silently ignore these keys, and use its default RoPE settings.
_ROPE_KEYS = {
    "{}.rope.global.freq_base": "{}.rope.freq_base",
    "{}.rope.local.freq_base": "{}.rope.freq_base_swa",
    "{}.rope.swa.freq_base": "{}.rope.freq_base_swa",
    "{}.rope.swa.dimension_count": "{}.rope.dimension_count_swa",
    "{}.rope.scaling.beta_fast": "{}.rope.scaling.yarn_beta_fast",
    "{}.rope.scaling.beta_slow": "{}.rope.scaling.yarn_beta_slow",
    "{}.rope.scaling.mscale_all_dim": "{}.rope.scaling.yarn_log_multiplier",
    "{}.rope.scaling_beta": "{}.attention.temperature_scale",
}
_UNREAD_KEYS = r"\.rope\.(global\.|local\.|swa\.|scaling_beta|scaling\.beta_)"
_REFUSED = {
    "deepseekocr": f"DeepSeek-OCR in the layout of Ollama's converter; {ADVICE}",
    "glmocr": f"GLM-OCR in the layout of Ollama's converter; {ADVICE}",
    "mllama": "Llama 3.2 Vision, which only older releases of Ollama run; for text, take Llama 3.1 of the same size",
    "persimmon": "a Persimmon model, which llama.cpp no longer runs; take another model",
}


def make_loadable(
    model: GgufModel,
    folder: Path,
    reporter: Reporter,
    *,
    vocab_only: bool = False,
    preview: bool = False,
    require_room: Callable[[int], None] = lambda size: None,
) -> GgufModel:
    """`model` if llama.cpp reads it rightly, or else a mended copy in `folder`. A preview has no matrices."""
    if not model.tensors and not vocab_only:
        raise SourceError(f"{model.origin} has a vocabulary and no weights; export it with --tokenizer-only.")
    if description := _REFUSED.get(model.architecture):
        raise UnsupportedModelError(f"{model.origin} is {description}.")
    file = Rewrite(model)
    if mend := _OLLAMA_MENDS.get(model.architecture):
        mend(file)
    file.remove_tensors(_ENCODERS)
    if file.changes_metadata or (file.changes_tensors and not vocab_only):
        reporter.notice(
            "The file has the layout of Ollama's converter, so a copy in llama.cpp's layout was exported.",
            code="ollama-layout",
        )
        model.load_advice = ADVICE
    _name_llama3_pre_tokenizer(file, reporter)
    _stack_experts(file)
    model.as_projector = lambda path: plain_projector(
        path, folder, reporter, preview=preview, require_room=require_room
    )
    model.companions = with_plain_projectors(model)

    needs_copy = file.changes_metadata
    if not vocab_only:
        _require_known_settings(file)
        # GGUF allows any alignment, but llama.cpp aborts where the tensors that it maps lie off the usual one.
        needs_copy |= file.changes_tensors or any(each.offset % DEFAULT_ALIGNMENT for each in model.tensors.values())
    if not needs_copy:
        return model
    if not (preview or vocab_only):
        require_room(sum(tensor.nbytes for tensor in file.tensors.values()))
    file.write(folder / "copy", reporter, preview=preview or vocab_only)
    return replace(model, files=[GgufFile(folder / "copy")])


def _require_known_settings(file: Rewrite) -> None:
    for key in file.values:
        if re.match(re.escape(file.architecture) + _UNREAD_KEYS, key):
            raise UnsupportedModelError(f"llama.cpp would ignore the setting {key!r} and compute wrongly: {ADVICE}.")


def _stack_experts(file: Rewrite) -> None:
    """Until April 2024, llama.cpp's converter wrote a tensor for each expert, as in most files of Mixtral."""
    experts: dict[str, dict[int, str]] = {}
    for name in file.tensors:
        if match := re.fullmatch(r"(blk\.[0-9]+\.ffn_(?:gate|down|up))\.([0-9]+)\.weight", name):
            experts.setdefault(f"{match[1]}_exps.weight", {})[int(match[2])] = name
    for stacked_name, names in experts.items():
        if sorted(names) != list(range(len(names))):
            raise file.damaged(f"an expert of {stacked_name} is missing")
        file.stack([names[number] for number in sorted(names)], stacked_name)


def _name_llama3_pre_tokenizer(file: Rewrite, reporter: Reporter) -> None:
    """The first files of Llama 3, from either converter, name none, and llama.cpp then splits text as for GPT-2."""
    is_unnamed = file.get("tokenizer.ggml.model", str) == "gpt2" and _lacks_pre_tokenizer(file)
    if is_unnamed and (file.get(_TOKENS, list) or [])[128006:128010:3] == ["<|start_header_id|>", "<|eot_id|>"]:
        file.set(_PRE_TOKENIZER, "llama-bpe")
        reporter.notice(
            "The file names no pre-tokenizer and has Llama 3's vocabulary, so it was given Llama 3's.",
            code="pre-tokenizer-guessed",
        )


def _lacks_pre_tokenizer(file: Rewrite) -> bool:
    return file.get(_PRE_TOKENIZER, str) in (None, "", "default")


def _cut_vocabulary(file: Rewrite, size: int | None) -> None:
    """Ollama lists tokens for images and sound that have no row in the embedding."""
    for key in (_TOKENS, _TOKEN_TYPES, "tokenizer.ggml.scores"):
        if size and isinstance(values := file.get(key), list | np.ndarray) and len(values) > size:
            file.set(key, values[:size])


def _set_sections(file: Rewrite) -> None:
    """M-RoPE's sections: llama.cpp wants four, and under one name."""
    for key in (_SECTIONS, "{}.rope.mrope_section", "{}.mrope_sections"):
        if (sections := file.get(key, np.ndarray)) is not None and sections.dtype.kind in "iu":
            if key != _SECTIONS or len(sections) == 3:
                file.set(_SECTIONS, np.append(sections, 0)[:4].astype(np.int32))
            return


def _bert(file: Rewrite) -> None:
    """snowflake-arctic-embed2 has its normalizer's table as base64, one character to a string."""
    key = "tokenizer.ggml.precompiled_charsmap"
    if characters := file.get(key, list):
        try:
            file.set(key, np.frombuffer(base64.b64decode("".join(characters), validate=True), np.uint8))
        except ValueError as error:
            raise file.damaged(f"{key} is not base64") from error


def _gemma3(file: Rewrite) -> None:
    if "dense.0.weight" in file.tensors:
        return _embedding_gemma(file)
    epsilon = "{}.attention.layer_norm_rms_epsilon"
    if file.has(epsilon) and not (file.has(*_ROPE_KEYS) or file.has_tensors(_ENCODERS)):
        return None
    file.rename_keys(_ROPE_KEYS)
    file.set_default(epsilon, 1e-6)
    file.set_default("{}.rope.freq_base", 1e6)
    file.set_default("{}.rope.freq_base_swa", 1e4)
    if (file.get("{}.context_length", int) or 0) >= 131072:  # All sizes from 4B up scale their positions.
        file.set_default("{}.rope.scaling.type", "linear")
        file.set_default("{}.rope.scaling.factor", 8.0)
    return _cut_vocabulary(file, file.size("token_embd.weight", -2))


def _embedding_gemma(file: Rewrite) -> None:
    file.rename_architecture("gemma-embedding")
    file.rename_keys(_ROPE_KEYS)
    file.set_default("{}.rope.freq_base_swa", 1e4)
    file.remove("{}.attention.causal")
    file.remove("{}.attention.sliding_window_pattern")
    file.rename_tensors({r"^dense\.0\.": "dense_2.", r"^dense\.1\.": "dense_3.", r"^norm\.": "output_norm."})
    for name in ("dense_2", "dense_3"):
        file.set_default(f"{{}}.{name}_feat_in", file.size(f"{name}.weight", -1))
        file.set_default(f"{{}}.{name}_feat_out", file.size(f"{name}.weight", -2))


def _gemma3n(file: Rewrite) -> None:
    size, rows = file.size("per_layer_token_embd.weight", -2), file.size("token_embd.weight", -2)
    if not size or not rows or rows <= size:
        return
    file.keep_rows("token_embd.weight", size)
    file.set("tokenizer.ggml.model", "llama")
    _cut_vocabulary(file, size)
    tokens, types = file.get(_TOKENS, list), file.get(_TOKEN_TYPES, np.ndarray)
    if tokens and types is not None and len(types) == len(tokens):
        types = types.copy()
        types[[bool(re.fullmatch(r"<0x..>", token)) for token in tokens]] = _BYTE_TOKEN
        types[[token.startswith("<unused") for token in tokens]] = _NORMAL_TOKEN
        file.set(_TOKEN_TYPES, types)


def _gemma4(file: Rewrite) -> None:
    if file.get("tokenizer.ggml.model", str) == "llama" and file.has("tokenizer.ggml.merges"):
        file.set("tokenizer.ggml.model", "gemma4")  # It is BPE, and would be read as SentencePiece.
    file.rename_tensors({r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale"})


def _glm4_flash(file: Rewrite) -> None:
    """Ollama states the sizes of the heads where llama.cpp wants those of the latent cache."""
    file.rename_architecture("deepseek2")
    head, latent, rotated = (
        file.get(f"{{}}.{key}", int)
        for key in ("attention.key_length", "attention.kv_lora_rank", "rope.dimension_count")
    )
    if not (head and latent and rotated):
        raise file.damaged("it lacks the sizes of its attention")
    sizes = {"head_count_kv": 1, "key_length": latent + rotated, "value_length": latent}
    for key, size in (sizes | {"key_length_mla": head, "value_length_mla": head}).items():
        file.set(f"{{}}.attention.{key}", size)
    file.set_default("{}.expert_group_count", 1)
    file.set_default("{}.expert_group_used_count", 1)
    file.set(_PRE_TOKENIZER, "glm4")
    if (ends := file.get("tokenizer.ggml.eos_token_ids", np.ndarray)) is not None:
        for role, token in zip(("eot", "eom"), ends[1:].tolist(), strict=False):
            file.set_default(f"tokenizer.ggml.{role}_token_id", token)


def _gpt_oss(file: Rewrite) -> None:
    file.rename_architecture("gpt-oss")
    file.set_default("{}.expert_feed_forward_length", file.size("blk.0.ffn_gate_exps.weight", -2))
    file.set_default("{}.rope.scaling.type", "yarn")
    file.set(_PRE_TOKENIZER, "gpt-4o")
    file.rename_tensors(
        {
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
        }
    )


def _laguna(file: Rewrite) -> None:
    file.rename_keys(_ROPE_KEYS)
    file.rename_tensors({r"\.attn_g\.weight$": ".attn_gate.weight"})


def _lfm2(file: Rewrite) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename_tensors({r"^output_norm\.": "token_embd_norm."})
        file.set(_PRE_TOKENIZER, "lfm2")
        if width := file.size("blk.0.ffn_gate.weight", -2):
            file.set("{}.feed_forward_length", width)


def _mistral3(file: Rewrite) -> None:
    if file.has(*_ROPE_KEYS) or file.has_tensors(_ENCODERS):
        file.rename_keys(_ROPE_KEYS)
        if _lacks_pre_tokenizer(file):
            file.set(_PRE_TOKENIZER, "tekken")


def _nemotron(file: Rewrite) -> None:
    if file.architecture == "nemotron_h_omni":
        file.rename_architecture("nemotron_h_moe" if file.get("{}.expert_count", int) else "nemotron_h")
    if latent := next((name for name in file.tensors if name.endswith(".ffn_latent_in.weight")), None):
        file.set_default("{}.moe_latent_size", file.size(latent, -2))
    file.rename_tensors({r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."})
    file.remove_tensors(r"^mtp\.")


def _olmo3(file: Rewrite) -> None:
    file.rename_architecture("olmo2")


def _qwen25_vl(file: Rewrite) -> None:
    file.rename_architecture("qwen2vl")
    _set_sections(file)


def _qwen3_vl(file: Rewrite) -> None:
    if file.has(_SECTIONS):
        return
    _set_sections(file)
    file.set_default(_SECTIONS, np.array([24, 20, 20, 0], np.int32))  # as in every size that was published
    layers = file.get("{}.vision.deepstack_visual_indexes", np.ndarray)
    file.set_default("{}.n_deepstack_layers", 0 if layers is None else len(layers))


def _qwen_hybrid(file: Rewrite) -> None:
    """Qwen 3.5 and Qwen3-Next. The draft head is left out, as an export does not run it."""
    marks = ("{}.vision.block_count", "{}.image_token_id", "{}.ssm.v_head_reordered", "{}.rope.mrope_interleaved")
    if not (file.has(*marks) or file.has_tensors(r"\.ssm_dt$|^mtp\.|^v\.")):
        return
    if (heads := file.get("{}.attention.head_count_kv", np.ndarray)) is not None and heads.dtype.kind in "iu":
        file.set("{}.attention.head_count_kv", int(heads.max(initial=0)))
    _set_sections(file)
    file.rename_tensors({r"\.ssm_dt$": ".ssm_dt.bias"})
    file.remove_tensors(r"^mtp\.")


_OLLAMA_MENDS: dict[str, Callable[[Rewrite], None]] = {
    "bert": _bert,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_flash,
    "gptoss": _gpt_oss,
    "laguna": _laguna,
    "lfm2": _lfm2,
    "mistral3": _mistral3,
    "nemotron_h_moe": _nemotron,
    "nemotron_h_omni": _nemotron,
    "olmo3": _olmo3,
    "qwen25vl": _qwen25_vl,
    "qwen3next": _qwen_hybrid,
    "qwen35": _qwen_hybrid,
    "qwen35moe": _qwen_hybrid,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
}
