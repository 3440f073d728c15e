"""What the lowering rules of one model share, and the table of those rules."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import singledispatch
from typing import Any, Literal

import openvino as ov
import openvino.opset13 as opset
from openvino.op.util import Variable, VariableInfo

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node, Shape, count_readers
from gguf2ir.lower.backends import judge_backends
from gguf2ir.lower.blocks import BlockLayout
from gguf2ir.lower.inputs import TEXT_ONLY, Inputs, PromptLayout
from gguf2ir.lower.masks import build_mask
from gguf2ir.lower.names import Names
from gguf2ir.lower.npu import masks as npu_masks
from gguf2ir.lower.npu.parts import Layers
from gguf2ir.lower.npu.wiring import Wiring
from gguf2ir.lower.tensors import Value, floats, ints, output_of, repeat_to, reshape, size_along
from gguf2ir.weights import Quirk, WeightStore

StateKind = Literal["key", "value", "conv", "ssm"]


class Context:
    """A per-token node of shape s is a tensor [B, T, *s] here; any other node is a constant of its own shape."""

    def __init__(
        self, graph: Graph, store: WeightStore, paged_attention: bool = False, layout: PromptLayout = TEXT_ONLY
    ) -> None:
        self.store = store
        self.nodes = graph.nodes()
        self.readers = count_readers(self.nodes)
        self.names = Names(graph, self.nodes, store.model)
        stateful = graph.task == "text-generation"
        self.inputs = Inputs(self.nodes, stateful, layout)
        device = store.profile.device
        self.backends = judge_backends(self.nodes, device, paged_attention, layout.image_tokens) if stateful else {}
        self.for_npu_pipeline = stateful and device == "NPU"
        self.npu_layers = Layers(self.nodes, self.readers)
        self.npu_wiring = Wiring(self.nodes if self.has(Quirk.NPU_IGNORES_CONNECTIONS) else [])
        self.notices: list[str] = []
        self.values: dict[Node, Value] = {}
        self.sinks: list[ov.Node] = []
        self.states: Counter[StateKind] = Counter()
        self.state_shapes: list[Shape] = []
        self.first_states: dict[StateKind, Value] = {}
        self._shared: dict[Hashable, Any] = {}

    def has(self, quirk: Quirk) -> bool:
        return quirk.holds_for(self.store.profile.device, generates=self.inputs.stateful)

    @property
    def suits_paged_attention(self) -> bool:
        return "pa" in self.backends and self.backends["pa"].supported

    @property
    def npu_obstacle(self) -> str:
        support = self.backends.get("npu")
        return support.note if support and not support.supported else ""

    def operands(self, node: Node) -> list[Value]:
        return [self.values[source] for source in node.inputs]

    def shaped(self, node: Node, shape: Shape) -> Value:
        if shape == node.shape:
            return self.values[node]
        return reshape(self.values[node], leading(node, 0) + shape)

    def aligned(self, node: Node, reader: Node) -> Value:
        """The node in its reader's rank. The GPU plugin miscomputes elementwise ops whose operands differ in rank."""
        shape = (1,) * (len(reader.shape) - len(node.shape)) + node.shape
        if node.per_token:
            return self.npu_wiring.operand(node, self.shaped(node, shape))
        return reshape(self.values[node], leading(reader, 1) + shape)

    def spread(self, reader: Node) -> list[Value]:
        """The reader's operands, each with a copy for every token if any is per token."""
        model = next((self.values[source] for source in reader.inputs if source.per_token), None)
        values = []
        for source, value in zip(reader.inputs, self.operands(reader), strict=True):
            if model is not None and not source.per_token:
                values.append(repeat_to(value, opset.concat([size_along(model, 0, 1), ints(source.shape)], 0)))
            else:
                values.append(value)
        return values

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def mask(self, op: ops.Attention) -> Value:
        build = npu_masks.build_mask if self.has(Quirk.NPU_COMPARES_SLOWLY) else build_mask
        return self.once((op.mask, op.slopes), lambda: build(op.mask, op.slopes, self.inputs))

    def query_scale(self, queries: Node) -> float | None:
        """Attention's scale, if the RoPE tables of these queries take it."""
        return self.npu_layers.query_scales.get(queries) if self.has(Quirk.NPU_SCALES_QUERIES_APART) else None

    def blocks(self, period: int) -> BlockLayout:
        layout: BlockLayout = self.once((BlockLayout, period), lambda: BlockLayout(self.inputs, period))
        return layout

    def state(self, kind: StateKind, shape: tuple[int, ...]) -> tuple[Value, Callable[[Value], None]]:
        """A variable [B, *shape] that starts as zeros, in beam order, and the function that stores its next value.

        A size of 0 is an axis that grows. The NPU pipeline finds states by these ids.
        """
        zeros = opset.broadcast(floats(0), opset.concat([self.inputs.batch_size, ints(shape)], 0))
        if not self.inputs.stateful:
            return zeros, lambda present: None
        number = self.states[kind]
        self.states[kind] += 1
        self.state_shapes.append(shape)
        info = VariableInfo()
        info.data_type = ov.Type.f32
        info.data_shape = ov.PartialShape([-1, *(size or -1 for size in shape)])
        if kind in ("key", "value"):
            info.variable_id = f"past_key_values.{number}.{kind}present.{number}.{kind}"
        else:
            info.variable_id = f"cache_params.past.{kind}.{number}cache_params.present.{kind}.{number}"
        variable = Variable(info)
        past = opset.gather(opset.read_value(zeros, variable), self.inputs.beam_idx, ints(0))
        self.first_states.setdefault(kind, past)
        assign = opset.assign(past, variable)  # It can be made only from a node, and a Loop has several outputs.
        self.sinks.append(assign)
        return past, lambda present: assign.input(0).replace_source_output(output_of(present))


def leading(node: Node, size: int) -> tuple[int, ...]:
    """`size` for each of the batch and token axes, if the node has them."""
    return (size, size) if node.per_token else ()


def axis_of(node: Node, axis: int) -> int:
    return axis % len(node.shape) + 2 * node.per_token


@singledispatch
def lower_op(op: ops.Op, node: Node, context: Context) -> Value:
    """Register a function for each op with `@lower_op.register`; the type of its first argument says which."""
    raise NotImplementedError(f"{type(op).__name__} has no lowering")
