"""Copy a model into the form that llama.cpp can map: one file, the usual alignment, and only the given tensors."""

import struct
from pathlib import Path

from gguf2ir.progress import Reporter
from gguf2ir.source.header import DEFAULT_ALIGNMENT, MAGIC, TensorInfo
from gguf2ir.source.model import GgufModel, open_gguf
from gguf2ir.source.stand_in import write_stand_in

_STEP = 16 * 2**20


def is_misaligned(model: GgufModel) -> bool:
    """GGUF allows any alignment, but llama.cpp aborts where the tensors that it maps lie off the usual one."""
    return any(tensor.offset % DEFAULT_ALIGNMENT for tensor in model.tensors.values())


def copy_model(
    model: GgufModel, tensors: list[TensorInfo], target: Path, reporter: Reporter, *, preview: bool
) -> GgufModel:
    """Write the copy to `target`, and open it. A preview does without the weights."""
    header, size = _header_and_size(model, tensors)
    if preview:
        write_stand_in(target, header, size, lambda table: model.tensor_bytes(table.name).tobytes())
    else:
        with target.open("wb") as file:
            file.write(header)
            for tensor in tensors:
                for start in range(0, tensor.nbytes, _STEP):
                    file.write(model.tensor_bytes(tensor.name, start, start + _STEP).data)
                    reporter.progress("Copying the model for llama.cpp", file.tell(), size)
                file.write(_padding(tensor.nbytes))
    copy = open_gguf(target)
    copy.origin, copy.adapter_paths = model.origin, model.adapter_paths
    copy.generation_overrides = model.generation_overrides
    return copy


def _header_and_size(model: GgufModel, tensors: list[TensorInfo]) -> tuple[bytes, int]:
    """The copy's padded header, and the size of its whole file."""
    spans = [span for key, span in model.header.spans.items() if not key.startswith(("general.alignment", "split."))]
    pieces = [MAGIC, struct.pack("<IQQ", model.header.version, len(tensors), len(spans))]
    with model.paths[0].open("rb") as file:
        for span in spans:
            file.seek(span.start)
            pieces.append(file.read(len(span)))
    offset = 0
    for tensor in tensors:
        name, sizes = tensor.name.encode(), tensor.shape[::-1]
        layout = f"<Q{len(name)}sI{len(sizes)}QIQ"
        pieces.append(struct.pack(layout, len(name), name, len(sizes), *sizes, tensor.type_id, offset))
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    header = b"".join(pieces)
    header += _padding(len(header))
    return header, len(header) + offset


def _padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)
