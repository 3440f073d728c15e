"""A PEFT LoRA adapter as a GGUF one, which llama.cpp can apply too. All of it is converted, or it is refused."""

import json
import math
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gguf2ir.errors import OptionError
from gguf2ir.progress import Reporter
from gguf2ir.source.checkpoints import as_tensor, read_floats
from gguf2ir.source.converters import QUERIES_AND_KEYS, module_of, treatment_of
from gguf2ir.source.model import GgufModel
from gguf2ir.source.rewrite import Rewrite

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# The prefixes are those of text models, and of the language model within a multimodal one.
_MODULE = re.compile(r"(?:model|model\.language_model|language_model\.model)\.layers\.(\d+)\.(.+)")
_MATRIX = re.compile(r"blk\.(\d+)\.(.+)\.weight")
_NOT_A_SUM = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora")
_CHANGES_THE_BASE = ("pissa", "olora", "corda")
_CONVERT = "convert it with llama.cpp's convert_lora_to_gguf.py, or merge it with PEFT before making the GGUF"


def adapter_gguf(model: GgufModel, path: Path) -> Path:
    """`path` if it is a GGUF. For a PEFT folder or its weights, a converted copy that lasts as long as `model`."""
    if not (path.is_dir() or path.suffix == ".safetensors"):
        return path
    weights = path / _WEIGHTS if path.is_dir() else path
    config, file = _read_config(weights.with_name(_CONFIG)), Rewrite(model)
    file.values = {"general.architecture": model.architecture, "general.type": "adapter", "adapter.type": "lora"}
    file.tensors = {}
    for module, (down, up) in _pairs(weights).items():
        target = _target(model, module, weights)
        if down.ndim != 2 or (*up.shape, down.shape[1]) != _product_shape(model, target, rank=len(down)):
            _refuse(weights, f"{module} does not fit {target}", "it was made for another model")
        scaled = _in_order_of_gguf(model, target, up) * np.float32(_scaling(config, module, len(down), weights))
        file.tensors |= {f"{target}.lora_a": as_tensor(down), f"{target}.lora_b": as_tensor(scaled)}
    folder = Path(tempfile.mkdtemp(prefix="gguf2ir-"))
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    file.write(folder / path.name, Reporter(), preview=False)
    return folder / path.name


def _refuse(path: Path, cause: str, advice: str = _CONVERT) -> NoReturn:
    raise OptionError(f"Cannot merge {path}: {cause}; {advice}.")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise OptionError(f"Cannot read {path}, which holds the adapter's scale: {error.strerror}.") from error
    except ValueError as error:
        raise OptionError(f"{path} is not valid JSON ({error}).") from error
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        _refuse(path, "its peft_type is not LORA", "merge it with PEFT before making the GGUF")
    unusual = [key for key in _NOT_A_SUM if config.get(key)]
    unusual += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if unusual:
        _refuse(path, f"with its {unusual[0]} it is no plain LoRA", "merge it with PEFT before making the GGUF")
    return config


def _pairs(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A and B by module. B starts as zeros, and stays so where training did not reach, as in a vision tower."""
    halves: dict[str, dict[str, np.ndarray]] = {}
    for name, values in sorted(read_floats(path).items()):
        if not (match := _HALF.fullmatch(name)):
            _refuse(path, f"{name} is not half of a LoRA pair on a projection")
        halves.setdefault(match[1], {})[match[2]] = values
    if lone := [module for module, pair in halves.items() if len(pair) < 2]:
        _refuse(path, f"half of its pair for {lone[0]} is missing", "get the file again")
    if not (pairs := {module: (pair["A"], pair["B"]) for module, pair in halves.items() if pair["B"].any()}):
        _refuse(path, "it changes nothing", "give a trained adapter")
    return pairs


def _target(model: GgufModel, module: str, path: Path) -> str:
    """The model's tensor for a module, if it is known how the converter made the one from the other."""
    wanted, treatment = _MODULE.fullmatch(module), treatment_of(model)
    matrices = (match for match in map(_MATRIX.fullmatch, model.tensors) if match and wanted and match[1] == wanted[1])
    target = next((each[0] for each in matrices if wanted and module_of(model, each[1], each[2]) == wanted[2]), None)
    if target is None:
        _refuse(path, f"gguf2ir knows no matrix of this model that is {module}")
    is_moved = treatment != "copied" and target.endswith(QUERIES_AND_KEYS)
    if treatment is None or (is_moved and (treatment != "interleaved" or "attn_qkv" in target)):
        _refuse(path, f"gguf2ir does not know how the converter changes {module} for {model.architecture}")
    return target


def _product_shape(model: GgufModel, target: str, rank: int) -> tuple[int, ...]:
    *rows, columns = model.tensors[target].shape
    return *rows, rank, columns


def _in_order_of_gguf(model: GgufModel, target: str, up: np.ndarray) -> np.ndarray:
    if treatment_of(model) == "copied" or not target.endswith(QUERIES_AND_KEYS):
        return up
    key, layer = f"{model.architecture}.attention.head_count", int(target.split(".")[1])
    counts = np.ravel(model.metadata.get(key + "_kv" * (".attn_k." in target), model.metadata[key]))
    heads = int(counts[layer if len(counts) > 1 else 0])
    return up.reshape(heads, 2, -1, up.shape[1]).swapaxes(1, 2).reshape(up.shape)


def _scaling(config: Mapping[str, Any], module: str, rank: int, path: Path) -> float:
    """PEFT's own: alpha over the rank or its root. `alpha_pattern` has other alphas, by the ends of modules' names."""
    try:
        patterns = dict(config.get("alpha_pattern") or {})
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = float(next(own, config.get("lora_alpha", math.nan)))
    except (TypeError, ValueError, re.error):
        alpha = math.nan
    if not math.isfinite(alpha):
        _refuse(path, f"its {_CONFIG} gives no lora_alpha for {module}", "get that file again")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
