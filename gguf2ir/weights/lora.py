"""LoRA adapters in GGUF, as changes to the model's tensors. They are scaled as llama.cpp scales them."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gguf2ir.errors import OptionError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, open_gguf
from gguf2ir.source.peft import adapter_gguf
from gguf2ir.system.arguments import user_path
from gguf2ir.weights.rows import Delta, Rows

_EMBEDDING = "token_embd.weight"


@dataclass(frozen=True)
class Adapter:
    path: Path
    scale: float = 1.0


def parse_adapter(given: str | os.PathLike[str]) -> Adapter:
    """`PATH` or `PATH:SCALE`, of a GGUF or a PEFT folder. One that exists is taken whole, colons and all."""
    whole = user_path(given)
    if os.fspath(given) and whole.exists():
        return Adapter(whole.absolute())
    name, _, number = os.fspath(given).rpartition(":")
    path = user_path(name)
    if not (name and path.exists()):
        raise OptionError(f"There is no LoRA adapter at {os.fspath(given)}; give FILE or FILE:SCALE.")
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise OptionError(f"The scale of LoRA adapter {name} must be a number such as 0.5, not {number!r}.")
    return Adapter(path.absolute(), scale)


def merge_adapters(
    model: GgufModel, llama: LlamaProcess, adapters: Sequence[Adapter], reporter: Reporter
) -> dict[str, list[Delta]]:
    """What the adapters add to each tensor. From here on `llama` applies them too, to calibrate and to verify."""
    adapters = [Adapter(adapter_gguf(model, adapter.path), adapter.scale) for adapter in adapters]
    deltas = _deltas(model, adapters, reporter)
    if not deltas:
        return {}
    adapted = llama.load_adapters([(str(adapter.path), adapter.scale) for adapter in adapters])
    if ignored := [target for target in deltas if target not in adapted]:
        reporter.notice(
            f"llama.cpp applies no adapter to {len(ignored)} of the {len(deltas)} adapted matrices, such as "
            f"{ignored[0]}, so these are not merged either.",
            code="adapter-ignored",
        )
    return {target: changes for target, changes in deltas.items() if target in adapted}


def _deltas(model: GgufModel, adapters: Sequence[Adapter], reporter: Reporter) -> dict[str, list[Delta]]:
    deltas: dict[str, list[Delta]] = defaultdict(list)
    for adapter in adapters:
        file = open_gguf(adapter.path)
        _check_header(model, file)
        for target in _targets(file, reporter):
            _check_target(model, file, target)
            if adapter.scale:
                deltas[target].append(_LowRank(file, target, _factors(model, file, target, adapter.scale)))
    return dict(deltas)


class _LowRank:
    """`factor · B · A`, with one pair of matrices and one factor for each matrix of a stack."""

    def __init__(self, file: GgufModel, target: str, factors: np.ndarray) -> None:
        self._path = file.paths[0]
        self._file = file
        self._target = target
        self._factors = factors

    @cached_property
    def _file(self) -> GgufModel:
        return open_gguf(self._path)

    def __getstate__(self) -> dict[str, Any]:
        """Calibration takes deltas to another process, which opens the file anew."""
        return {key: value for key, value in vars(self).items() if key != "_file"}

    def rows(self, indices: np.ndarray) -> np.ndarray:
        first, second = f"{self._target}.lora_a", f"{self._target}.lora_b"
        a = Rows(self._file, first)
        if self._target.endswith(_EMBEDDING):  # A has a row for each token, and B is not transposed
            b = Rows(self._file, second)
            return Rows(self._file, first, indices).values(0, len(indices)) @ b.values(0, b.count).T * self._factors[0]
        b_rows = Rows(self._file, second, indices, stacked=False).values(0, len(indices))
        matrices = indices // self._file.tensors[second].shape[-2]
        delta = np.empty((len(indices), a.columns), np.float32)
        for matrix in np.unique(matrices):
            a_rows, chosen = a.values(matrix * a.height, (matrix + 1) * a.height), matrices == matrix
            delta[chosen] = (b_rows[chosen] * self._factors[matrix]) @ a_rows
        return delta


def _refuse(file: GgufModel, reason: str) -> NoReturn:
    raise OptionError(f"Cannot merge {file.paths[0]}: {reason}.")


def _check_header(model: GgufModel, file: GgufModel) -> None:
    if (file.text("general.type"), file.text("adapter.type")) != ("adapter", "lora"):
        _refuse(file, "it is not a LoRA adapter; make one with llama.cpp's convert_lora_to_gguf.py")
    if file.architecture != model.architecture:
        _refuse(file, f"it is an adapter for a {file.architecture} model, and this model is a {model.architecture}")
    if len(file.metadata.get("adapter.alora.invocation_tokens", ())):
        _refuse(file, "it is an activated LoRA, which applies only after its trigger tokens")
    if "prism.hadamard.version" in model.metadata:
        _refuse(file, "the model's weights are stored in a rotated basis, and the adapter's are not")


def _targets(file: GgufModel, reporter: Reporter) -> list[str]:
    targets: dict[str, None] = {}
    for name in file.tensors:
        target, _, suffix = name.rpartition(".")
        if suffix in ("lora_a", "lora_b"):
            targets[target] = None
        elif name.endswith("_norm.weight"):
            reporter.notice(
                f"The norm weights in {file.paths[0].name} are not merged; llama.cpp ignores them too.",
                code="adapter-ignored",
            )
        else:
            _refuse(file, f"its tensor {name} is not half of a LoRA pair")
    if not targets:
        _refuse(file, "it holds no LoRA tensors")
    return list(targets)


def _check_target(model: GgufModel, file: GgufModel, target: str) -> None:
    if f"{target}.lora_a" not in file.tensors or f"{target}.lora_b" not in file.tensors:
        _refuse(file, f"half of its pair for {target} is missing")
    if target not in model.tensors:
        _refuse(file, f"it changes {target}, which this model does not have; it was made for another model")
    shape = model.tensors[target].shape
    a, b = (file.tensors[f"{target}.lora_{half}"].shape for half in "ab")
    *stack, rows, columns = shape if len(shape) > 1 else (1, *shape)
    rank = b[-1]
    expected: tuple[tuple[int, ...], ...]
    if target.endswith(_EMBEDDING):
        expected = (rows, rank), (columns, rank)
    else:
        expected = (*stack, rank, columns), (*stack, rows, rank)
    if (a, b) != expected:
        _refuse(file, f"its shapes {a} and {b} do not fit {target}, which is {shape}; it was made for another model")
    if target == _EMBEDDING and "output.weight" not in model.tensors:
        _refuse(file, "it changes the embedding, which this model also uses as its head; llama.cpp cannot apply it")


def _factors(model: GgufModel, file: GgufModel, target: str, scale: float) -> np.ndarray:
    alpha = file.metadata.get("adapter.lora.alpha", 0.0)
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        _refuse(file, "its adapter.lora.alpha is not a number")
    rank = file.tensors[f"{target}.lora_b"].shape[-1]
    factors = np.full(Rows(model, target).matrices, scale * alpha / rank if alpha else scale, np.float32)
    # Some tensors have a scale of their own, which llama.cpp applies to the product but not to the adapter's.
    own_name = target.removesuffix(".weight") + ".scale"
    if own_name in model.tensors:
        own = Rows(model, own_name)
        own_scales = own.values(0, own.count).reshape(-1)
        if own_scales.size not in (1, factors.size) or not own_scales.all():
            _refuse(file, f"{own_name} would scale the merged change in a way that cannot be undone")
        factors /= own_scales
    return factors
