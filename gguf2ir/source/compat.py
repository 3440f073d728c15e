"""Files from Ollama's own converter, which differ from those that llama.cpp's converter writes."""

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source.header import TensorInfo
from gguf2ir.source.model import GgufModel

ADVICE = "some of Ollama's files suit only its own engine, so take a GGUF of the same model from the Hub"

_ENCODER_PREFIXES = ("v.", "a.", "mm.")  # vision, audio, and the projectors that join them to the text model
# llama.cpp would silently ignore these keys, and use its default RoPE settings.
_UNREAD_KEY_PREFIXES = ("rope.global.", "rope.local.", "rope.swa.")


def text_tensors(model: GgufModel, reporter: Reporter) -> list[TensorInfo]:
    """llama.cpp refuses a file with tensors that it has no use for, so it must be given only these."""
    tensors = [tensor for name, tensor in model.tensors.items() if not name.startswith(_ENCODER_PREFIXES)]
    if left_out := len(model.tensors) - len(tensors):
        reporter.notice(
            f"Left out {left_out} tensors for images or sound: the export takes text only, "
            "and reads the file's settings as llama.cpp does, which may differ from Ollama."
        )
        model.load_advice = ADVICE
    return tensors


def require_known_settings(model: GgufModel) -> None:
    prefixes = tuple(f"{model.architecture}.{prefix}" for prefix in _UNREAD_KEY_PREFIXES)
    for key in model.metadata:
        if key.startswith(prefixes):
            raise UnsupportedModelError(f"llama.cpp would ignore the setting {key!r} and compute wrongly: {ADVICE}.")
