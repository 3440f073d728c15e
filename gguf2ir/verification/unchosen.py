"""Shows that the NPU pipeline skips experts: one that is never chosen gets NaN scales, which spoil any sum with it."""

import re
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.npu.routing import KNOWN_ROUTER


def has_known_routers(model: ov.Model) -> bool:
    return any(node.get_friendly_name().endswith(KNOWN_ROUTER) for node in model.get_ops())


def hide_known_routers(xml: Path) -> bool:
    """Renames them in the file, so that the pipeline seeks no experts. False if there are none."""
    text = xml.read_bytes()
    if found := (mark := f'{KNOWN_ROUTER}"'.encode()) in text:
        xml.write_bytes(text.replace(mark, b'/ranking"'))
    return found


def spoil_first_experts(model: ov.Model) -> None:
    """In place. A token that chooses the first expert of a block gets another one."""
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    for name, router in nodes.items():
        if name.endswith(KNOWN_ROUTER):
            _set_first_row(router.input_value(1).get_node(), -1.0, columns=slice(1))
            scales = re.compile(re.escape(name.removesuffix(KNOWN_ROUTER)) + r"(#\d+)?/scales")
            for each in filter(scales.fullmatch, nodes):
                _set_first_row(nodes[each], np.nan)


def _set_first_row(constant: ov.Node, value: float, columns: slice = slice(None)) -> None:
    values = constant.data.copy()
    values[0, columns] = value
    constant.output(0).replace(opset.constant(values).output(0))
