"""`--draft`: a second model in the subfolder `draft`, which proposes tokens for the first to accept or reject."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from gguf2ir.draft import choice
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.manifest import DRAFT_FOLDER, MODEL_NAME, MTP_NAME, TEXT_EMBEDDINGS_NAME, Manifest, describe_source
from gguf2ir.folder.staging import Staging
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.conversion import Conversion, bytes_beside_weights, plan_conversion
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.settings import Settings
from gguf2ir.progress import Reporter
from gguf2ir.results import DraftFacts, DraftKind
from gguf2ir.source import GgufModel, open_gguf
from gguf2ir.system.resources import SPARE_BYTES

if TYPE_CHECKING:
    from gguf2ir.graph.nodes import Graph
    from gguf2ir.lower.lowering import Lowered
    from gguf2ir.verification.drafts import Exported
    from gguf2ir.weights import WeightStore

# GenAI reads these from the draft's folder too, and refuses a tokenizer that differs from the model's.
_SHARED_FILES = ("openvino_tokenizer.*", "openvino_detokenizer.*", "generation_config.json")


@dataclass(frozen=True)
class DraftFile:
    kind: DraftKind
    source: GgufModel
    llama: LlamaProcess
    reporter: Reporter
    layers: list[int] = field(default_factory=list)  # of the model, whose inputs an EAGLE-3 head reads


class _DraftReporter(Reporter):
    """Passes everything on, marked as being about the draft."""

    def __init__(self, outer: Reporter) -> None:
        super().__init__()
        self._outer = outer

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self._outer.progress(f"{stage} (draft)", done, total)

    def notice(self, *texts: str) -> None:
        self._outer.notice(*(f"Draft: {text}" for text in texts if text not in self._outer.notices))


@contextmanager
def open_draft(
    model: GgufModel, settings: Settings, staging: Staging, reporter: Reporter
) -> Iterator[DraftFile | None]:
    """Without `--draft` there is none, and a notice if the model has a head."""
    if settings.draft is None:
        reporter.notice(*choice.left_out_notices(model))
        yield None
        return
    path, own = choice.find_draft(model, settings.draft), _DraftReporter(reporter)
    with ExitStack() as stack:
        file = model if path == model.paths[0] else stack.enter_context(open_gguf(path))
        staging.keep(file.paths)
        kind = choice.draft_kind(file, model)
        if kind == "mtp":
            choice.require_mtp_fit(file, model)
            yield DraftFile(kind, file, stack.enter_context(LlamaProcess(file.paths, load_mtp=True)), own)
            return
        if settings.mmproj:
            raise OptionError("With --mmproj, only an MTP head can be the draft; leave out --draft or --mmproj.")
        if kind == "model":
            source, llama = stack.enter_context(load_source(path, own))
            choice.require_same_vocabulary(source, model)
            yield DraftFile("model", source, llama, own)
            return
        from gguf2ir.draft.eagle3 import completed

        layers = choice.target_layers(file, model)
        source = stack.enter_context(completed(file, model, staging.scratch / "draft", own, staging.require_room))
        yield DraftFile("eagle3", source, stack.enter_context(LlamaProcess(source.paths)), own, layers)


def plan_draft(file: DraftFile, target: Conversion, llama: LlamaProcess) -> "Draft":
    """`target` and `llama` are the model's. For an EAGLE-3 head, this also marks the states in the model's IR."""
    if file.kind == "mtp":
        return _plan_mtp(file, target)
    _require_draftable(target, "This model")
    if file.kind == "eagle3":
        return _plan_eagle3(file, target, llama)
    settings = Settings(target.device, target.store.profile)
    conversion = plan_conversion(file.source, file.llama, settings, file.reporter)
    _require_draftable(conversion, file.source.origin)
    return Draft(file, conversion, target)


def _plan_eagle3(file: DraftFile, target: Conversion, llama: LlamaProcess) -> "Draft":
    from gguf2ir.draft import eagle3
    from gguf2ir.graph import ops
    from gguf2ir.weights import WeightStore

    masks = {(node.op.mask, node.op.slopes) for node in target.graph.nodes() if isinstance(node.op, ops.Attention)}
    if _backend(target) == "npu" and len(masks) > 1:
        raise UnsupportedModelError(
            "On the NPU, GenAI runs EAGLE-3 only if all layers have the same attention window, and this model's "
            "differ; export it for the CPU or GPU, or without --draft."
        )
    file.reporter.progress("Translating the graph")
    states = eagle3.find_states(target.graph, llama, file.layers)
    divisor = eagle3.state_divisor(states, target.activation_divisors)
    values = (target.values[node] for node in states)
    eagle3.mark_states(target.model, dict(zip(map(eagle3.state_name, file.layers), values, strict=True)))
    store = WeightStore(file.source, target.store.profile)
    graph, head = eagle3.translate_head(file.source, file.llama, store, file.layers, divisor)
    return Draft(file, _head_conversion(target, store, graph, head), target, divisor)


def _plan_mtp(file: DraftFile, target: Conversion) -> "Draft":
    from gguf2ir.draft import mtp
    from gguf2ir.lower.lowering import lower
    from gguf2ir.weights import WeightStore

    if _backend(target) == "npu":
        raise OptionError("GenAI runs no MTP head on the NPU; export for the CPU or GPU, or without --draft.")
    _require_draftable(target, "This model", may_recur=True)
    if target.vision:
        mtp.require_lendable_embeddings(target.vision.table_graphs[TEXT_EMBEDDINGS_NAME])
    file.reporter.progress("Translating the graph")
    store = WeightStore(file.source, target.store.profile)
    graph = mtp.lift_head(file.source, file.llama, store, target.store.model, target.graph)
    head = _head_conversion(target, store, graph, lower(graph, store))
    _require_draftable(head, "The MTP head")
    return Draft(file, head, target)


def _head_conversion(target: Conversion, store: "WeightStore", graph: "Graph", head: "Lowered") -> Conversion:
    from gguf2ir.lower.inputs import TEXT_ONLY

    return Conversion(
        device=target.device, adapters=(), store=store, graph=graph, pooling=None, context_length=target.context_length,
        activation_divisors={}, model=head.model, backends=head.backends, vision=None, layout=TEXT_ONLY,
        values=head.values,
    )  # fmt: skip


def _backend(conversion: Conversion) -> str:
    """The one on which GenAI drafts."""
    return "npu" if conversion.device.startswith("NPU") else "pa"


def _require_draftable(conversion: Conversion, subject: str, may_recur: bool = False) -> None:
    from gguf2ir.graph import ops

    if conversion.graph.task != "text-generation":
        raise OptionError(f"{subject} is for the task {conversion.graph.task!r}, and drafting is for text generation.")
    recurrent = ops.CausalConv | ops.DeltaNet | ops.SelectiveScan | ops.Wkv
    if not may_recur and any(isinstance(node.op, recurrent) for node in conversion.graph.nodes()):
        raise UnsupportedModelError(
            f"{subject} has recurrent layers, with which only an MTP head can draft; {choice.WITHOUT_DRAFT}."
        )
    backend = conversion.facts(conversion.store.plan())["backends"][name := _backend(conversion)]
    if not backend["supported"]:
        needed = "the NPU pipeline" if name == "npu" else "PagedAttention"
        raise UnsupportedModelError(
            f"{subject} does not run on {needed} ({backend['note']}), which drafting needs; {choice.WITHOUT_DRAFT}."
        )


@dataclass(frozen=True)
class Draft:
    file: DraftFile
    conversion: Conversion
    target: Conversion
    divisor: float = 1  # of the states that an EAGLE-3 head reads

    @property
    def total_bytes(self) -> int:
        return self.conversion.weight_bytes + bytes_beside_weights(self.file.source)

    @property
    def _file_name(self) -> str:
        return MTP_NAME if self.file.kind == "mtp" else MODEL_NAME

    def save(self, folder: Path) -> DraftFacts:
        """`folder` is the model's, and holds its tokenizer already."""
        (folder / DRAFT_FOLDER).mkdir()
        self.conversion.store.save(self.conversion.model, folder / DRAFT_FOLDER / self._file_name, self.file.reporter)
        for pattern in _SHARED_FILES:
            for path in folder.glob(pattern):
                shutil.copyfile(path, folder / DRAFT_FOLDER / path.name)
        plan = self.conversion.store.plan()
        self.file.reporter.notice(*plan.notices)
        return DraftFacts(
            kind=self.file.kind,
            source=describe_source(self.file.source)["origin"],
            folder=DRAFT_FOLDER,
            size_bytes=plan.total_bytes,
            backends=self.conversion.facts(plan)["backends"],
            trial=None,
        )

    def verify(self, model: "Exported", facts: DraftFacts) -> None:
        """Adds the trial's result to `facts`, and the properties that the NPU pipeline turns out to need."""
        from gguf2ir.verification import drafts, npu, quick

        file, draft, backend = self.file, self._exported(model.export.folder), _backend(self.target)
        needed = (1 + (backend == "npu")) * (model.export.weight_bytes + draft.export.weight_bytes) + SPARE_BYTES
        try:
            if needed > psutil.virtual_memory().available:
                raise MemoryError
            file.reporter.progress("Comparing with llama.cpp")
            if file.kind == "eagle3":
                drafts.check_eagle3(model, draft, file.layers, self.divisor)
            elif file.kind == "mtp":
                drafts.check_mtp(model, draft)
            else:
                quick.quick_check(file.source, file.llama, draft.export, file.reporter)
                if backend == "npu":
                    facts["backends"]["npu"]["properties"] = npu.npu_check(draft.export, file.reporter)
            file.reporter.progress("Generating")
            export = replace(draft.export, npu_properties=facts["backends"]["npu"]["properties"])
            facts["trial"] = trial = drafts.try_drafting(model, export, backend)
        except MemoryError:
            file.reporter.notice("It was not checked, as too little memory is free.")
            return
        if trial and not trial["accepted_tokens"]:
            file.reporter.notice("None of its tokens was accepted in a short trial, so it may be for another model.")

    def _exported(self, folder: Path) -> "Exported":
        from gguf2ir.verification.drafts import Exported
        from gguf2ir.verification.exported import ExportedModel

        plan = self.conversion.store.plan()
        manifest: Manifest = {
            **self.conversion.facts(plan),  # type: ignore[typeddict-item]
            "tensors": plan.records(),
            "adapters": [],
            "activation_divisors": self.conversion.activation_divisors,
        }
        export = replace(ExportedModel.described_by(manifest, folder / DRAFT_FOLDER), model_name=self._file_name)
        return Exported(self.file.source, self.file.llama, export)
