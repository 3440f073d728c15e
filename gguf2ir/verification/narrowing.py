"""Feed-forward blocks with a few of their hidden units. They hold most of a model, and nearly all of a mixture.

Every node stays, and so does every expert. The numbers are the first of each constant, and mean nothing.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.results import TensorRecord

_MATRIX = re.compile(r"(blk\.\d+\.ffn)_(gate|up|gate_up|down)(_exps|_shexp|_chexps)?\.weight(#\d+)?")
_UNPACKED_BY = 64  # The NPU pipeline fails on other rows, so a block keeps its remainder.
_LOUDER = 4  # An export for f16 leaves this much room.
# Between the matrices, these read no size from anywhere but their constants.
_ANY_WIDTH = {
    *("Add", "Subtract", "Multiply", "Divide", "Power", "Minimum", "Maximum", "Clamp", "Convert", "Sqrt", "Exp"),
    *("Swish", "Gelu", "Relu", "PRelu", "Sigmoid", "Tanh", "Elu", "SoftPlus", "Greater", "Negative", "Abs"),
    *("ReduceMean", "ReduceSum", "MVN", "Slice"),
}


@dataclass(frozen=True)
class Block:
    entries: list[TensorRecord]
    exit: TensorRecord
    narrow: int  # the hidden units to keep

    @property
    def hidden(self) -> int:
        return self.exit["shape"][-1]

    def records(self) -> Iterator[TensorRecord]:
        """As they are once narrowed."""
        for each in (*self.entries, self.exit):
            shape = self.shape(each["shape"], -1 if each is self.exit else -2)
            yield each | {"shape": shape, "bytes": self.scaled(each["bytes"])}

    def scaled(self, size: int) -> int:
        return size * self.narrow // self.hidden

    def shape(self, shape: Sequence[int], axis: int) -> list[int]:
        sizes = list(shape)
        sizes[axis] = self.scaled(sizes[axis]) or 1
        return sizes


def blocks(tensors: Sequence[TensorRecord]) -> list[Block]:
    """A new size is no other size of the model, since the NPU pipeline tells blocks apart by their shapes."""
    entries, exits = defaultdict(list), {}
    for each in tensors:
        if match := _MATRIX.fullmatch(each["name"]):
            if match[2] == "down":
                exits[match[1], match[3]] = each
            else:
                entries[match[1], match[3]].append(each)
    taken = {(size, len(each["shape"])) for each in tensors for size in each["shape"]}
    sizes, found = dict[tuple[int, int, int], int](), []
    for key, down in exits.items():
        hidden, rank, group = kind = down["shape"][-1], len(down["shape"]), down["group"]
        if kind not in sizes:
            step = math.lcm(_UNPACKED_BY, group or 1)
            least = (2 if group else 1) * step + hidden % step  # One group alone would be stored another way.
            sizes[kind] = next(size for size in count(least, step) if (size, rank) not in taken)
            taken.add((sizes[kind], rank))
        if entries[key] and sizes[kind] < hidden and not any(x["shape"][-2] % hidden for x in entries[key]):
            found.append(Block(entries[key], down, sizes[kind]))
    return found


def narrow(model: ov.Model, wanted: Sequence[Block]) -> list[Block]:
    """Returns those that it could narrow. The model must be validated afterwards."""
    constants = {node.get_friendly_name(): node for node in model.get_ops() if node.get_type_name() == "Constant"}
    done = []
    for block in wanted:
        entries = [product for each in block.entries for product in _products(constants.get(each["name"]))]
        exits = _products(constants.get(block.exit["name"]))
        if len(entries) < len(block.entries) or not exits or (between := _between(entries, down := exits[0])) is None:
            continue
        for node in between:
            _narrow_operands(node, block)
        for product in entries:
            _narrow_weights(product.input(1), block, axis=len(product.input(1).get_partial_shape()) - 2)
        # A few units of one expert would move the logits too little for a wrong choice to show.
        louder = min((block.hidden / block.narrow) ** 0.5, _LOUDER) if "expert" in block.exit["roles"] else 1
        _narrow_weights(down.input(1), block, len(block.exit["shape"]) - 1, louder)
        done.append(block)
    return done


def first_part(constant: ov.Node, shape: Sequence[int]) -> ov.Node:
    tensor = ov.Tensor(constant.get_element_type(), list(shape))
    tensor.data.reshape(-1)[:] = constant.data.reshape(-1)[: tensor.data.size]  # 4-bit codes are packed in both.
    part = ov.op.Constant(tensor)
    part.set_friendly_name(constant.get_friendly_name())
    return part


def _products(node: ov.Node | None) -> list[ov.Node]:
    """The MatMul that reads this matrix, if nothing else does."""
    while node is not None and len(readers := node.output(0).get_target_inputs()) == 1:
        if (node := next(iter(readers)).get_node()).get_type_name() == "MatMul":
            return [node]
    return []


def _between(entries: Sequence[ov.Node], down: ov.Node) -> list[ov.Node] | None:
    """None if the hidden values pass through anything else, or are read from outside."""
    inside, waiting = {node.get_name(): node for node in entries}, [down.input_value(0).get_node()]
    while waiting:
        node = waiting.pop()
        if node.get_name() not in inside and node.get_type_name() != "Constant":
            if node.get_type_name() not in _ANY_WIDTH:
                return None
            inside[node.get_name()] = node
            waiting += [value.get_node() for value in node.input_values()]
    readers = {port.get_node().get_name() for node in inside.values() for port in node.output(0).get_target_inputs()}
    return list(inside.values())[len(entries) :] if readers <= {*inside, down.get_name()} else None


def _narrow_operands(node: ov.Node, block: Block) -> None:
    """Biases, the weights of norms, and the bounds of halves."""
    for port in node.inputs():
        if (constant := port.get_source_output().get_node()).get_type_name() != "Constant":
            continue
        if node.get_type_name() == "Slice":
            port.replace_source_output(_with_new_sizes(constant, block, constant.data % block.hidden == 0))
        elif (shape := list(constant.shape)) and shape[-1] % block.hidden == 0:
            port.replace_source_output(first_part(constant, block.shape(shape, -1)).output(0))


def _narrow_weights(port: ov.Input, block: Block, axis: int, factor: float = 1) -> None:
    """In groups, the axis of the columns is that of their groups."""
    node = port.get_source_output().get_node()
    if node.get_type_name() != "Constant":
        for each in node.inputs():
            _narrow_weights(each, block, axis, factor)
    elif port.get_node().get_type_name() == "Reshape":
        port.replace_source_output(_with_new_sizes(node, block, np.arange(node.data.size) == axis))
    else:
        part = first_part(node, block.shape(node.shape, axis))
        if node.get_friendly_name().endswith("/scales"):
            part = opset.constant(part.data * part.data.dtype.type(factor), name=node.get_friendly_name())
        port.replace_source_output(part.output(0))


def _with_new_sizes(constant: ov.Node, block: Block, where: np.ndarray) -> ov.Output:
    return opset.constant(np.where(where, constant.data // block.hidden * block.narrow, constant.data)).output(0)
