"""The driver: each node through its rule, then the model around them."""

from dataclasses import dataclass

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lower import rules  # noqa: F401  (registers them)
from gguf2ir.lower.backends import BackendName, Support, with_states, within_limit
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.guards import add_guards
from gguf2ir.lower.inputs import TEXT_ONLY, PromptLayout
from gguf2ir.lower.npu.periods import boundaries, like_no_other
from gguf2ir.lower.suppression import without_suppressed
from gguf2ir.lower.tasks import for_task
from gguf2ir.lower.tensors import Value, folded
from gguf2ir.weights import Quirk, WeightStore


@dataclass(frozen=True)
class Lowered:
    """The model's matrices are placeholders until the store writes them."""

    model: ov.Model
    backends: dict[BackendName, Support]
    notices: list[str]
    values: dict[Node, Value]


def lower(graph: Graph, store: WeightStore, paged_attention: bool = False, layout: PromptLayout = TEXT_ONLY) -> Lowered:
    context = Context(graph, store, paged_attention, layout)
    context.backends = within_limit(context.backends, graph.limit, context.nodes, store.profile.device)
    lower_nodes(context)
    add_guards(graph, context)
    if context.states["key"] and context.states["conv"] and "input_ids" in context.inputs.named:
        context.inputs.make_positions_optional(context.first_states["key"])
    outputs = {name: for_task(context.values[node], graph.task, context.inputs) for name, node in graph.outputs.items()}
    if graph.task == "text-generation" and "logits" in outputs:
        outputs["logits"] = without_suppressed(outputs["logits"], store.model)
    model = _model(outputs, context.inputs.parameters, context)
    backends = with_states(context.backends, context.state_shapes)
    return Lowered(model, backends, list(dict.fromkeys(context.notices)), context.values)


def lower_table(graph: Graph, store: WeightStore) -> ov.Model:
    """For a graph that looks each token up on its own. The model has `input_ids` as its only input."""
    context = Context(graph, store)
    lower_nodes(context)
    outputs = {name: context.values[node] for name, node in graph.outputs.items()}
    return _model(outputs, [context.inputs.new_tokens], context)


def lower_nodes(context: Context) -> None:
    between_layers = boundaries(context.nodes) if context.has(Quirk.NPU_JOINS_UNLIKE_LAYERS) else {}
    for node in context.nodes:
        try:
            value = lower_op(node.op, node, context)
        except RuntimeError as error:  # OpenVINO checks each op as it is made, and gives the reason last.
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            raise UnsupportedModelError(
                f"Cannot translate {type(node.op).__name__} {node.name!r}: {reason}."
            ) from error
        if node in between_layers:
            value = like_no_other(value, between_layers[node])
        is_computed_constant = not node.per_token and not isinstance(node.op, ops.Constant)
        context.values[node] = folded(value) if is_computed_constant else value


def _model(outputs: dict[str, Value], parameters: list[ov.op.Parameter], context: Context) -> ov.Model:
    results = list(map(opset.result, outputs.values()))
    for result, name in zip(results, outputs, strict=True):
        result.output(0).set_names({name})
    model = ov.Model(results, context.sinks, [*parameters, *context.store.placeholders])
    context.store.finish(model, context.npu_obstacle)
    return model
