"""Where a reranker's document begins. The ids tell, as not every caller passes token types."""

from functools import reduce

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.tensors import Value, ints, unsqueeze


@lower_op.register
def _after_any(op: ops.AfterAny, node: Node, context: Context) -> Value:
    [ids] = context.operands(node)
    is_any = reduce(opset.logical_or, (opset.equal(ids, np.full((1, 1), each, np.int32)) for each in op.ids))
    found = opset.select(is_any, context.inputs.attention_mask, ints([[0]]))  # Padding may have such an id.
    is_after = opset.greater(opset.cum_sum(found, ints(1)), found)
    return opset.convert(unsqueeze(is_after, 2), ov.Type.f32)
