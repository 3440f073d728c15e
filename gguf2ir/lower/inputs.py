"""The model's inputs, and what all layers derive from them."""

from functools import cached_property

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.tensors import Value, cut, floats, ints, repeat_to, reshape, size_along, unsqueeze


class Inputs:
    """B is the batch, T the new tokens, and N the slots of past and new tokens, some of which may be padding."""

    def __init__(self, nodes: list[Node], stateful: bool) -> None:
        self.stateful = stateful
        self.parameters: list[ov.op.Parameter] = []
        self.named = {
            node.op.name: self._add(node.op.name, ov.Type.i64 if node.integer else ov.Type.f32, -1, -1, *node.shape)
            for node in nodes
            if isinstance(node.op, ops.Input)
        }
        self.new_tokens = self.parameters[0]  # [B, T, ...]: their ids or embeddings
        self.attention_mask = self._add("attention_mask", ov.Type.i64, -1, -1)
        if stateful:
            self.positions = self._add("position_ids", ov.Type.i64, -1, -1)
            self.beam_idx = self._add("beam_idx", ov.Type.i32, -1)
        else:
            self.positions = opset.maximum(opset.subtract(self.tokens_so_far, ints([[1]])), ints([[0]]))

    @cached_property
    def batch_size(self) -> Value:
        return size_along(self.new_tokens, 0)

    @cached_property
    def slots(self) -> Value:
        """[1, N]: their numbers."""
        count = opset.squeeze(size_along(self.attention_mask, 1), ints(0))
        return unsqueeze(opset.range(ints(0), count, ints(1), "i64"), 0)

    @cached_property
    def tokens_so_far(self) -> Value:
        """[B, N]: each slot's position plus one. Slots are not positions, as the NPU pads between past and new."""
        return opset.cum_sum(self.attention_mask, ints(1))

    @cached_property
    def padding_gate(self) -> Value:
        """[B, T, 1]: zero for padding. Multiplied by one and added to zero, which PagedAttention knows to remove."""
        real = opset.convert(unsqueeze(self.of_new_tokens(self.attention_mask), 2), ov.Type.f32)
        return opset.add(opset.multiply(real, floats(1, rank=3)), floats(0, rank=3))

    def of_new_tokens(self, by_slot: Value) -> Value:
        """[B, N] -> [B, T]."""
        return cut(by_slot, 1, self._first_new_slot)

    def make_positions_optional(self, past_keys: Value) -> None:
        """Count on from the cache's length if `position_ids` is empty, as Optimum leaves it for hybrid models."""
        readers, shape = self.positions.output(0).get_target_inputs(), opset.shape_of(self.new_tokens)
        past, new = (
            opset.gather(opset.shape_of(x), ints(axis), ints(0)) for x, axis in ((past_keys, 2), (self.new_tokens, 1))
        )
        counted = repeat_to(opset.add(opset.range(ints(0), new, ints(1), "i64"), past), shape)
        both = opset.concat([reshape(self.positions, (-1,)), reshape(counted, (-1,))], 0)
        first = opset.slice(both, ints([0]), opset.reduce_prod(shape, ints([0]), keep_dims=True), ints([1]))
        positions = opset.reshape(first, shape, special_zero=False)
        for reader in readers:
            reader.replace_source_output(positions.output(0))

    @cached_property
    def _first_new_slot(self) -> Value:
        return opset.subtract(size_along(self.attention_mask, 1), size_along(self.new_tokens, 1))

    def _add(self, name: str, element: ov.Type, *sizes: int) -> Value:
        parameter = ov.op.Parameter(element, ov.PartialShape(list(sizes)))
        parameter.set_friendly_name(name)
        parameter.output(0).set_names({name})
        self.parameters.append(parameter)
        return parameter
