"""`--draft`: a second model in the subfolder `draft`, which proposes tokens for the first to accept or reject."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from gguf2ir.draft import choice
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.manifest import DRAFT_FOLDER, Manifest, describe_source
from gguf2ir.folder.staging import Staging
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.conversion import Conversion, bytes_beside_weights, plan_conversion
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.settings import Settings
from gguf2ir.progress import Reporter
from gguf2ir.results import DraftFacts, DraftKind, DraftTrial
from gguf2ir.source import GgufModel, open_gguf

if TYPE_CHECKING:
    from gguf2ir.verification.drafts import Exported

# GenAI reads these from the draft's folder too, and refuses a tokenizer that differs from the model's.
_SHARED_FILES = ("openvino_tokenizer.*", "openvino_detokenizer.*", "generation_config.json")
_SPARE_BYTES = 2**29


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
        file = stack.enter_context(open_gguf(path))
        staging.keep(file.paths)
        if choice.draft_kind(file) == "model":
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
    from gguf2ir.lower.inputs import TEXT_ONLY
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
    conversion = Conversion(
        device=target.device, adapters=(), store=store, graph=graph, pooling=None, context_length=target.context_length,
        activation_divisors={}, model=head.model, backends=head.backends, vision=None, layout=TEXT_ONLY,
        values=head.values,
    )  # fmt: skip
    return Draft(file, conversion, target, divisor)


def _backend(conversion: Conversion) -> str:
    """The one on which GenAI drafts."""
    return "npu" if conversion.device.startswith("NPU") else "pa"


def _require_draftable(conversion: Conversion, subject: str) -> None:
    from gguf2ir.graph import ops

    if conversion.graph.task != "text-generation":
        raise OptionError(f"{subject} is for the task {conversion.graph.task!r}, and drafting is for text generation.")
    if any(isinstance(node.op, ops.CausalConv | ops.DeltaNet | ops.SelectiveScan) for node in conversion.graph.nodes()):
        raise UnsupportedModelError(
            f"{subject} has recurrent layers, and gguf2ir exports no draft with those; {choice.WITHOUT_DRAFT}."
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

    def save(self, folder: Path) -> DraftFacts:
        """`folder` is the model's, and holds its tokenizer already."""
        (folder / DRAFT_FOLDER).mkdir()
        self.conversion.save(folder / DRAFT_FOLDER, self.file.reporter, None)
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
        from gguf2ir.verification import drafts, quick
        from gguf2ir.verification.exported import ExportedModel

        file, plan, folder = self.file, self.conversion.store.plan(), model.export.folder / DRAFT_FOLDER
        manifest: Manifest = {
            **self.conversion.facts(plan),  # type: ignore[typeddict-item]
            "backends": facts["backends"],
            "tensors": plan.records(),
            "adapters": [],
            "activation_divisors": self.conversion.activation_divisors,
        }
        export, copies = ExportedModel.described_by(manifest, folder), 1 + (_backend(self.target) == "npu")
        try:
            if (
                copies * (model.export.weight_bytes + plan.total_bytes) + _SPARE_BYTES
                > psutil.virtual_memory().available
            ):
                raise MemoryError
            if file.kind == "eagle3":
                file.reporter.progress("Comparing with llama.cpp")
                drafts.check_eagle3(model, drafts.Exported(file.source, file.llama, export), file.layers, self.divisor)
            else:
                quick.quick_check(file.source, file.llama, export, file.reporter)
                if _backend(self.target) == "npu":
                    facts["backends"]["npu"]["properties"] = quick.npu_check(export, file.reporter)
            facts["trial"] = self._trial(model, manifest, folder)
        except MemoryError:
            file.reporter.notice("It was not checked, as too little memory is free.")

    def _trial(self, model: "Exported", manifest: Manifest, folder: Path) -> DraftTrial | None:
        from gguf2ir.verification.backends import HAS_NPU_PLUGIN, Backend
        from gguf2ir.verification.drafts import try_drafting
        from gguf2ir.verification.exported import ExportedModel

        if _backend(self.target) == "npu" and not HAS_NPU_PLUGIN:
            return None
        self.file.reporter.progress("Generating")
        trial = try_drafting(model, ExportedModel.described_by(manifest, folder), Backend(_backend(self.target)))
        if not trial["accepted_tokens"]:
            self.file.reporter.notice(
                "The model accepted none of its tokens in a short trial, so it may be made for another model."
            )
        return trial
