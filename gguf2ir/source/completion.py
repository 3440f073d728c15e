"""Add to an embedder or a reranker what its conversion to GGUF left out: its pooling, or BERT's pooler."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from gguf2ir.errors import OptionError
from gguf2ir.ggml.types import type_traits
from gguf2ir.progress import Reporter
from gguf2ir.source.checkpoints import as_tensor, read_floats
from gguf2ir.source.model import GgufFile, GgufModel
from gguf2ir.source.rewrite import Rewrite

PoolingChoice = Literal["mean", "cls", "last", "none"]  # "none": the model generates text, whatever it is called
GENERATION_TAG = "text-generation"
RANKING = 4  # a reranker's pooling type

_POOLING = "{}.pooling_type"
_POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}
_FIRST_LAYER, _SCORE = "cls.weight", "cls.output.weight"
_HEAD = re.compile(r"(?:\w+\.)?(pooler\.dense|classifier)\.(weight|bias)")
_LEAST_COSINE = 0.98  # of a row and its copy in 4 bits or more


def completed(
    model: GgufModel,
    folder: Path,
    reporter: Reporter,
    *,
    pooling: PoolingChoice | None = None,
    checkpoint: Path | None = None,
    preview: bool = False,
    require_room: Callable[[int], None] = lambda size: None,
) -> GgufModel:
    """`model` if there is nothing to add, or else a copy in `folder`, which llama.cpp reads as we do."""
    file = Rewrite(model)
    if pooling:
        _set_pooling(file, pooling)
    if checkpoint:
        _add_pooler(file, checkpoint, may_read=not preview)
    if not (file.changes_metadata or file.changes_tensors):
        return model
    if not preview:
        require_room(sum(tensor.nbytes for tensor in file.tensors.values()))
    file.write(folder / "completed", reporter, preview=preview)
    return replace(model, files=[GgufFile(folder / "completed")])


def is_reranker(model: GgufModel) -> bool:
    """A square `cls` alone is no scoring head: it is what the converter leaves of a masked language model's."""
    is_ranking = model.integer(_POOLING.format(model.architecture)) == RANKING
    return is_ranking or _SCORE in model.tensors or scores_in_first_layer(model)


def scores_in_first_layer(model: GgufModel) -> bool:
    return _FIRST_LAYER in model.tensors and model.tensors[_FIRST_LAYER].shape[:-1] in ((), (1,))


def tags_of(model: GgufModel) -> list[str]:
    tags = model.metadata.get("general.tags", ())
    return [str(tag).lower() for tag in np.ravel(tags)]


def _set_pooling(file: Rewrite, pooling: PoolingChoice) -> None:
    if is_reranker(file.model) and (_SCORE in file.tensors or _FIRST_LAYER in file.tensors):
        raise OptionError(f"{file.model.name} is a reranker, whose head pools for itself; leave out --pooling.")
    if pooling == "none":
        file.remove(_POOLING)
        if GENERATION_TAG not in (tags := tags_of(file.model)):
            file.set("general.tags", [*tags, GENERATION_TAG])
    elif file.get(_POOLING) != _POOLING_TYPES[pooling]:
        file.set(_POOLING, _POOLING_TYPES[pooling])


def _add_pooler(file: Rewrite, checkpoint: Path, may_read: bool) -> None:
    """llama.cpp applies `cls` and tanh before the score, which is just what the pooler is."""
    model = file.model
    if _SCORE not in model.tensors or _FIRST_LAYER in model.tensors:
        raise OptionError(f"{model.name} is no reranker to which a pooler can be added; leave out --checkpoint.")
    found = read_floats(checkpoint, _HEAD.fullmatch)
    head = {_HEAD.sub(r"\1.\2", name): values for name, values in found.items()}
    width = model.tensors[_SCORE].shape[-1]
    shapes = {"pooler.dense.weight": (width, width), "pooler.dense.bias": (width,)}
    advice = "give the model.safetensors that this GGUF was made from"
    for name, shape in shapes.items():
        if name not in head or head[name].shape != shape:
            raise OptionError(f"{checkpoint} has no {name} of the shape {list(shape)}; {advice}.")
        file.tensors[name.replace("pooler.dense", "cls")] = as_tensor(head[name])
    if may_read and not _is_same(_scoring_weights(model), head.get("classifier.weight", np.zeros(0)).ravel()):
        raise OptionError(f"The classifier in {checkpoint} is not that of {model.name}; {advice}.")


def _scoring_weights(model: GgufModel) -> np.ndarray:
    tensor, stored = model.tensors[_SCORE], model.tensor_bytes(_SCORE)
    if not (to_float := type_traits(tensor.type_id).to_float):
        return stored.view(np.float32)
    values = np.empty(tensor.shape, np.float32)
    to_float(stored.ctypes.data, values.ctypes.data, values.size)
    return values.ravel()


def _is_same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(ours @ theirs >= _LEAST_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))
