"""The models that look tokens up, in a folder for VLMPipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import openvino as ov

from gguf2ir.graph.nodes import Graph
from gguf2ir.lower.lowering import lower_table
from gguf2ir.parts.part import Part
from gguf2ir.progress import Reporter
from gguf2ir.results import TensorRecord
from gguf2ir.weights import Plan, Profile, WeightStore


@dataclass(frozen=True)
class Table(Part):
    file_name: str
    graph: Graph
    store: WeightStore
    model: ov.Model

    @classmethod
    def of(cls, file_name: str, graph: Graph, store: WeightStore) -> Self:
        return cls(file_name, graph, store, lower_table(graph, store))

    def for_profile(self, profile: Profile) -> Self:
        return self.of(self.file_name, self.graph, self.store.for_profile(profile))

    def plans(self) -> list[Plan]:
        return [self.store.plan()]

    def models(self) -> list[ov.Model]:
        return [self.model]

    def mixable(self) -> list[WeightStore]:
        return [self.store]

    def records(self) -> list[TensorRecord]:
        return [{**record, "file": self.file_name} for record in super().records()]

    def write(self, folder: Path, reporter: Reporter) -> None:
        self.store.save(self.model, folder / self.file_name, reporter)
