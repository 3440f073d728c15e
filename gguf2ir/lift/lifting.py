"""From a model to its typed graph."""

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes import run_passes
from gguf2ir.lift import rules  # noqa: F401  (registers them)
from gguf2ir.lift.site import Lifter, Site
from gguf2ir.lift.subject import Subject
from gguf2ir.lift.traces import Leaf


def lift(subject: Subject) -> Graph:
    lifter = Lifter(subject, subject.take_traces())
    result = _find_result(lifter)
    # In order, so that no rule recurses deeply. Cache plumbing fails here, which only counts if the result needs it.
    for index in range(result.index):
        site = Site(lifter, index)
        if site.root.op != Leaf.WEIGHT:
            site.outcome()
    output = result.value()
    pooled = subject.task != "text-generation" and result.geometry.token_axis is None
    if len(output.shape) != 1 or not (pooled or result.geometry.token_axis == 2):
        raise result.refusal("it is not one row for each token")
    graph = Graph(output, subject.task)
    run_passes(graph)
    return graph


def _find_result(lifter: Lifter) -> Site:
    outputs = [index for index, tensor in enumerate(lifter.tensors) if tensor.is_output]
    if lifter.subject.task == "text-generation":
        outputs = [index for index in outputs if lifter.tensors[index].sizes[0] == lifter.subject.vocabulary_size]
    if not outputs:
        raise UnsupportedModelError(
            "This model gives no logits for its vocabulary, so LLMPipeline cannot generate text with it."
        )
    return Site(lifter, outputs[-1])
