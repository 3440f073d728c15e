"""Makes VLMPipeline read a whole chat again in each turn, where it runs without PagedAttention.

Otherwise it reads only the new turn, and numbers its tokens as if neither that turn nor the earlier ones held an image,
which is wrong for M-RoPE. It starts over for any model in which it finds a recurrent state.
"""

import openvino as ov
import openvino.opset13 as opset
from openvino.op.util import Variable, VariableInfo

from gguf2ir.lower.tensors import Value, floats, ints, size_along


def through_recurrent_state(batch_size: Value) -> Value:
    """The same size, times a constant 1 from the shape of such a state. Compiling folds that, and the state is gone."""
    info = VariableInfo()
    info.data_type, info.data_shape, info.variable_id = ov.Type.f32, ov.PartialShape([-1, 1, 1]), "read_whole_chats"
    state = opset.read_value(opset.broadcast(floats(0), opset.concat([batch_size, ints([1, 1])], 0)), Variable(info))
    return opset.multiply(batch_size, size_along(state, 1))
