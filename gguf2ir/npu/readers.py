"""Mends an IR on which the NPU pipeline fails with "map::at".

The pipeline runs like blocks of ops as one function, and needs all of them to have the same outputs. That holds if like
ops have as many readers. So an op with an unusual number gets a Convert that changes nothing, and is in no such block.
This is not done for every model, as it can also set the last layer apart, which is then compiled on its own.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from copy import deepcopy
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "Slice")  # No pattern of a cache ends in these.
_SUFFIX = "/apart"


def set_unusual_ops_apart(xml: Path) -> bool:
    """In the file. False if there are none, or if that has been done."""
    tree = ElementTree.parse(xml)
    [layers], [edges] = tree.findall("layers"), tree.findall("edges")
    if any(layer.attrib["name"].endswith(_SUFFIX) for layer in layers):
        return False
    leaving = defaultdict(list)
    for edge in edges:
        leaving[edge.attrib["from-layer"]].append(edge)
    unusual = list(_unusual(list(layers), leaving))
    for number, layer in enumerate(unusual, 1 + max(int(layer.attrib["id"]) for layer in layers)):
        [port] = layer.findall("output/port")
        layers.append(_convert(str(number), layer.attrib["name"] + _SUFFIX, port))
        for edge in leaving[layer.attrib["id"]]:
            edge.attrib |= {"from-layer": str(number), "from-port": "1"}
        ends = {"from-layer": layer.attrib["id"], "from-port": port.attrib["id"], "to-layer": str(number)}
        SubElement(edges, "edge", ends | {"to-port": "0"})
    if unusual:
        tree.write(xml, encoding="utf-8", xml_declaration=True)
    return bool(unusual)


def _unusual(layers: list[Element], leaving: dict[str, list[Element]]) -> Iterator[Element]:
    alike: dict[Hashable, dict[Element, int]] = defaultdict(dict)
    for layer in layers:
        if layer.attrib["type"] in _ARITHMETIC and _is_activation(layer):
            shapes = tuple(tuple(dim.text for dim in port.iter("dim")) for port in layer.iter("port"))
            alike[layer.attrib["type"], shapes][layer] = len(leaving[layer.attrib["id"]])
    for readers in alike.values():
        [(usual, _)] = Counter(readers.values()).most_common(1)
        yield from (layer for layer, count in readers.items() if count != usual)


def _is_activation(layer: Element) -> bool:
    """Several floats for each token. Masks, weights and sizes have other shapes."""
    [port] = layer.findall("output/port")
    sizes = [dim.text for dim in port.iter("dim")]
    return port.get("precision") == "FP32" and sizes[:2] == ["-1", "-1"] and sizes[-1] not in ("-1", "1")


def _convert(number: str, name: str, like: Element) -> Element:
    layer = Element("layer", id=number, name=name, type="Convert", version="opset1")
    SubElement(layer, "data", destination_type="f32")
    for place, side in enumerate(("input", "output")):
        port = SubElement(SubElement(layer, side), "port", id=str(place), precision="FP32")
        port.extend(map(deepcopy, like.iter("dim")))
    return layer
