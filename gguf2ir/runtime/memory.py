"""The memory that a loaded export takes, estimated from the states of its graph.

The states already account for shared caches, MLA and layers without attention. A sliding window saves nothing: every
backend of GenAI keeps the keys and values that have left it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import openvino as ov

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.weights import Profile

RUNTIME_BYTES = 250_000_000  # Python, OpenVINO, the tokenizer and the activations of a short prompt
_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1.25, "i8": 1.25, "u4": 0.75}  # of a number, with scales and zero points
_PRECISION = ["runtime_options", "KV_CACHE_PRECISION"]
_DEFAULT_PRECISION = "u8"  # A GPU's own is i8, or less.
# Measured: the CPU keeps the cache of an attention that it does not fuse in f32, and copies it several times.
_UNFUSED_BYTES = 21
_STATE_BYTES = 2 * 4  # A recurrent state is read from one f32 buffer and written to another.


@dataclass(frozen=True)
class Cache:
    bytes_per_token: int  # of keys and values
    fixed_bytes: int  # of recurrent states

    @classmethod
    def of(cls, model: ov.Model, graph: Graph, profile: Profile, is_paged: bool) -> Self:
        growing, fixed = _state_numbers(model)
        return cls(math.ceil(growing * _bytes_per_number(graph, profile, is_paged)), fixed * _STATE_BYTES)

    def bytes_at(self, tokens: int) -> int:
        return self.fixed_bytes + tokens * self.bytes_per_token

    def tokens_within(self, room: int, most: int) -> int:
        if room < self.fixed_bytes:
            return 0
        return min((room - self.fixed_bytes) // self.bytes_per_token, most) if self.bytes_per_token else most


def paged_bytes_per_token(model_path: Path, properties: Mapping[str, Any]) -> int:
    model = ov.Core().read_model(model_path)
    own = model.get_rt_info(_PRECISION).astype(str) if model.has_rt_info(_PRECISION) else _DEFAULT_PRECISION
    return max(math.ceil(_state_numbers(model)[0] * _BYTES[properties.get(_PRECISION[1], own)]), 1)


def _state_numbers(model: ov.Model) -> tuple[int, int]:
    """Those that each token adds, and those of a fixed count."""
    growing = fixed = 0
    for variable in model.get_variables():
        _batch, *sizes = variable.get_info().data_shape
        numbers = math.prod(size.get_length() for size in sizes if size.is_static)
        if all(size.is_static for size in sizes):
            fixed += numbers
        else:
            growing += numbers
    return growing, fixed


def _bytes_per_number(graph: Graph, profile: Profile, is_paged: bool) -> float:
    if profile.device == "NPU":  # Its prefill and decoding graphs order the values differently, so each has a copy.
        return 2 * _BYTES["f16"]
    size = _BYTES[profile.runtime_options.get("KV_CACHE_PRECISION", _DEFAULT_PRECISION)]
    if profile.device == "GPU" or is_paged:
        return size
    if any(isinstance(node.op, ops.Attention) and node.op.softcap for node in graph.nodes()):
        return _UNFUSED_BYTES
    return 2 * size  # The CPU's stateful cache doubles whenever it is full.
