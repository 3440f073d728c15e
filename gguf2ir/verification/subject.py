"""An export beside its source, and the checks that `export` and `verify` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gguf2ir.opened import Opened
from gguf2ir.reference.images import lay_out
from gguf2ir.results import Figures
from gguf2ir.runtime.export import Export
from gguf2ir.verification import pieces, report
from gguf2ir.verification.driver import Check, Problem
from gguf2ir.verification.embeddings import EmbeddingCheck, compare_embeddings, memory_needed
from gguf2ir.verification.passages import Passage, PassageBuilder, read_text
from gguf2ir.verification.reference import Reference
from gguf2ir.vision.projector import Projector


@dataclass
class Subject:
    source: Opened
    export: Export
    projector: Projector | None = None
    draft: "Subject | None" = None
    layers: Sequence[int] = ()  # of an EAGLE-3 head: those of its model whose inputs it reads
    text: str = ""  # to compare on, in place of the built-in one
    encoder: EmbeddingCheck | None = None  # once it is checked
    reports_runs: bool = True  # of llama.cpp, layer by layer

    @cached_property
    def reference(self) -> Reference:
        reporter = self.source.reporter if self.reports_runs else None
        return Reference(self.source.model, self.source.llama, self.export, reporter=reporter)

    @cached_property
    def builder(self) -> PassageBuilder:
        return PassageBuilder(self.export, self.text or read_text(None, 0), self.source.llama.facts.vocabulary_size)

    @property
    def memory(self) -> int:
        """For a run of the whole export beside llama.cpp, whose weights are mapped."""
        return self.export.weight_bytes + self.reference.cache_bytes

    @property
    def memory_in_pieces(self) -> int:
        """For the export a piece at a time. llama.cpp runs beside it only if it needs no large cache."""
        return max(pieces.memory(self.export.tensors), self.reference.cache_bytes)

    def first_checks(self) -> list[Check]:
        checks = [Check("Comparing the matrices", self._weights)]
        if self.projector:
            memory = memory_needed(self.projector) + sum(each["bytes"] for each in self.export.encoder_tensors)
            checks.append(Check("Comparing an image with llama.cpp", self._encoder, memory))
        return checks

    def image_passages(self, count: int) -> list[Passage]:
        if not (self.projector and self.encoder):
            return []
        image = self.source.llama.call(
            lay_out, self.projector.file.paths[0], self.encoder.pixels, self.encoder.expected
        )
        return self.builder.around_image(image, self.projector.contract, count)

    def ruin(self, loss: Figures) -> Iterator[Problem]:
        if report.is_ruined(loss):
            yield Problem(
                f"this profile ruins the model ({report.loss_in_figures(loss)})",
                "use --quality best, or a profile with smaller groups or more bits, such as npu-int8",
            )

    def _weights(self) -> Iterator[Problem]:
        if mismatched := self.reference.mismatched_tensors():
            yield Problem(report.describe_tensors(mismatched))
        if self.export.roundings and not self.reference.same_weights:
            self.source.reporter.notice(report.NO_SAME_WEIGHTS, code="coarse-check")

    def _encoder(self) -> Iterator[Problem]:
        assert self.projector
        export = self.export
        self.encoder = compare_embeddings(export.folder, self.projector, self.source.llama, export.encoder_tensors)
        if self.encoder.problem:
            yield Problem(self.encoder.problem)
