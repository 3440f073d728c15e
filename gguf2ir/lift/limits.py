"""Up to how many tokens a lifted graph holds, and why."""

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Limit
from gguf2ir.lift.site import Lifter

_UNTRAINED = "the model was trained on no more. To go on anyway, export with a larger --context-length"


def shortest_limit(graph: Graph, lifter: Lifter) -> Limit | None:
    """A draft head has none, as its model checks each token that it proposes. Nor has a model without attention."""
    model, nodes = lifter.model, graph.nodes()
    if model.batch != "text" or not any(isinstance(node.op, ops.KeyValues) for node in nodes):
        return None
    limits = set(lifter.limits)
    for node in nodes:
        if isinstance(node.op, ops.Lookup) and node.inputs[0].op == ops.Positions():
            rows = model.weight_shapes[node.op.matrix.tensor][0]
            limits.add(Limit(rows, False, "the model has learned no further positions"))
    if kept := model.untraced_sparse_limit:
        limits.add(Limit(kept, False, "beyond them the model chooses blocks of keys, which gguf2ir cannot translate"))
    trained = max(model.settings["context_length"], model.context_length)
    shortest = min(limits, default=None)
    return shortest if shortest and shortest.tokens <= trained else Limit(trained, not limits, _UNTRAINED)
