"""What every part of an export can do. Sizing, writing and `inspect` know no more of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import openvino as ov

from gguf2ir.progress import Reporter
from gguf2ir.results import TensorRecord
from gguf2ir.source import GgufModel
from gguf2ir.weights import Plan, Profile, WeightStore

Facts = dict[str, Any]


class Part(ABC):
    """Planning one reads no weights: its matrices are placeholders until it is written."""

    follows_tokenizer = False  # Whether `write` reads the tokenizer's files. Other parts are written beside them.

    @abstractmethod
    def write(self, folder: Path, reporter: Reporter) -> None: ...

    def calibrate(self, folder: Path) -> None:  # noqa: B027
        """Write it again with less loss, if that can be done. It is called once the language model is calibrated."""

    def for_profile(self, profile: Profile) -> Self:
        """Lowered again, with all that was measured for it."""
        return self

    def plans(self) -> list[Plan]:
        """A matrix whose scales overflow is widened as it is written, so these may change then."""
        return []

    def models(self) -> Sequence[ov.Model]:
        return ()

    def mixable(self) -> list[WeightStore]:
        """The stores in which --max-size chooses between int4 and int8."""
        return []

    def records(self) -> list[TensorRecord]:
        """For the manifest's `tensors`."""
        return [record for plan in self.plans() for record in plan.records()]

    def facts(self) -> Facts:
        """Its other keys of the manifest."""
        return {}

    def config(self, so_far: Facts) -> Facts:
        """config.json, from what the earlier parts made of it."""
        return so_far

    def size(self) -> int:
        """An estimate, in bytes."""
        return sum(plan.total_bytes + _graph_bytes(plan) for plan in self.plans())


def _graph_bytes(plan: Plan) -> int:
    return 10_000 * len(plan.tensors)


def vocabulary_bytes(model: GgufModel) -> int:
    """About what the tokenizer's files take, which hold the vocabulary several times over."""
    return 5 * sum(map(len, model.header.spans.values())) // 2 + 250_000
