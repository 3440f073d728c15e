"""Where the blocks of tokens lie among the slots, and which of them each token sees."""

from functools import cached_property

import openvino.opset13 as opset

from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import Value, ints, repeat_to, size_along, unsqueeze


class BlockLayout:
    """M is the number of blocks. It counts one more than can be finished, so that it is never zero."""

    def __init__(self, inputs: Inputs, period: int) -> None:
        self._inputs, self._period = inputs, period
        self._slot_count = size_along(inputs.attention_mask, 1)
        self.count = opset.add(opset.divide(self._slot_count, ints([period])), ints([1]))

    @cached_property
    def numbers(self) -> Value:
        """[1, M]."""
        return unsqueeze(opset.range(ints(0), opset.squeeze(self.count, ints(0)), ints(1), "i64"), 0)

    @cached_property
    def first_positions(self) -> Value:
        """[1, M]."""
        return opset.multiply(self.numbers, ints([[self._period]]))

    @cached_property
    def finished_count(self) -> Value:
        """[B, T, 1]: how many blocks end at each new token or before it."""
        so_far = self._inputs.of_new_tokens(self._inputs.tokens_so_far)
        return unsqueeze(opset.divide(so_far, ints([[self._period]])), 2)

    @cached_property
    def is_finished(self) -> Value:
        """[B, T, M]."""
        return opset.less(unsqueeze(self.numbers, 1), self.finished_count)

    @cached_property
    def of_slots(self) -> Value:
        """[B, N]: each slot's block."""
        positions = opset.maximum(opset.subtract(self._inputs.tokens_so_far, ints([[1]])), ints([[0]]))
        return opset.divide(positions, ints([[self._period]]))

    def member_positions(self, length: int) -> Value:
        """[1, M, length]: of the tokens that end with each block's last. Those before the first are negative."""
        return opset.add(unsqueeze(self.first_positions, 2), ints([[range(self._period - length, self._period)]]))

    def slots_of(self, positions: Value) -> Value:
        """[1, K] -> [B, K]. A position that no token has gets any slot."""
        mask = self._inputs.attention_mask
        places = opset.multiply(self._inputs.tokens_so_far, mask)  # Padding goes to place 0.
        room = opset.concat([self._inputs.batch_size, opset.add(self._slot_count, ints([1]))], 0)
        slots = repeat_to(self._inputs.slots, opset.shape_of(mask))
        by_place = opset.scatter_elements_update(opset.broadcast(ints(0), room), places, slots, ints(1))
        wanted = opset.maximum(opset.add(positions, ints([[1]])), ints([[0]]))
        wanted = opset.minimum(wanted, unsqueeze(self._slot_count, 0))
        return opset.gather(by_place, opset.squeeze(wanted, ints(0)), ints(1))
