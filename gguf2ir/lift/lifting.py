"""From a model to its typed graph."""

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes import run_passes
from gguf2ir.lift import rules  # noqa: F401  (registers them)
from gguf2ir.lift.limits import shortest_limit
from gguf2ir.lift.site import Lifter, Site
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.tasks import TOKEN_TYPES
from gguf2ir.trace.traces import Leaf, Trace


def lift(model: TracedModel) -> Graph:
    graph = lift_unoptimized(model)
    run_passes(graph)
    return graph


def lift_unoptimized(model: TracedModel) -> Graph:
    near = model.trace_near()
    try:
        far = model.trace_far()
    except SourceError as error:
        _lift_traces(model, near)  # The op that makes llama.cpp stop is the better reason.
        raise UnsupportedModelError(
            "Cannot translate this model's positions: llama.cpp stops when it is traced beyond the first few."
        ) from error
    return _lift_traces(model, near + far)


def lift_product(model: TracedModel, weight: str) -> Graph:
    """The graph up to the product with `weight`, as its logits. No passes are run."""
    return _lift_traces(model, model.trace_near() + model.trace_far(), weight)


def _lift_traces(model: TracedModel, traces: list[Trace], last_weight: str | None = None) -> Graph:
    lifter = Lifter(model, traces)
    result = _find_product(lifter, last_weight) if last_weight else _find_result(lifter)
    # In order, so that no rule recurses deeply. Cache plumbing fails here, which only counts if the result needs it.
    for index in range(result.index):
        site = Site(lifter, index)
        if site.root.op != Leaf.WEIGHT:
            site.outcome()
    output = result.value()
    generates = model.task == "text-generation"
    if len(output.shape) != 1 or result.geometry.token_axis != (2 if generates else None):
        raise result.refusal(f"it is not one row for each {'token' if generates else 'text'}")
    graph = Graph({"last_hidden_state" if model.task == "embedding" else "logits": output}, model.task)
    graph.limit = shortest_limit(graph, lifter)
    if model.pair_separators:
        _add_document_type(graph, lifter)
    return graph


def _add_document_type(graph: Graph, lifter: Lifter) -> None:
    """llama.cpp gives each token the first type, but the checkpoint was trained with the second for the document."""
    query, document = lifter.model.read_weight(TOKEN_TYPES)[:2]
    is_document = build.apply(ops.AfterAny(lifter.model.pair_separators), lifter.token_ids, shape=(1,))
    change = build.binary("mul", is_document, build.constant(document - query))
    for node in graph.nodes():
        if isinstance(node.op, ops.Constant) and node.name.startswith(TOKEN_TYPES):
            node.become(build.binary("add", change, build.constant(query)))


def _find_product(lifter: Lifter, weight: str) -> Site:
    sites = (Site(lifter, index) for index in reversed(range(len(lifter.tensors))))
    return next(site for site in sites if site.op == "MUL_MAT" and site.source(0).tensor.name == weight)


def _find_result(lifter: Lifter) -> Site:
    outputs = [index for index, tensor in enumerate(lifter.tensors) if tensor.is_output]
    if lifter.model.task == "text-generation":
        outputs = [index for index in outputs if lifter.tensors[index].sizes[0] == lifter.model.vocabulary_size]
    if not outputs:
        raise UnsupportedModelError(
            "This model gives no logits for its vocabulary, so LLMPipeline cannot generate text with it."
        )
    return Site(lifter, outputs[-1])
