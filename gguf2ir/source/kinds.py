"""Tell a language model from the other things that are kept in GGUF files."""

from gguf2ir.errors import SourceError
from gguf2ir.source.model import GgufModel


def describe_companion(model: GgufModel) -> str | None:
    """What the file is, and what to do, if it only accompanies a model."""
    kind = model.text("general.type")
    if kind == "adapter" or "adapter.type" in model.metadata:
        return "a LoRA adapter, not a model; give the model that it was trained on, and pass this file with --lora"
    if kind == "imatrix" or "imatrix.chunk_count" in model.metadata:
        return "an importance matrix, not a model; give the model, and pass this file with --imatrix"
    if kind in ("mmproj", "projector") or model.architecture == "clip":
        return "a vision or audio projector, not a language model; give the larger file that comes with it"
    if model.architecture == "controlvector":
        return "a control vector, not a model; give the model that it was made for"
    return None


def require_language_model(model: GgufModel) -> None:
    if companion := describe_companion(model):
        raise SourceError(f"{model.origin} is {companion}.")
    if not model.architecture:
        raise SourceError(f"{model.origin} names no architecture, so it is no model for llama.cpp; give one that is.")
