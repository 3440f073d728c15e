"""`--draft`: a second model in the subfolder `draft`, which proposes tokens for the first to accept or reject."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import openvino as ov

from gguf2ir.calibrate.calibrator import Calibrator
from gguf2ir.draft import choice, eagle3, mtp
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.manifest import (
    DRAFT_FOLDER,
    GENERATION_NAME,
    MODEL_NAME,
    MTP_NAME,
    TEXT_EMBEDDINGS_NAME,
    describe_source,
)
from gguf2ir.folder.scratch import Scratch
from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.lower.lowering import Lowered, lower
from gguf2ir.opened import Opened, open_source
from gguf2ir.options import ModelOptions, Options
from gguf2ir.parts.language import LanguageModel, Translation, backend_facts
from gguf2ir.parts.part import Facts, Part, vocabulary_bytes
from gguf2ir.parts.tables import Table
from gguf2ir.parts.vision import ImageEncoder
from gguf2ir.progress import PartReporter, Reporter
from gguf2ir.results import DraftKind, TensorRecord
from gguf2ir.source import open_gguf
from gguf2ir.weights import Plan, WeightStore

# GenAI reads these from the draft's folder too, and refuses a tokenizer that differs from the model's.
_SHARED_FILES = ("openvino_tokenizer.*", "openvino_detokenizer.*", GENERATION_NAME)


@dataclass(frozen=True)
class DraftFile:
    kind: DraftKind
    source: Opened
    layers: Sequence[int] = ()  # of the model, whose inputs an EAGLE-3 head reads


@contextmanager
def open_draft(source: Opened, options: Options, scratch: Scratch) -> Iterator[DraftFile | None]:
    """Without `--draft` there is none, and a notice if the model has a head."""
    model = source.model
    if options.draft is None:
        source.reporter.notice(*choice.left_out_notices(model), code="draft-left-out")
        yield None
        return
    path, reporter = choice.find_draft(model, options.draft), PartReporter(source.reporter, "draft", "Draft")
    with ExitStack() as stack:
        file = model if path == model.paths[0] else stack.enter_context(open_gguf(path))
        scratch.keep(file.paths)
        kind, layers = choice.draft_kind(file, model), list[int]()
        if kind != "mtp" and options.mmproj:
            raise OptionError("With --mmproj, only an MTP head can be the draft", "leave out --draft or --mmproj")
        if kind == "model":
            opened = stack.enter_context(open_source(path, ModelOptions(), scratch=scratch, reporter=reporter))
            choice.require_same_vocabulary(opened.model, model)
            yield DraftFile(kind, opened)
            return
        if kind == "mtp":
            choice.require_mtp_fit(file, model)
        else:
            layers, copy = choice.target_layers(file, model), scratch.new_folder() / "draft"
            file = stack.enter_context(eagle3.completed(file, model, copy, reporter, scratch.require_room))
        llama = stack.enter_context(LlamaProcess(file.paths, load_mtp=kind == "mtp"))
        yield DraftFile(kind, Opened(file, llama, reporter), layers)


@dataclass(frozen=True)
class Draft(Part):
    """It keeps the profile that it was planned with, whatever --max-size chooses for the model."""

    file: DraftFile
    store: WeightStore
    lowered: Lowered
    divisors: dict[str, float] = field(default_factory=dict)
    calibrator: Calibrator | None = None  # A head cannot run on text by itself.
    follows_tokenizer = True

    def plans(self) -> list[Plan]:
        return [self.store.plan()]

    def models(self) -> list[ov.Model]:
        return [self.lowered.model]

    def records(self) -> list[TensorRecord]:
        return []  # They have a key of their own.

    def size(self) -> int:
        return super().size() + vocabulary_bytes(self.file.source.model) // 2

    def facts(self) -> Facts:
        [plan] = self.plans()
        draft = {
            "kind": self.file.kind,
            "source": describe_source(self.file.source.model)["origin"],
            "folder": DRAFT_FOLDER,
            "size_bytes": plan.total_bytes,
            "backends": backend_facts(self.lowered, plan),
            "trial": None,
        }
        weights = {"tensors": plan.records(), "activation_divisors": self.divisors}
        return {"draft": draft, "draft_weights": weights}

    def write(self, folder: Path, reporter: Reporter) -> None:
        model, reporter = self.lowered.model, self.file.source.reporter
        (own := folder / DRAFT_FOLDER).mkdir()
        self.store.save(model, own / (MTP_NAME if self.file.kind == "mtp" else MODEL_NAME), reporter)
        for path in (path for pattern in _SHARED_FILES for path in folder.glob(pattern)):
            shutil.copyfile(path, own / path.name)
        reporter.notice(*self.store.plan().notices, code="layout")

    def calibrate(self, folder: Path) -> None:
        """A draft that loses less is accepted more often."""
        if self.calibrator and self.calibrator.quality != "fast":
            path = folder / DRAFT_FOLDER / MODEL_NAME
            self.store.save(self.lowered.model, path, self.file.source.reporter, self.calibrator)


def plan_draft(file: DraftFile, target: LanguageModel, others: Sequence[Part]) -> tuple[LanguageModel, Draft]:
    """For an EAGLE-3 head, the model comes back with its states marked."""
    translation, head = target.translation, file.source
    device, profile = translation.device, target.store.profile.unmixed
    if file.kind == "mtp" and device == "NPU":
        raise OptionError("GenAI runs no MTP head on the NPU", "export for the CPU or GPU, or without --draft")
    _require_draftable("This model", target.graph, target.facts(), may_recur=file.kind == "mtp")
    if device == "NPU":  # The recipe says why. A draft for the CPU does not load there.
        device, profile = "CPU", profile.for_device("CPU")
    if file.kind == "model":
        small = Translation.of(head, ModelOptions(), (device, profile), translation.scale_for_f16).language_model()
        small.graph.limit = None  # What it proposes beyond its own context is only rejected.
        small = small.for_profile(profile)
        _require_draftable(head.model.origin, small.graph, small.facts())
        small.calibrator.must_repeat = True
        return target, Draft(file, small.store, small.lowered, small.divisors, small.calibrator)
    head.reporter.progress("Translating the graph")
    store = WeightStore(head.model, profile)
    if file.kind == "eagle3":
        return _plan_eagle3(file, target, store)
    if any(isinstance(part, ImageEncoder) for part in others):
        [table] = (part for part in others if isinstance(part, Table) and part.file_name == TEXT_EMBEDDINGS_NAME)
        mtp.require_lendable_embeddings(table.graph)
    graph = mtp.lift_head(head.model, head.llama, store, target.store.model, target.graph)
    draft = Draft(file, store, lower(graph, store))
    _require_draftable("The MTP head", graph, draft.facts()["draft"])
    return target, draft


def _plan_eagle3(file: DraftFile, target: LanguageModel, store: WeightStore) -> tuple[LanguageModel, Draft]:
    states = eagle3.find_states(target.graph, target.translation.source.llama, file.layers)
    divisor = eagle3.state_divisor(states, target.divisors)
    _, head = eagle3.translate_head(file.source.model, file.source.llama, store, file.layers, divisor)
    named = dict(zip(map(eagle3.state_name, file.layers), states, strict=True))
    marked = replace(target.for_profile(target.store.profile), states=named)
    return marked, Draft(file, store, head, {eagle3.STATES: divisor} if divisor != 1 else {})


def _require_draftable(subject: str, graph: Graph, facts: Facts, may_recur: bool = False) -> None:
    if graph.task != "text-generation":
        raise OptionError(f"{subject} is for the task {graph.task!r}, and drafting is for text generation.")
    recurrent = ops.CausalConv | ops.DeltaNet | ops.SelectiveScan | ops.Wkv
    if not may_recur and any(isinstance(node.op, recurrent) for node in graph.nodes()):
        cause = f"{subject} has recurrent layers, with which only an MTP head can draft"
        raise UnsupportedModelError(cause, choice.WITHOUT_DRAFT)
    if not (backend := facts["backends"]["pa"])["supported"]:
        cause = f"{subject} does not run on PagedAttention ({backend['note']}), which drafting needs"
        raise UnsupportedModelError(cause, choice.WITHOUT_DRAFT)
