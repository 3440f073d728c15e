"""The graph's ops. Shapes and axes are those of one token; batch and length are implied."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gguf2ir.results import Pooling

UnaryFunction = Literal[
    "abs", "ceil", "cos", "elu", "exp", "floor", "gelu", "gelu_erf", "gelu_quick", "hardsigmoid", "hardswish", "log",
    "neg", "relu", "round", "sgn", "sigmoid", "silu", "sin", "softplus", "sqr", "sqrt", "step", "tanh",
]  # fmt: skip
BinaryFunction = Literal["add", "sub", "mul", "div"]
HIDDEN_STATES = "hidden_states"  # the input through which a draft head reads its model


class Op:
    """What a node computes. Its fields are the op's attributes."""


@dataclass(frozen=True)
class Input(Op):
    """An input of the exported model. Positions, the attention mask and the beams' order are implied."""

    name: str


@dataclass(frozen=True)
class ImageFeatures(Op):
    """Deepstack: one of the `count` extra embeddings that a token of an image has. Zeros for text."""

    number: int
    count: int


@dataclass(frozen=True)
class ReplaceIds(Op):
    """(id) -> `by` if it is one of `ids` or lies beyond a vocabulary of this `size`, else itself."""

    ids: tuple[int, ...]
    size: int
    by: int


@dataclass(frozen=True)
class Positions(Op):
    """How many whole `period`s fit into the token's position plus `offset`, or else the `remainder`."""

    offset: int = 0
    period: int = 1
    remainder: bool = False


@dataclass(frozen=True, eq=False)
class Constant(Op):
    values: np.ndarray


@dataclass(frozen=True)
class Rows:
    """The rows of a weight matrix, or of each matrix of a stack: those in `order`, or else all."""

    tensor: str
    order: tuple[int, ...] | None = None

    def pick(self, rows: np.ndarray) -> "Rows":
        order = rows if self.order is None else np.array(self.order)[rows]
        return Rows(self.tensor, tuple(order.tolist()))


@dataclass(frozen=True)
class Lookup(Op):
    """(ids) -> the matrix's rows at those ids."""

    matrix: Rows


@dataclass(frozen=True)
class Linear(Op):
    """(x) -> x · matrixᵀ."""

    matrix: Rows


@dataclass(frozen=True)
class HeadLinear(Op):
    """(x [heads, in]) -> each head times its own matrix of the stack."""

    stack: Rows


@dataclass(frozen=True)
class ExpertLinear(Op):
    """(x [in] or [slots, in], ids [slots]) -> each slot times the matrix that its id chooses from `count`."""

    stack: Rows
    count: int


@dataclass(frozen=True)
class MatMul(Op):
    """(a, b) -> a · bᵀ over the last two axes."""


@dataclass(frozen=True)
class Unary(Op):
    function: UnaryFunction


@dataclass(frozen=True)
class Binary(Op):
    """Operands broadcast as in NumPy."""

    function: BinaryFunction


@dataclass(frozen=True)
class Affine(Op):
    scale: float
    bias: float = 0.0


@dataclass(frozen=True)
class Clamp(Op):
    low: float
    high: float


@dataclass(frozen=True)
class Gated(Op):
    """(gate, up) -> function(gate) · up."""

    function: UnaryFunction


@dataclass(frozen=True)
class ClampedSwish(Op):
    """(gate, up) -> g · sigmoid(beta · g) · (clamp(up, low, high) + shift), with g = min(gate, gate_limit)."""

    beta: float
    gate_limit: float = np.inf
    low: float = -np.inf
    high: float = np.inf
    shift: float = 0.0


@dataclass(frozen=True)
class Cast(Op):
    """To the node's type; floats are cut towards zero."""


@dataclass(frozen=True)
class Normalize(Op):
    """Over the last axis, with no learned scale."""

    kind: Literal["rms", "layer", "l2"]
    epsilon: float


@dataclass(frozen=True)
class Softmax(Op):
    """Over the last axis."""


@dataclass(frozen=True)
class Reduce(Op):
    """`axis` stays, with size 1."""

    function: Literal["sum", "mean", "max"]
    axis: int = -1


@dataclass(frozen=True)
class Reshape(Op):
    """To the node's shape."""


@dataclass(frozen=True, eq=False)
class Rearrange(Op):
    """(x) -> x.flat[index]: any slice, transposition or repetition."""

    index: np.ndarray


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class TopK(Op):
    """The places of the largest values along the last axis, largest first; the node's shape says how many."""


@dataclass(frozen=True)
class Take(Op):
    """(data [*batch, rows, *rest], ids [*batch, k]) -> [*batch, k, *rest]."""


@dataclass(frozen=True)
class Put(Op):
    """(data [rows, n], ids [k], updates [k, n]) -> data with those rows replaced."""


@dataclass(frozen=True)
class Rope(Op):
    """(x [heads, size]) -> x with pairs of features, from `offset` on, turned by position · frequency.

    A pair is two neighbours if `interleaved`, else one feature from each half of the turned part.
    """

    frequencies: tuple[float, ...]
    magnitude: float
    offset: int
    interleaved: bool
    position_rows: tuple[int, ...] | None = None  # M-RoPE: whether each pair follows time (0), row (1) or column (2)
    period: int | None = None  # If x has a value for each of the `Blocks`, each is turned as its first token would be.

    def half_split_order(self, size: int) -> np.ndarray:
        """The order of a head's features that puts the first of each pair of neighbours before all the seconds."""
        order = np.arange(size)
        turned = slice(self.offset, self.offset + 2 * len(self.frequencies))
        order[turned] = order[turned].reshape(-1, 2).T.ravel()
        return order


@dataclass(frozen=True)
class Mask:
    """Which keys a query sees. A window reaches `window` - 1 positions back, and as far ahead unless `causal`."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    holds_distance: bool = False  # ALiBi: visible entries are minus the distance, not zero
    two_way_images: bool = False  # A token of an image also sees the rest of that image, however far ahead.

    def allows(self, query: np.ndarray, key: np.ndarray) -> np.ndarray:
        """With `two_way_images`, for a batch that is one image."""
        visible = (key <= query) | (not self.causal or self.two_way_images)
        if self.window:
            visible &= (query - key if self.causal else abs(query - key)) < self.window
        if self.chunk:
            visible &= key >= query // self.chunk * self.chunk
        return visible


@dataclass(frozen=True)
class KeyValues(Op):
    """(keys [heads, size], values [heads, size]) -> those of all tokens so far. Several attentions may read one."""


@dataclass(frozen=True)
class DistanceBias(Op):
    """(table [heads, n]) -> a bias for each key, by how far back it lies; the last entry is for all farther keys."""


@dataclass(frozen=True)
class Blocks(Op):
    """(x [size]) -> [length, size] for each block of `period` tokens so far: x of the tokens that end with its last.

    Places before the first token hold `filler`. Nodes that read this one have a value for each block, not each token.
    """

    period: int
    length: int
    filler: float = 0.0


@dataclass(frozen=True)
class BlockScores(Op):
    """(queries [heads, size], weights [heads], a key [size] for each block, DroppedBlocks if any) -> a score for each.

    It is the weighted sum of the heads' rectified products. Unfinished and dropped blocks score lowest.
    """

    period: int


@dataclass(frozen=True)
class DroppedBlocks(Op):
    """(BlockScores) -> for each finished block, whether it is not among the best `count`.

    With a `group`, that many neighbours count as one, by their best score, and the newest group is always kept.
    """

    period: int
    count: int
    group: int | None = None


@dataclass(frozen=True)
class DroppedKeys(Op):
    """(DroppedBlocks) -> a mask that hides the tokens of those blocks."""

    period: int


@dataclass(frozen=True)
class CompressedKeys(Op):
    """(x [size] for each block, DroppedBlocks if any) -> another key for each finished block. It is its own value."""

    period: int


@dataclass(frozen=True)
class Attention(Op):
    """(queries [heads, size], KeyValues, an extra if any, sinks [heads] if any) -> [heads, value size].

    The extra is a DistanceBias, DroppedKeys or CompressedKeys. Scores are scaled, then squeezed to ±`softcap`, then
    lowered by each head's slope times the distance.
    """

    scale: float
    mask: Mask
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None


@dataclass(frozen=True)
class CausalConv(Op):
    """(x [channels], kernel [channels, width]) -> each channel filtered over the last `width` tokens."""


@dataclass(frozen=True)
class DeltaNet(Op):
    """(q, k, v [heads, size], log decay [heads, 1 or size], beta [heads]) -> the gated delta rule's output."""


@dataclass(frozen=True)
class SelectiveScan(Op):
    """(x [heads, size], step [heads], A [heads, 1 or n], B, C [groups, n]) -> the state space model's output."""


@dataclass(frozen=True)
class Wkv(Op):
    """(r, k, v, decay, and a, b if any, all [heads, size]) -> state · r, which is RWKV's recurrence.

    Each token makes it state · diag(decay) + v ⊗ k + (state · a) ⊗ b. With `reads_first`, r reads it before that.
    """

    reads_first: bool = False


@dataclass(frozen=True)
class HashedRows(Op):
    """(a, b: n numbers each, as bytes [n, 8], lowest first) -> row ids. Each is an offset plus a hash modulo a size.

    The hashes are the XOR of the first 2, 3, ... n numbers of both, and each gives an equal share of the ids.
    """

    sizes: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """(x [in] or [slots, in], ids [slots], weights [slots]) -> weight · down(activation(gate(x), up(x))) a slot.

    Slots are added up if `summed`. Biases are [count, rows], and only go with a `ClampedSwish`.
    """

    gate: Rows
    up: Rows
    down: Rows
    count: int
    activation: Gated | ClampedSwish
    gate_bias: np.ndarray | None = None
    up_bias: np.ndarray | None = None
    down_bias: np.ndarray | None = None
    summed: bool = False


@dataclass(frozen=True)
class Pool(Op):
    """(x) -> one value for the whole sequence, which from here on is one token long."""

    kind: Pooling


@dataclass(frozen=True)
class AfterAny(Op):
    """(id) -> [1]: one if an earlier token is one of `ids`, else zero. For a model that reads a whole text at once."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class PatchAttention(Op):
    """(queries, keys, values [heads, size]) -> attention among an image's tokens. `mask` names an input to add."""

    scale: float
    mask: str | None = None


@dataclass(frozen=True, eq=False)
class Regroup(Op):
    """(x) -> the `picked` tokens, or else all, with as many consecutive ones joined as fill the node's shape."""

    picked: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class AppendTokens(Op):
    """(x) -> its tokens, and then one for each row of `values`."""

    values: np.ndarray


@dataclass(frozen=True, eq=False)
class TokenConstants(Op):
    """Row i of `values` for token i, where the number of tokens is fixed."""

    values: np.ndarray


@dataclass(frozen=True)
class ResizedTable(Op):
    """A square grid of rows, stretched bilinearly over the image's patches. GenAI computes it; it has no lowering."""

    tensor: str
