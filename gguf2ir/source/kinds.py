"""Say what a file is when it is not a language model, and what to do with it."""

import codecs
from collections.abc import Collection, Mapping
from typing import Any

UPGRADE_ADVICE = "upgrade gguf2ir, which brings a newer llama-cpp-python"

_GET_GGUF = "get a GGUF of this model, or make one with llama.cpp's convert_hf_to_gguf.py"
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # "ggml", "ggmf", "ggjt" and "ggla" as little-endian words
_SAVED_STATE_MAGICS = (b"nsgg", b"qsgg")  # "ggsn" and "ggsq"
# As ComfyUI-GGUF's converter names them.
_IMAGE_MODELS = (
    "flux",
    "sd1",
    "sdxl",
    "sd3",
    "aura",
    "hidream",
    "cosmos",
    "ltxv",
    "hyvid",
    "wan",
    "lumina2",
    "qwen_image",
)
# stable-diffusion.cpp writes no metadata, so only the names of its tensors tell.
_IMAGE_MODEL_TENSORS = ("model.diffusion_model.", "double_blocks.", "first_stage_model.", "transformer_blocks.")
_DRAFT_HEADS = ("eagle3", "dflash", "gemma4-assistant")
_WITHDRAWN_TYPES = {
    4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
_REUSED_TYPES = {4: "MXFP4 in Ollama's first gpt-oss files", 36: "I2_S in bitnet.cpp", 38: "TL1 in bitnet.cpp"}
_FIRST_FORK_TYPE = 128  # Forks number their types far from ggml's, which are near 40.


def describe_other_format(start: bytes) -> str:
    """What a file that begins with `start` is, and what to do, as the rest of a sentence about it."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not start:
        return "is empty; download it again"
    if b"GGUF".startswith(start):
        return "is cut short: it ends inside its header; download it again"
    if start.startswith(_OLD_GGML_MAGICS):
        return f"is in the old GGML format, which whisper.cpp uses and llama.cpp no longer reads; {_GET_GGUF}"
    if start.startswith(_SAVED_STATE_MAGICS):
        return "is a prompt cache that llama.cpp saved, not a model; give the model's .gguf file"
    if start.startswith(b"MZqFpD"):
        return "is a llamafile, a program with a GGUF inside; open it as a zip archive, and give the .gguf file in it"
    if start[4:10] == b'\0\0\0\0{"':
        return f"is a safetensors file, not a GGUF; {_GET_GGUF}"
    if start.startswith(b"PK\x03\x04"):
        return f"is a zip archive or a PyTorch checkpoint, not a GGUF; unpack it, or {_GET_GGUF}"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself; run `git lfs pull` in its repository"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<!--")):
        return "is a saved web page, not a GGUF; use the page's download link, or give gguf2ir the page's address"
    if not any(start):
        return "begins with zeros, as an unfinished download does; download it again"
    return f"is not a GGUF file (it begins with {start[:8]!r}); give the model's .gguf file"


def describe_non_model(metadata: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """The same for a GGUF file. None for a language model."""
    kind, architecture = (str(metadata.get(f"general.{key}", "")) for key in ("type", "architecture"))
    if kind == "adapter" or "adapter.type" in metadata:
        return "a LoRA adapter, not a model; give the model that it was trained on, and pass this file with --lora"
    if kind == "imatrix" or "imatrix.chunk_count" in metadata:
        return "an importance matrix, not a model; give the model, and pass this file with --imatrix"
    if kind in ("mmproj", "projector") or architecture == "clip":
        return "a vision or audio projector, not a language model; give the larger file that comes with it"
    if architecture == "controlvector":
        return "a control vector, not a model; give the model that it was made for"
    has_vocabulary = "tokenizer.ggml.model" in metadata
    if not has_vocabulary and (
        architecture in _IMAGE_MODELS or any(name.startswith(_IMAGE_MODEL_TENSORS) for name in tensors)
    ):
        return "an image or video generator, not a language model; run it with ComfyUI or stable-diffusion.cpp"
    if architecture == "wavtokenizer-dec":
        return "a vocoder, which turns a speech model's tokens into sound; give the language model that comes with it"
    # An MTP head has the architecture of its model, and of the layers only those after the model's last.
    is_mtp_head = any(".nextn." in name for name in tensors) and not any(name.startswith("blk.0.") for name in tensors)
    if is_mtp_head or architecture in _DRAFT_HEADS:
        return (
            f"a draft head for speculative decoding ({'MTP' if is_mtp_head else architecture}), which cannot run "
            "without its model; give the model that it was made for"
        )
    return None


def describe_unknown_type(type_id: int) -> str:
    """What a tensor type that the installed ggml lacks is, and what to do."""
    if name := _WITHDRAWN_TYPES.get(type_id):
        other = f" (the same number means {_REUSED_TYPES[type_id]})" if type_id in _REUSED_TYPES else ""
        return f"the type {name}, which llama.cpp no longer reads{other}; take another quantization, such as Q4_0"
    if type_id >= _FIRST_FORK_TYPE:
        return (
            f"type number {type_id}, which belongs to a fork of llama.cpp, such as ik_llama.cpp; "
            "take a quantization made with llama.cpp itself"
        )
    return (
        f"type number {type_id}, which is newer than the installed llama.cpp, or from a fork; "
        f"take another quantization, or {UPGRADE_ADVICE}"
    )
