"""An EAGLE-3 head as GenAI takes it, and the marks by which GenAI finds the model's hidden states.

The head reads the inputs of three of the model's layers, joined by the matrix `fc`, together with the next token.
GenAI moves `fc` into the model, and for further tokens feeds the head its own last state.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.draft.choice import EMBEDDINGS, WITHOUT_DRAFT
from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.graph.passes import run_passes
from gguf2ir.lift.lifting import lift_product
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.lower.lowering import Lowered, lower
from gguf2ir.lower.refusals import fail_with
from gguf2ir.lower.tensors import Value, cut, floats, output_of
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, open_gguf
from gguf2ir.source.rewrite import Rewrite
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.recorder import layer_input_names
from gguf2ir.weights import WeightStore

STATES = "hidden_states"  # the place under which the manifest has their divisor
_HEAD, _FC, _TOKEN_MAP = "output.weight", "fc.weight", "d2t"
_NO_STATES = "This draft head got no hidden states from its model. It needs OpenVINO GenAI 2026.3 or later."


def completed(
    head: GgufModel, model: GgufModel, path: Path, reporter: Reporter, require_room: Callable[[int], None]
) -> GgufModel:
    """A copy at `path` with the matrices that the head borrows, which llama.cpp then runs without the model."""
    copy, lent = Rewrite(head), Rewrite(model).tensors
    copy.tensors[EMBEDDINGS] = lent[EMBEDDINGS]
    copy.tensors.setdefault(_HEAD, lent.get(_HEAD, lent[EMBEDDINGS]))
    require_room(sum(tensor.nbytes for tensor in copy.tensors.values()))
    copy.write(path, reporter, preview=False)
    return replace(open_gguf(path), origin=head.origin)


def state_name(layer: int) -> str:
    """Of the node that is the input of `layer`. GenAI counts it as the output of the layer before."""
    return f"model.layers.{layer - 1}/hidden_state"


def find_states(graph: Graph, llama: LlamaProcess, layers: Sequence[int]) -> list[Node]:
    """The nodes of the model's graph that llama.cpp would hand to the head."""
    refusal = f"This model's layers do not give out the states that an EAGLE-3 head reads; {WITHOUT_DRAFT}."
    try:
        names = llama.call(layer_input_names, layers)
    except SourceError as error:  # llama.cpp stops if the architecture has no such place.
        raise UnsupportedModelError(refusal) from error
    found = [[node for node in graph.nodes() if node.name == name and len(node.shape) == 1] for name in names]
    if any(len(nodes) != 1 for nodes in found):
        raise UnsupportedModelError(refusal)
    return [node for [node] in found]


def state_divisor(states: Sequence[Node], divisors: Mapping[str, float]) -> float:
    """What the model's states are divided by, to keep them within f16."""
    divisor, *others = {divisors.get(node.name, 1) for node in states}
    if others:
        raise UnsupportedModelError(
            "The states that the EAGLE-3 head reads need different scales to fit f16; "
            "export with --device CPU, or without --draft."
        )
    return divisor


def mark_states(model: ov.Model, states: Mapping[str, Value]) -> None:
    """Name each state. GenAI looks only at nodes of the form Add(x, MatMul(Multiply)), so each is given that form."""
    for node in model.get_ordered_ops():  # In all layers, as the NPU pipeline compiles equal layers only once.
        if node.get_type_name() == "Add" and _is_gated_product(node.input_value(0)) and _is_residual(node):
            product, residual = node.input_values()
            node.input(0).replace_source_output(residual)
            node.input(1).replace_source_output(product)
    for name, value in states.items():
        state = output_of(value)
        node = state.get_node()
        if node.get_type_name() != "Add" or not _is_gated_product(node.input_value(1)):
            readers, width = state.get_target_inputs(), state.get_partial_shape()[-1].get_length()
            zero = opset.multiply(cut(state, 2, 0, 1), floats(0, rank=3))
            node = opset.add(state, opset.matmul(zero, floats(np.ones((width, 1))), False, True))
            for reader in readers:
                reader.replace_source_output(node.output(0))
        node.set_friendly_name(name)


def _is_gated_product(value: ov.Output) -> bool:
    node = value.get_node()
    return node.get_type_name() == "MatMul" and node.input_value(0).get_node().get_type_name() == "Multiply"


def _is_residual(add: ov.Node) -> bool:
    return add.input_value(1).get_node().get_type_name() == "Add"


def translate_head(
    head: GgufModel, llama: LlamaProcess, store: WeightStore, layers: Sequence[int], divisor: float
) -> tuple[Graph, Lowered]:
    """`head` is the completed file. `divisor` is that of the model's states, and the head's own get it too."""
    graph = lift_product(TracedModel.of(head, llama, store.values, None, "eagle3"), _HEAD)
    [joined] = (node for node in graph.nodes() if node.op == ops.Input("inputs_embeds"))
    last_state = next(node for node in reversed(graph.nodes()) if isinstance(node.op, ops.Normalize)).inputs[0]
    if divisor != 1:
        _divide_states(graph, last_state, joined, divisor)
    states = build.named_input(ops.HIDDEN_STATES, head.tensors[_FC].shape[-1:])
    joined.become(build.apply(ops.Linear(ops.Rows(_FC)), states, shape=joined.shape))
    run_passes(graph)

    lowered = lower(graph, store)
    model = lowered.model
    mark_states(model, {"model.midlayer/hidden_state": lowered.values[last_state]})
    first_join = next(node for node in graph.nodes() if isinstance(node.op, ops.Concat))
    fail_with(output_of(lowered.values[first_join]).get_node(), _NO_STATES)
    # Without `fc`, the same input is a third as wide.
    lowered.values[states].set_partial_shape(ov.PartialShape([-1, -1, -1]))
    model.add_results([_token_offsets(head, store, llama.facts.vocabulary_size)])
    model.set_rt_info("True", "eagle3_mode")
    model.set_rt_info(" ".join(str(layer - 1) for layer in layers), "hidden_layers_list")
    model.validate_nodes_and_infer_types()
    return graph, lowered


def _divide_states(graph: Graph, last_state: Node, first_state: Node, divisor: float) -> None:
    """The first state arrives divided. All that is added to it is divided too, and the norms undo that."""
    divided = {first_state}

    def divide(node: Node) -> Node:
        if node.op == ops.Binary("add"):
            node.inputs = tuple(map(divide, node.inputs))
            divided.add(node)
        return node if node in divided else build.affine(node, 1 / divisor)

    divide(last_state)
    for node in graph.nodes():
        if isinstance(node.op, ops.Normalize) and node.inputs[0] in divided:
            node.op = replace(node.op, epsilon=node.op.epsilon / divisor**2)


def _token_offsets(head: GgufModel, store: WeightStore, vocabulary_size: int) -> ov.op.Result:
    """The head scores only some tokens. The GGUF lists their ids, and GenAI adds an offset to each one's place."""
    places = np.arange(head.tensors[_HEAD].shape[0], dtype=np.int64)
    ids = store.values(_TOKEN_MAP) if _TOKEN_MAP in head.tensors else places
    if ids.min() < 0 or ids.max() >= vocabulary_size or len(np.unique(ids)) < len(ids):
        raise SourceError(f"{head.origin} is damaged: d2t is not a list of distinct token ids; convert it again.")
    offsets = opset.constant((ids - places).astype(np.int64))
    offsets.set_friendly_name(_TOKEN_MAP)
    result = opset.result(offsets)
    result.output(0).set_names({_TOKEN_MAP})
    return result
