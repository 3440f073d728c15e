"""Files from Ollama's own converter, which puts image and sound encoders in the model's file.

llama.cpp refuses a file with tensors that it has no use for, so it is given a copy without them.
"""

import struct
from pathlib import Path

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source.header import MAGIC, TensorInfo
from gguf2ir.source.model import GgufModel, open_gguf
from gguf2ir.source.stand_in import write_stand_in

ADVICE = "some of Ollama's files suit only its own engine, so take a GGUF of the same model from the Hub"

_ENCODER_PREFIXES = ("v.", "a.", "mm.")  # vision, audio, and the projectors that join them to the text model
# llama.cpp would pass over these keys without a word, and rotate by its defaults.
_UNREAD_KEY_PREFIXES = ("rope.global.", "rope.local.", "rope.swa.")
_COPY_STEP = 16 * 2**20


def text_tensors(model: GgufModel) -> list[TensorInfo]:
    return [tensor for name, tensor in model.tensors.items() if not name.startswith(_ENCODER_PREFIXES)]


def is_bundle(model: GgufModel) -> bool:
    return len(model.paths) == 1 and 0 < len(text_tensors(model)) < len(model.tensors)


def require_known_settings(model: GgufModel) -> None:
    prefixes = tuple(f"{model.architecture}.{prefix}" for prefix in _UNREAD_KEY_PREFIXES)
    for key in model.metadata:
        if key.startswith(prefixes):
            raise UnsupportedModelError(f"llama.cpp would ignore the setting {key!r} and compute wrongly: {ADVICE}.")


def text_model(model: GgufModel, target: Path, reporter: Reporter, *, preview: bool) -> GgufModel:
    """Write the text model to `target`, and open it. A preview does without the weights."""
    tensors = text_tensors(model)
    header, size = _header_and_size(model, tensors)
    if preview:
        write_stand_in(target, header, size, lambda table: model.tensor_bytes(table.name).tobytes())
    else:
        with target.open("wb") as file:
            file.write(header)
            for tensor in tensors:
                data = model.tensor_bytes(tensor.name)
                for start in range(0, len(data), _COPY_STEP):
                    file.write(data[start : start + _COPY_STEP].data)
                    reporter.progress("Separating the text model", file.tell(), size)
                file.write(bytes(-len(data) % model.header.alignment))
    reporter.notice(
        f"Left out {len(model.tensors) - len(tensors)} tensors for images or sound: the export takes text only, "
        "and reads the file's settings as llama.cpp does, which may differ from Ollama."
    )
    copy = open_gguf(target)
    copy.origin, copy.adapter_paths = model.origin, model.adapter_paths
    copy.generation_overrides = model.generation_overrides
    return copy


def _header_and_size(model: GgufModel, tensors: list[TensorInfo]) -> tuple[bytes, int]:
    """The padded header of a file with only these tensors, and the size of all that file."""
    header = model.header
    pieces = [MAGIC, struct.pack("<IQQ", header.version, len(tensors), len(header.metadata))]
    with model.paths[0].open("rb") as file:
        file.seek(header.metadata_span.start)
        pieces.append(file.read(len(header.metadata_span)))
    offset = 0
    for tensor in tensors:
        name, sizes = tensor.name.encode(), tensor.shape[::-1]
        layout = f"<Q{len(name)}sI{len(sizes)}QIQ"
        pieces.append(struct.pack(layout, len(name), name, len(sizes), *sizes, tensor.type_id, offset))
        offset += tensor.nbytes + -tensor.nbytes % header.alignment
    start = b"".join(pieces)
    start += bytes(-len(start) % header.alignment)
    return start, len(start) + offset
