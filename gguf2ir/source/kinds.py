"""Say what a file is when it is not a language model, and what to do with it."""

import codecs
from collections.abc import Mapping
from typing import Any

_GET_GGUF = "get a GGUF of this model, or make one with llama.cpp's convert_hf_to_gguf.py"
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # "ggml", "ggmf", "ggjt" and "ggla" as little-endian words


def describe_other_format(start: bytes) -> str:
    """What a file that begins with `start` is, and what to do, as the rest of a sentence about it."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not start:
        return "is empty; download it again"
    if b"GGUF".startswith(start):
        return "is cut short: it ends inside its header; download it again"
    if start.startswith(_OLD_GGML_MAGICS):
        return f"is in the old GGML format, which llama.cpp no longer reads; {_GET_GGUF}"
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


def describe_non_model(metadata: Mapping[str, Any]) -> str | None:
    """The same for a GGUF file. None for a language model."""
    kind, architecture = str(metadata.get("general.type")), str(metadata.get("general.architecture"))
    if kind == "adapter" or "adapter.type" in metadata:
        return "a LoRA adapter, not a model; give the model that it was trained on, and pass this file with --lora"
    if kind == "imatrix" or "imatrix.chunk_count" in metadata:
        return "an importance matrix, not a model; give the model, and pass this file with --imatrix"
    if kind in ("mmproj", "projector") or architecture == "clip":
        return "a vision or audio projector, not a language model; give the larger file that comes with it"
    if architecture == "controlvector":
        return "a control vector, not a model; give the model that it was made for"
    return None
