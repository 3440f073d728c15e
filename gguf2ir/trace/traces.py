"""What llama.cpp was asked to compute, and the ggml graph that it built, as plain data."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np

# A two-way image is decoded without causal attention. A draft head is given tokens and, as their states, embeddings.
Batch = Literal["text", "image", "two-way image", "eagle3", "mtp"]
IMAGE_BATCHES = ("image", "two-way image")


class Leaf(StrEnum):
    """The op given to a tensor that no op made."""

    WEIGHT = "WEIGHT"
    INPUT = "INPUT"
    CACHE = "CACHE"


class TracedTensor(NamedTuple):
    """One ggml tensor. `sizes` and `strides` run from the innermost axis outwards, and count elements."""

    op: str
    name: str
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    params: bytes
    sources: tuple[int | None, ...]
    base: int | None  # the tensor whose memory this one views or overwrites
    offset: int
    is_output: bool


@dataclass(frozen=True)
class Probe:
    """A batch to trace: `tokens` at consecutive positions from `start`, after token 0 at the `cached` positions.

    For an image, llama.cpp is given `embeddings` in place of the tokens.
    """

    tokens: tuple[int, ...]
    start: int = 0
    cached: tuple[int, ...] = ()
    batch: Batch = "text"

    @property
    def positions(self) -> np.ndarray:
        return self.start + np.arange(len(self.tokens))

    @property
    def position_rows(self) -> np.ndarray:
        """M-RoPE's four: time, row, column and an unused one. An image's all differ, so that they can be told apart."""
        rows = np.outer((1, 1, 1, 0), self.positions)
        return rows + np.array([[0], [3], [8], [0]]) if self.batch in IMAGE_BATCHES else rows

    def embeddings(self, width: int) -> np.ndarray:
        return np.add.outer(self.tokens, np.arange(width) / width).astype(np.float32)

    @property
    def keys(self) -> np.ndarray:
        """The positions of the cached tokens and of the batch."""
        return np.concatenate([np.array(self.cached, int), self.positions])

    @property
    def has_whole_past(self) -> bool:
        return len(self.cached) == self.start

    def finished_blocks(self, period: int) -> np.ndarray:
        """The numbers of the blocks of `period` tokens that end in this batch."""
        return self.positions[(self.positions + 1) % period == 0] // period


@dataclass(frozen=True)
class Trace:
    """Tensors in the order of computation, each after its sources, and the values that the inputs held."""

    probe: Probe
    tensors: list[TracedTensor]
    inputs: dict[int, np.ndarray]
