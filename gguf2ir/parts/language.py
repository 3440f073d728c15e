"""The language model, or the embedder or reranker: the part that every other one serves."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import openvino as ov

from gguf2ir.calibrate.calibrator import Calibrator
from gguf2ir.calibrate.peaks import fit_activations
from gguf2ir.calibrate.remote import Setup
from gguf2ir.draft.eagle3 import mark_states
from gguf2ir.folder.kept import Keeping
from gguf2ir.folder.manifest import LANGUAGE_MODEL_NAME, MODEL_NAME
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lift.lifting import lift
from gguf2ir.lower.inputs import TEXT_ONLY, PromptLayout
from gguf2ir.lower.lowering import Lowered, lower
from gguf2ir.opened import Opened
from gguf2ir.options import ModelOptions
from gguf2ir.parts.part import Facts, Part
from gguf2ir.progress import Reporter
from gguf2ir.results import Pooling
from gguf2ir.system.arguments import kind_of
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.tasks import detect_task, stated_pooling
from gguf2ir.weights import (
    Adapter,
    Plan,
    Profile,
    WeightStore,
    load_profile,
    merge_adapters,
    parse_adapter,
    profile_for_device,
)


def target_of(source: Opened, options: ModelOptions) -> tuple[str, Profile]:
    """The device and the profile, each following the other where it was not given."""
    if options.profile is None:
        device = options.device or "CPU"
        return device, profile_for_device(device, detect_task(source.model, source.llama))
    profile = load_profile(options.profile)
    device = options.device or profile.device
    if kind_of(device) != profile.device:
        notice = f"The profile {profile.name} is made for the {profile.device}; on the {device} it may be slow."
        source.reporter.notice(notice, code="foreign-profile")
    return device, profile.for_device(device)


def context_length_for(source: Opened, options: ModelOptions) -> int | None:
    """The one that was asked for, or else the one that the source sets for the model, if either."""
    model = source.model
    if options.context_length is None and (length := model.default_context_length):
        notice = f"{model.name} sets a context of {length} tokens; for another, pass --context-length."
        source.reporter.notice(notice, code="source-context")
    return options.context_length or model.default_context_length


@dataclass(frozen=True)
class Translation:
    """A traced model, with all that its parts are planned from."""

    source: Opened
    options: ModelOptions
    device: str
    adapters: tuple[Adapter, ...]
    store: WeightStore  # Each part takes an empty copy.
    traced: TracedModel
    scale_for_f16: bool  # Only this reads the matrices: for a GPU or NPU, llama.cpp runs the model once.
    keeping: Keeping | None = None

    @classmethod
    def of(
        cls,
        source: Opened,
        options: ModelOptions,
        target: tuple[str, Profile] | None = None,
        scale_for_f16: bool = True,
    ) -> Self:
        model, llama, reporter = source.model, source.llama, source.reporter
        device, profile = target or target_of(source, options)
        adapters = (*map(Adapter, model.adapter_paths), *map(parse_adapter, options.lora))
        store = WeightStore(model, profile, merge_adapters(model, llama, adapters, reporter))
        reporter.notice(*llama.facts.notices, code="llama-cpp")
        reporter.progress("Translating the graph")
        traced = TracedModel.of(model, llama, store.values, asked := context_length_for(source, options))
        reporter.notice(*traced.notices(asked), code="context")
        return cls(source, options, device, adapters, store, traced, scale_for_f16)

    def new_store(self) -> WeightStore:
        return self.store.for_profile(self.store.profile)

    def language_model(self, split: Graph | None = None, layout: PromptLayout = TEXT_ONLY) -> "LanguageModel":
        """`split` is the graph from the embeddings on, for VLMPipeline."""
        graph, profile = split or lift(self.traced), self.store.profile
        pooling = stated_pooling(self.source.model) if graph.task == "embedding" else None
        is_scaled = self.scale_for_f16 and profile.device != "CPU"
        divisors = fit_activations(graph, self.source.llama, pooling, profile.device) if is_scaled else {}
        file_name = LANGUAGE_MODEL_NAME if split else MODEL_NAME
        part = LanguageModel(self, self.new_store(), graph, pooling, divisors, layout, file_name)
        self.source.reporter.notice(*part.lowered.notices, code="slow-graph")
        npu = part.lowered.backends.get("npu")
        if self.device == "NPU" and npu and not npu.supported:
            notice = "This model will not run on the NPU; load it on the CPU, or export it for the CPU or GPU."
            self.source.reporter.notice(notice, code="not-for-npu")
        return part


@dataclass(frozen=True)
class LanguageModel(Part):
    translation: Translation
    store: WeightStore
    graph: Graph
    pooling: Pooling | None
    divisors: dict[str, float]  # by place, where the graph is scaled into the range of f16
    layout: PromptLayout
    file_name: str
    states: dict[str, Node] = field(default_factory=dict)  # that an EAGLE-3 head reads, by the names that GenAI seeks

    @cached_property
    def lowered(self) -> Lowered:
        lowered = lower(self.graph, self.store, self.translation.options.paged_attention, self.layout)
        if self.states:
            mark_states(lowered.model, {name: lowered.values[node] for name, node in self.states.items()})
        return lowered

    @cached_property
    def calibrator(self) -> Calibrator:
        options, [store] = self.translation.options, self.mixable()
        choices = {"quality": options.quality, "imatrix": options.imatrix, "dataset": options.dataset}
        reporter, keeping = self.translation.source.reporter, self.translation.keeping
        return Calibrator(store, self.setup, reporter, keeping=keeping, **choices)  # type: ignore[arg-type]

    @property
    def setup(self) -> Setup:
        return Setup(self.store.model.paths, self.translation.adapters, self.graph.task == "text-generation")

    def for_profile(self, profile: Profile) -> Self:
        return replace(self, store=self.store.for_profile(profile))

    def models(self) -> list[ov.Model]:
        return [self.lowered.model]

    def mixable(self) -> list[WeightStore]:
        self.models()  # Lowering fills the store.
        return [self.store]

    def plans(self) -> list[Plan]:
        return [store.plan() for store in self.mixable()]

    def write(self, folder: Path, reporter: Reporter) -> None:
        model, path, keeping = self.lowered.model, folder / self.file_name, self.translation.keeping
        if not keeping:
            self.store.save(model, path, reporter, self.calibrator)
            return
        contents, weights = self.store.contents(), path.with_suffix(".bin")  # Writing may change the first.

        def key() -> str:
            return keeping.key(contents, self.calibrator.inputs())

        if found := keeping.work.take_weights(weights, key):
            reporter.progress("The weights were written by an earlier run, and are taken over.")
            self.store.save_graph(model, path, reporter, found["widened"])
            for text, code in found["notices"].items():
                reporter.notice(text, code=code)
        else:
            widened = self.store.save(model, path, reporter, self.calibrator)
            found = {"widened": widened, "notices": self.calibrator.findings.codes}
        if keeping.awaits_check:
            keeping.work.label_weights(weights, key(), found)

    def facts(self) -> Facts:
        [plan], translation = self.plans(), self.translation
        return {
            "task": self.graph.task,
            "pooling": self.pooling,
            "context_length": translation.traced.context_length,
            "device": translation.device,
            "profile": self.store.profile.name,
            "bits_per_weight": round(plan.bits_per_weight, 3),
            "backends": backend_facts(self.lowered, plan),
            "exact": plan.exact,
            "adapters": [{"name": each.path.name, "scale": each.scale} for each in translation.adapters],
            "activation_divisors": self.divisors,
        }


def backend_facts(lowered: Lowered, plan: Plan) -> Facts:
    backends: Facts = {name: asdict(each) for name, each in lowered.backends.items()}
    if "npu" in backends and backends["npu"]["supported"] and not plan.suits_npu:
        backends["npu"] |= {"supported": False, "note": "it cannot load these layouts; take an npu profile"}
    return backends
