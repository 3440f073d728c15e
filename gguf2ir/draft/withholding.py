"""Keep a draft from proposing the end of an answer.

GenAI's NPU pipeline looks for a stop token only at the end of an accepted run. The model's own token stands there.
"""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as opset

_NAME = "withheld_tokens"
_NEVER = -30_000  # within the range of f16


def withhold(model: ov.Model, places: Sequence[int]) -> None:
    """`places` are among the logits, which are the model's first output."""
    result = model.results[0]
    logits = result.input_value(0)
    bias = np.zeros((1, 1, logits.get_partial_shape()[-1].get_length()), np.float32)
    bias[..., [place for place in places if place < bias.size]] = _NEVER
    names, biased = logits.get_names(), opset.add(logits, bias, name=_NAME)
    logits.set_names(set())
    biased.output(0).set_names(names)
    result.input(0).replace_source_output(biased.output(0))


def without_withholding(model: ov.Model) -> ov.Model:
    """So that its logits can be compared with llama.cpp's."""
    last = model.results[0].input_value(0)
    if last.get_node().get_friendly_name() == _NAME:
        last.replace(last.get_node().input_value(0))
    return model
