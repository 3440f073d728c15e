"""From a loaded GGUF model to its graph, and on to an OpenVINO model."""

from dataclasses import dataclass

import openvino as ov

from gguf2ir.calibrate.peaks import fit_activations
from gguf2ir.graph.nodes import Graph, Task
from gguf2ir.graph.ops import Pooling
from gguf2ir.lift.lifting import lift
from gguf2ir.lift.rules.rope import LONG_FACTORS, ORIGINAL_CONTEXT
from gguf2ir.lift.subject import Subject
from gguf2ir.llama import tracing
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.lower.backends import Backend, Support
from gguf2ir.lower.lowering import lower
from gguf2ir.source import GgufModel
from gguf2ir.tasks import detect_task, stated_pooling, task_notices
from gguf2ir.weights import WeightStore, profile_for_device


@dataclass(frozen=True)
class Translation:
    model: ov.Model  # Its matrices are placeholders until the store writes them.
    graph: Graph
    task: Task
    pooling: Pooling | None
    context_length: int
    backends: dict[Backend, Support]
    notices: list[str]
    activation_divisors: dict[str, float]  # by place, where the graph is scaled into the range of f16


def trace(model: GgufModel, llama: LlamaProcess, *, context_length: int | None = None) -> Graph:
    return lift(describe_subject(WeightStore(model, profile_for_device("CPU")), llama, context_length))


def translate(
    model: GgufModel,
    llama: LlamaProcess,
    store: WeightStore,
    *,
    context_length: int | None = None,
    paged_attention: bool = False,
    fit_f16: bool = False,
) -> Translation:
    """With `fit_f16`, llama.cpp runs the model once, to find the activations that need scaling."""
    subject = describe_subject(store, llama, context_length)
    graph = lift(subject)
    pooling = stated_pooling(model) if graph.task == "embedding" else None
    divisors = fit_activations(graph, llama, pooling, store.profile.device) if fit_f16 else {}
    lowered = lower(graph, store, paged_attention)
    notices = task_notices(model, graph.task) + _context_notices(subject, context_length) + lowered.notices
    return Translation(
        lowered.model, graph, graph.task, pooling, subject.context_length, lowered.backends, notices, divisors
    )


def describe_subject(store: WeightStore, llama: LlamaProcess, context_length: int | None) -> Subject:
    model = store.model
    window, vocabulary_size = llama.call(tracing.window_and_vocabulary_size)
    prefix = f"{model.architecture}."
    settings = {key.removeprefix(prefix): model.metadata[key] for key in model.metadata if key.startswith(prefix)}
    task = detect_task(model, llama)
    trained = settings["context_length"]
    natural = settings.get(ORIGINAL_CONTEXT, trained) if LONG_FACTORS in model.tensors else trained
    return Subject(
        task=task,
        context_length=context_length or natural,
        window=window,
        vocabulary_size=vocabulary_size,
        settings=settings,
        weight_shapes={name: tensor.shape for name, tensor in model.tensors.items()},
        read_weight=store.values,
        record=lambda probes: llama.call(tracing.record, probes, frozenset(model.tensors), task),
    )


def _context_notices(subject: Subject, asked: int | None) -> list[str]:
    trained = subject.settings["context_length"]
    if subject.context_length > trained:
        return [f"The model was trained on {trained} tokens; beyond them its answers may degrade."]
    if asked is None and subject.context_length < trained:
        return [
            f"This export is built for {subject.context_length} tokens, where the model is at its best. "
            f"For up to {trained}, pass --context-length."
        ]
    return []
