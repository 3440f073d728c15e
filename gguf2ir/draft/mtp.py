"""An MTP head as GenAI takes it: from a token's embedding and the state before it, to the next state.

GenAI runs it only in `VLMPipeline`, and lends it the model's embeddings and output matrix.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.draft.choice import EMBEDDINGS, WITHOUT_DRAFT, is_same_matrix, misfit
from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.graph.passes import run_passes
from gguf2ir.lift.lifting import lift_unoptimized
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.source import GgufModel
from gguf2ir.trace.model import TracedModel
from gguf2ir.weights import WeightStore


def lift_head(head: GgufModel, llama: LlamaProcess, store: WeightStore, model: GgufModel, target: Graph) -> Graph:
    """`target` is the graph of `model`. `llama` has loaded the head."""
    graph = lift_unoptimized(TracedModel.of(head, llama, store.values, None, "mtp"))
    run_passes(graph)
    nodes = graph.nodes()
    lookups = [node for node in nodes if isinstance(node.op, ops.Lookup)]
    states = [node for node in nodes if node.op == ops.Input("inputs_embeds")]
    if len(lookups) != 1 or len(states) != 1:
        raise _unsuited("its head does not read one token and one state")
    [embeddings], [state] = lookups, states
    for own, lent, kind in (
        (_matrix(embeddings), EMBEDDINGS, "token embeddings are"),
        (_matrix(graph.output), _matrix(target.output), "output matrix is"),
    ):
        if not is_same_matrix(head, own, model, lent):
            if head.paths == model.paths:
                raise _unsuited(f"its head's {kind} not the model's")
            raise misfit(head, model, f"its {kind} not the model's")
    state.become(build.named_input(ops.HIDDEN_STATES, state.shape))
    embeddings.become(build.named_input("inputs_embeds", embeddings.shape))
    return Graph({"last_hidden_state": graph.output.inputs[0]}, graph.task)


def require_lendable_embeddings(table: Graph) -> None:
    """The head gets the output of the model that looks tokens up, which must therefore do nothing else."""
    if not all(isinstance(node.op, ops.Input | ops.ReplaceIds | ops.Lookup) for node in table.nodes()):
        raise _unsuited("it scales its token embeddings")


def absent_encoder() -> ov.Model:
    """VLMPipeline loads no folder without an image encoder. This one lacks `pixel_values`, so an image is an error."""
    nothing = opset.parameter([1], np.float32, name="this_export_takes_no_images")
    return ov.Model([opset.result(opset.relu(nothing))], [nothing])


def _matrix(node: Node) -> str:
    if not isinstance(node.op, ops.Linear | ops.Lookup) or node.op.matrix.order:
        raise _unsuited("its logits do not come straight from the output matrix")
    return node.op.matrix.tensor


def _unsuited(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"GenAI cannot draft for this model with an MTP head, as {reason}; {WITHOUT_DRAFT}.")
