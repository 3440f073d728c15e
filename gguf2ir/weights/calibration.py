"""The hook through which calibration supplies better codes than plain rounding does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gguf2ir.source import GgufModel
from gguf2ir.weights.layout import Layout
from gguf2ir.weights.matrix import Matrix, Role
from gguf2ir.weights.quantize import Quantized
from gguf2ir.weights.rows import Delta, Rows, read_matrix


@dataclass(frozen=True)
class Job:
    """A matrix that is to be rounded to an integer layout. It can be pickled."""

    name: str  # unique among the jobs
    matrix: Matrix
    roles: frozenset[Role]  # both embedding and head where the two are tied
    shape: tuple[int, ...]  # [out, in] or [E, out, in], after `matrix.rows` has picked
    layout: Layout
    second: Matrix | None = None  # a matrix with the same input, whose rows are the odd ones of `shape`
    deltas: Mapping[str, Sequence[Delta]] = field(default_factory=dict, compare=False)

    def read(self, model: GgufModel) -> Rows:
        """The matrix's rows, in the order in which they are stored; a stack has `E * out` of them."""
        matrices = [self.matrix] if self.second is None else [self.matrix, self.second]
        return read_matrix(model, matrices, self.deltas, stacked=len(self.shape) == 3)


# Yields a job, a first row and the result for the rows from there on, in any order. Rows left out are rounded plainly.
Calibration = Callable[[Sequence[Job]], Iterable[tuple[Job, int, Quantized]]]
