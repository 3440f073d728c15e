"""The model's inputs, and what all layers derive from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.tensors import Value, cut, floats, ints, repeat_to, reshape, size_along, transpose, unsqueeze
from gguf2ir.lower.whole_chats import through_recurrent_state


@dataclass(frozen=True)
class PromptLayout:
    """How GenAI lays a prompt out, which in `VLMPipeline` depends on the model's type."""

    position_rows: int = 1  # 1: [B, T]. 3: time, row and column, [3, B, T]. 4: the same after a row for text.
    first_position: int = 0
    image_tokens: int = 0  # the most in one run


TEXT_ONLY = PromptLayout()


class Inputs:
    """B is the batch, T the new tokens, and N the slots of past and new tokens, some of which may be padding."""

    def __init__(self, nodes: list[Node], stateful: bool, layout: PromptLayout = TEXT_ONLY) -> None:
        self.stateful = stateful
        self._needs_whole_chats = layout.position_rows == 3  # The models with four rows have recurrent layers.
        self.parameters: list[ov.op.Parameter] = []
        self.named = {
            node.op.name: self._add(node.op.name, ov.Type.i64 if node.integer else ov.Type.f32, -1, -1, *node.shape)
            for node in nodes
            if isinstance(node.op, ops.Input)
        }
        # [B, T, ...]: their embeddings or ids, or else an encoder's patches
        self.new_tokens = self.named.get("inputs_embeds", self.named.get("input_ids", self.parameters[0]))
        self.attention_mask = self._add("attention_mask", ov.Type.i64, -1, -1)
        self.position_rows: Value = None  # [3, B, T], with M-RoPE
        if not stateful:
            self.positions = opset.maximum(opset.subtract(self.tokens_so_far, ints([[1]])), ints([[0]]))
            return
        if layout.position_rows > 1:
            self.position_rows = cut(self._add("position_ids", ov.Type.i64, layout.position_rows, -1, -1), 0, -3)
            self.given_positions = opset.gather(self.position_rows, ints(0), ints(0))
        else:
            self.given_positions = self._add("position_ids", ov.Type.i64, -1, -1)
        self.positions = self._recounted(layout.first_position) if layout.first_position else self.given_positions
        self.beam_idx = self._add("beam_idx", ov.Type.i32, -1)

    @cached_property
    def batch_size(self) -> Value:
        size = size_along(self.new_tokens, 0)
        return through_recurrent_state(size) if self._needs_whole_chats else size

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
        """[B, T, 1]: zero for padding."""
        return self._gate(1, 0)

    @cached_property
    def open_gate(self) -> Value:
        """[B, T, 1]: ones."""
        return self._gate(0, 1)

    @cached_property
    def one_for_padding(self) -> Value:
        """[B, T, 1]: zero for real tokens."""
        return self._zero_if_paged(opset.subtract(ints([[1]]), self.of_new_tokens(self.attention_mask)), np.float32)

    @cached_property
    def one_if_paged(self) -> Value:
        """[1]: zero on the other backends."""
        is_real = reshape(self._zero_if_paged(self.of_new_tokens(self.attention_mask), np.int32), (-1,))
        return opset.subtract(ints([1]), opset.convert(opset.gather(is_real, ints([-1]), ints(0)), ov.Type.i64))

    @cached_property
    def token_types(self) -> Value:
        """[B, T]: one for the tokens of an image."""
        return self._add("token_type_ids", ov.Type.i64, -1, -1)

    @cached_property
    def text_counts(self) -> tuple[Value, Value]:
        """How many new text tokens lie before each new token [B, T], and up to and at each slot [B, N].

        A query and a later key belong to one image exactly if the two counts are equal.
        """
        is_text = opset.subtract(ints([[1]]), self.token_types)
        counts = opset.cum_sum(is_text, ints(1))
        by_slot = opset.pad(counts, opset.concat([ints([0]), self._first_new_slot], 0), ints([0, 0]), "constant")
        return opset.subtract(counts, is_text), by_slot

    @cached_property
    def image_places(self) -> Value:
        """[image tokens, 2]: their places in [B, T].

        GenAI's mask is [1, 1] for a prompt without images, and [1, tokens] where PagedAttention has [tokens, 1].
        """
        sizes = size_along(self.new_tokens, 0, 1)
        flat = reshape(self._add("visual_pos_masks", ov.Type.boolean, -1, -1), (-1,))
        mask = opset.reshape(repeat_to(flat, opset.reduce_prod(sizes, ints([0]), keep_dims=True)), sizes, False)
        return transpose(opset.non_zero(mask), (1, 0))

    def add_image_features(self, count: int, width: int) -> Value:
        """[count, image tokens, width]."""
        return self._add("deepstack_visual_embeds", ov.Type.f32, count, -1, width)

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

    def _gate(self, factor: float, summand: float) -> Value:
        """The mask in the form whose product PagedAttention knows to remove."""
        real = opset.convert(unsqueeze(self.of_new_tokens(self.attention_mask), 2), ov.Type.f32)
        return opset.add(opset.multiply(real, floats(factor, rank=3)), floats(summand, rank=3))

    def _recounted(self, first: int) -> Value:
        """Without PagedAttention, GenAI counts the prompt from `first` and the answer from 0, so a position repeats.

        There, they are counted on the attention mask.
        """
        counted = opset.add(self.of_new_tokens(self.tokens_so_far), ints([[first - 1]]))
        correction = self._zero_if_paged(opset.subtract(counted, self.given_positions), np.int32)
        return opset.add(self.given_positions, opset.convert(opset.squeeze(correction, ints(2)), ov.Type.i64))

    def _zero_if_paged(self, from_mask: Value, dtype: type) -> Value:
        """[B, T] -> [B, T, 1], by way of a padding gate on a variable, which PagedAttention removes with the mask."""
        always = opset.equal(self.given_positions, self.given_positions)
        real, value, ones = (
            opset.convert(unsqueeze(x, 2), dtype) for x in (self.of_new_tokens(self.attention_mask), from_mask, always)
        )
        gate = opset.add(opset.multiply(real, np.zeros((1, 1, 1), dtype)), opset.add(value, ones))
        return opset.subtract(opset.multiply(ones, gate), ones)

    @cached_property
    def _first_new_slot(self) -> Value:
        return opset.subtract(size_along(self.attention_mask, 1), size_along(self.new_tokens, 1))

    def _add(self, name: str, element: ov.Type, *sizes: int) -> Value:
        parameter = ov.op.Parameter(element, ov.PartialShape(list(sizes)))
        parameter.set_friendly_name(name)
        parameter.output(0).set_names({name})
        self.parameters.append(parameter)
        return parameter
