"""The stages that `export`, `convert` and `inspect` share: from a loaded GGUF to an OpenVINO model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gguf2ir.folder.manifest import LANGUAGE_MODEL_NAME, MODEL_NAME, TokenizerRecord
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.settings import Settings
from gguf2ir.pipeline.vision import TextEmbeddings, Vision, plan_text_embeddings, plan_vision
from gguf2ir.progress import Reporter
from gguf2ir.results import BackendSupport, ExportFacts, Pooling, TensorRecord
from gguf2ir.source import GgufModel
from gguf2ir.vision.projector import Projector

if TYPE_CHECKING:
    import openvino as ov

    from gguf2ir.calibrate.calibrator import Calibrator
    from gguf2ir.calibrate.remote import Setup
    from gguf2ir.graph.nodes import Graph, Node
    from gguf2ir.lower.backends import Backend, Support
    from gguf2ir.lower.inputs import PromptLayout
    from gguf2ir.lower.tensors import Value
    from gguf2ir.weights import Adapter, Calibration, Plan, Profile, WeightStore


def plan_conversion(
    model: GgufModel,
    llama: LlamaProcess,
    settings: Settings,
    reporter: Reporter,
    projector: Projector | None = None,
    *,
    scale_for_f16: bool = True,
    for_mtp: bool = False,
) -> "Conversion":
    """Only `scale_for_f16` reads the matrices: for a GPU or NPU, llama.cpp runs the model once."""
    from gguf2ir.calibrate.peaks import fit_activations
    from gguf2ir.lift.lifting import lift
    from gguf2ir.lower.inputs import PromptLayout
    from gguf2ir.lower.lowering import lower
    from gguf2ir.trace.model import TracedModel
    from gguf2ir.trace.tasks import stated_pooling, task_notices
    from gguf2ir.weights import Adapter, WeightStore, merge_adapters

    device, profile = settings.target(reporter)
    adapters = (*map(Adapter, model.adapter_paths), *settings.adapters)
    new_store = partial(WeightStore, model, profile, merge_adapters(model, llama, adapters, reporter))
    store = new_store()
    reporter.notice(*llama.facts.notices)
    reporter.progress("Translating the graph")
    context_length = settings.context_length_for(model, reporter)
    traced = TracedModel.of(model, llama, store.values, context_length)
    text_embeddings = None
    if projector:
        graph, vision = plan_vision(projector, model, traced, llama, new_store, reporter, scale_for_f16)
        contract = projector.contract
        layout = PromptLayout(contract.position_rows, contract.first_position, projector.token_range[1])
    elif for_mtp:
        (graph, text_embeddings), vision, layout = plan_text_embeddings(traced, new_store()), None, PromptLayout()
    else:
        graph, vision, layout = lift(traced), None, PromptLayout()
    pooling = stated_pooling(model) if graph.task == "embedding" else None
    is_scaled = scale_for_f16 and profile.device != "CPU"
    divisors = fit_activations(graph, llama, pooling, profile.device) if is_scaled else {}
    lowered = lower(graph, store, settings.paged_attention, layout)

    reporter.notice(*task_notices(model, graph.task), *traced.notices(context_length), *lowered.notices)
    if device.startswith("NPU") and "npu" in lowered.backends and not lowered.backends["npu"].supported:
        reporter.notice("This model will not run on the NPU; load it on the CPU or GPU, or export it for one of them.")
    return Conversion(
        device,
        adapters,
        store,
        graph,
        pooling,
        traced.context_length,
        divisors,
        lowered.model,
        lowered.backends,
        vision,
        layout,
        lowered.values,
        settings.paged_attention,
        text_embeddings,
    )


@dataclass(frozen=True)
class Conversion:
    device: str
    adapters: "tuple[Adapter, ...]"
    store: "WeightStore"
    graph: "Graph"
    pooling: Pooling | None
    context_length: int
    activation_divisors: dict[str, float]  # by place, where the graph is scaled into the range of f16
    model: "ov.Model"  # Its matrices are placeholders until the store writes them.
    backends: "dict[Backend, Support]"
    vision: Vision | None  # With it, all of the above describe the language model.
    layout: "PromptLayout"
    values: "dict[Node, Value]"  # what each node of the graph became in the model
    paged_attention: bool = False
    text_embeddings: TextEmbeddings | None = None  # in place of `vision`, for a text model with an MTP head

    @property
    def others(self) -> Vision | TextEmbeddings | None:
        """The models beside this one, in a folder for VLMPipeline."""
        return self.vision or self.text_embeddings

    def for_profile(self, profile: "Profile") -> "Conversion":
        """The same graph, lowered again."""
        from gguf2ir.lower.lowering import lower

        new_store = partial(self.store.for_profile, profile)
        lowered = lower(self.graph, store := new_store(), self.paged_attention, self.layout)
        vision = self.vision.for_profile(new_store) if self.vision else None
        return replace(
            self, store=store, model=lowered.model, backends=lowered.backends, vision=vision, values=lowered.values
        )

    def write_tokenizer(
        self, folder: Path, llama: LlamaProcess, settings: Settings, reporter: Reporter
    ) -> TokenizerRecord:
        from gguf2ir.tokenizer import write_tokenizer

        return write_tokenizer(
            self.store.model, folder, llama, reporter, task=self.graph.task, context_length=self.context_length,
            tokenizer=settings.tokenizer, chat_template=settings.chat_template,
            image_tokens=self.vision.projector.contract.tokens if self.vision else (),
        )  # fmt: skip

    def within_size(
        self, llama: LlamaProcess, settings: Settings, reporter: Reporter
    ) -> "tuple[Conversion, int | None]":
        """The conversion for `settings.max_size`, if there is one, and then the most that its folder takes."""
        if settings.max_size is None:
            return self, None
        from gguf2ir.pipeline.sizing import within_size

        write = partial(self.write_tokenizer, llama=llama, settings=settings, reporter=Reporter())
        return within_size(self, settings.max_size, write, reporter)

    @property
    def weight_bytes(self) -> int:
        """With a projector, its graphs count too."""
        others = self.vision.total_bytes() + bytes_beside_weights(self.vision.projector.file) if self.vision else 0
        others += self.text_embeddings.store.plan().total_bytes if self.text_embeddings else 0
        return self.store.plan().total_bytes + others

    def records(self, plan: "Plan") -> list[TensorRecord]:
        return plan.records() + (self.others.records() if self.others else [])

    def save(self, folder: Path, reporter: Reporter, calibration: "Calibration | None") -> None:
        self.store.save(
            self.model, folder / (LANGUAGE_MODEL_NAME if self.others else MODEL_NAME), reporter, calibration
        )
        if self.others:
            self.others.save(folder, reporter)

    def calibrator(self, settings: Settings, reporter: Reporter) -> "Calibrator":
        from gguf2ir.calibrate.calibrator import Calibrator

        quality, imatrix, dataset = settings.quality, settings.imatrix, settings.dataset
        return Calibrator(self.store, self.setup(), reporter, quality=quality, imatrix=imatrix, dataset=dataset)

    def setup(self) -> "Setup":
        from gguf2ir.calibrate.remote import Setup

        return Setup(self.store.model.paths, self.adapters, self.graph.task == "text-generation")

    def facts(self, plan: "Plan") -> ExportFacts:
        backends: dict[str, BackendSupport] = {
            name: {"supported": each.supported, "note": each.note, "properties": dict(each.properties)}
            for name, each in self.backends.items()
        }
        if "npu" in backends and backends["npu"]["supported"] and not plan.suits_npu:
            backends["npu"].update({"supported": False, "note": "it cannot load these layouts; take an npu profile"})
        return {
            "task": self.graph.task,
            "pooling": self.pooling,
            "context_length": self.context_length,
            "device": self.device,
            "profile": self.store.profile.name,
            "bits_per_weight": round(plan.bits_per_weight, 3),
            "backends": backends,
        }


def bytes_beside_weights(model: GgufModel) -> int:
    """About what the graph takes, and the tokenizer's files, which hold the vocabulary several times over."""
    metadata_bytes = sum(map(len, model.header.spans.values()))
    return 8000 * len(model.tensors) + 5 * metadata_bytes // 2 + 250_000
