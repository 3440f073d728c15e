"""The parameters of ggml's ops, by name. Fields are in the order in which ggml.c writes them into `op_params`."""

import io
import struct
from typing import Any, NamedTuple, TypeVar, get_args

Params = TypeVar("Params", bound=tuple)


def read(layout: type[Params], op_params: bytes) -> Params:
    """Each number takes 32 bits."""
    stream = io.BytesIO(op_params)

    def take(kind: Any) -> Any:
        if parts := get_args(kind):
            return tuple(map(take, parts))
        return kind(*struct.unpack("f" if kind is float else "i", stream.read(4)))

    return layout(*map(take, layout.__annotations__.values()))


class Arange(NamedTuple):
    start: float
    stop: float
    step: float


class Argsort(NamedTuple):
    descending: bool


class Clamp(NamedTuple):
    low: float
    high: float


class Concat(NamedTuple):
    axis: int  # counted from the innermost


class Fill(NamedTuple):
    value: float


class FlashAttention(NamedTuple):
    scale: float
    max_bias: float  # ALiBi's
    softcap: float


class GatedLinearAttention(NamedTuple):
    scale: float


class Glu(NamedTuple):
    function: int
    swapped: bool  # the second half of the operand is the gate
    alpha: float
    limit: float


class HyperConnectionComb(NamedTuple):
    epsilon: float
    iterations: int


class HyperConnectionPre(NamedTuple):
    scale: float
    gated: bool


class Im2col(NamedTuple):
    strides: tuple[int, int]  # across, then down
    padding: tuple[int, int]
    dilation: tuple[int, int]
    is_2d: bool


class LeakyRelu(NamedTuple):
    slope: float


class Norm(NamedTuple):
    epsilon: float


class Pad(NamedTuple):
    margins: tuple[tuple[int, int], tuple[int, int], tuple[int, int], tuple[int, int]]  # (before, after), by axis
    circular: bool


class Pool1d(NamedTuple):
    average: bool  # else the maximum
    width: int
    stride: int
    padding: int


class Pool2d(NamedTuple):
    average: bool
    window: tuple[int, int]  # across, then down
    strides: tuple[int, int]
    padding: tuple[int, int]


class Rope(NamedTuple):
    unused: int
    dimensions: int
    mode: int
    keeps_fractions: bool  # YaRN's correction range is not rounded
    original_context: int
    base: float
    scale: float
    extrapolation: float
    magnitude: float
    beta_fast: float
    beta_slow: float
    sections: tuple[int, int, int, int]  # M-RoPE's
    offset: int


class Scale(NamedTuple):
    scale: float
    bias: float


class Softmax(NamedTuple):
    scale: float
    max_bias: float


class Upscale(NamedTuple):
    mode: int  # with its flags


class Xielu(NamedTuple):
    function: int
    alpha_n: float
    alpha_p: float
    beta: float
    epsilon: float
