"""Write a model's XML with its placeholders as constants.

OpenVINO can save only constants that are in memory. So the graph is saved with Parameters in their place, and the
text of those layers is changed to point into the .bin file.
"""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import openvino as ov

from gguf2ir.weights.stored import DECOMPRESS

_CONSTANT_OFFSET = re.compile(rb' offset="(\d+)"(?= size=)')
_PARAMETER = re.compile(
    rb'type="Parameter"( version="opset1">\s*<data [^>]*?) />(.*?<port [^>]*?)( names="[^"]*")?( ?/?>)', re.S
)
_DECOMPRESS = re.compile(DECOMPRESS.encode() + rb'" type="Convert" version="opset1">\s*<data [^>]*>')
_DECOMPRESSION_MARK = b'\n\t\t\t<rt_info><attribute name="decompression" version="0" /></rt_info>'


def serialize(model: ov.Model, spans: Mapping[str, tuple[int, int]], base: int) -> tuple[bytes, bytes]:
    """The XML, and the graph's own small constants, which belong at offset `base` of the .bin file.

    `spans` gives the offset and size of each placeholder, by its unique `get_name()`.
    """
    _name_nodes(model)
    with tempfile.TemporaryDirectory(prefix="gguf2ir-") as folder:
        xml_path, bin_path = Path(folder, "graph.xml"), Path(folder, "graph.bin")
        ov.serialize(model, xml_path, bin_path)
        xml, constants = xml_path.read_bytes(), bin_path.read_bytes()
    xml = _CONSTANT_OFFSET.sub(lambda match: b' offset="%d"' % (int(match[1]) + base), xml)
    # The Parameters are the first layers, in the model's order.
    pending = [spans.get(parameter.get_name()) for parameter in reversed(model.get_parameters())]

    def as_constant(match: re.Match[bytes]) -> bytes:
        span = pending.pop()
        if span is None:
            return match[0]
        return b'type="Const"%s offset="%d" size="%d" />%s%s' % (match[1], *span, match[2], match[4])

    xml = _PARAMETER.sub(as_constant, xml, count=len(pending))
    assert not pending
    return _DECOMPRESS.sub(lambda match: match[0] + _DECOMPRESSION_MARK, xml), constants


def _name_nodes(model: ov.Model) -> None:
    """Default names count all nodes that the process has made so far, and would differ from run to run."""
    if model.get_friendly_name() == model.get_name():
        model.set_friendly_name("model")
    for index, node in enumerate(model.get_ordered_ops()):
        default, kind = node.get_name(), node.get_type_name()
        if node.get_friendly_name() == default:
            node.set_friendly_name(f"{kind}.{index}")
        if kind in ("Parameter", "Result") and default in (tensor := node.get_output_tensor(0)).get_names():
            tensor.set_names({node.get_friendly_name()})
        if kind == "Loop":
            _name_nodes(ov.Model(node.get_function()))
