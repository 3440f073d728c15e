"""Mends an IR on which the NPU pipeline fails with "map::at".

The pipeline runs like blocks of ops as one function, and needs all of them to have the same outputs. That holds if like
ops have as many readers. So an op with an unusual number gets one reader that is like no other op, and joins no block.
This is not done for every model, as it can also set the last layer apart, which is then compiled on its own.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from copy import deepcopy
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

_SUFFIX = "/apart"
_BEYOND_ANY_VALUE = 1e30


def set_unusual_ops_apart(xml: Path) -> bool:
    """In the file. False if there are none, or if that has been done."""
    tree = ElementTree.parse(xml)
    [layers], [edges] = tree.findall("layers"), tree.findall("edges")
    if any(layer.attrib["name"].endswith(_SUFFIX) for layer in layers):
        return False
    leaving = defaultdict(list)
    for edge in edges:
        leaving[edge.attrib["from-layer"]].append(edge)
    value_of = _values(list(layers), list(edges))
    unusual = list(_unusual(list(layers), list(edges), value_of))
    for number, layer in enumerate(unusual, 1 + max(int(layer.attrib["id"]) for layer in layers)):
        [port] = layer.findall("output/port")
        bound = _BEYOND_ANY_VALUE * (1 + int(value_of[layer.attrib["id"]]))
        layers.append(_clamp(str(number), layer.attrib["name"] + _SUFFIX, bound, port))
        for edge in leaving[layer.attrib["id"]]:
            edge.attrib |= {"from-layer": str(number), "from-port": "1"}
        ends = {"from-layer": layer.attrib["id"], "from-port": port.attrib["id"], "to-layer": str(number)}
        SubElement(edges, "edge", ends | {"to-port": "0"})
    if unusual:
        tree.write(xml, encoding="utf-8", xml_declaration=True)
    return bool(unusual)


def _unusual(layers: list[Element], edges: list[Element], value_of: dict[str, str]) -> Iterator[Element]:
    inputs = {
        (value_of[edge.attrib["from-layer"]], value_of[edge.attrib["to-layer"]], edge.get("to-port")) for edge in edges
    }
    readers = Counter(source for source, _, _ in inputs)
    alike: dict[Hashable, dict[Element, int]] = defaultdict(dict)
    for layer in filter(_is_activation, layers):
        shapes = tuple(tuple(dim.text for dim in port.iter("dim")) for port in layer.iter("port"))
        alike[layer.attrib["type"], shapes][layer] = readers[value_of[layer.attrib["id"]]]
    for counts in alike.values():
        [(usual, _)] = Counter(counts.values()).most_common(1)
        yield from (layer for layer, count in counts.items() if count != usual)


def _values(layers: list[Element], edges: list[Element]) -> dict[str, str]:
    """For each layer's id, that of the first one that computes the same, as the pipeline merges those."""
    arriving = defaultdict(list)
    for edge in sorted(edges, key=lambda edge: edge.attrib["to-port"]):
        arriving[edge.attrib["to-layer"]].append((edge.attrib["from-layer"], edge.attrib["from-port"]))
    first, value_of = dict[Hashable, str](), dict[str, str]()
    for layer in layers:  # They are in topological order, and equal constants have one offset.
        number = layer.attrib["id"]
        settings = tuple(item for data in layer.findall("data") for item in data.attrib.items())
        operands = tuple((value_of[source], port) for source, port in arriving[number])
        is_unique = layer.attrib["type"] == "Parameter" or layer.find("body") is not None
        value_of[number] = number if is_unique else first.setdefault((layer.attrib["type"], settings, operands), number)
    return value_of


def _is_activation(layer: Element) -> bool:
    """One output, of several floats for each token. Caches, masks, weights and sizes have other shapes."""
    ports = layer.findall("output/port")
    if len(ports) != 1 or ports[0].get("precision") != "FP32":
        return False
    sizes = [dim.text for dim in ports[0].iter("dim")]
    return sizes[:2] == ["-1", "-1"] and sizes[-1] not in ("-1", "1")


def _clamp(number: str, name: str, bound: float, like: Element) -> Element:
    layer = Element("layer", id=number, name=name, type="Clamp", version="opset1")
    SubElement(layer, "data", min=str(-bound), max=str(bound))
    for place, side in enumerate(("input", "output")):
        port = SubElement(SubElement(layer, side), "port", id=str(place), precision="FP32")
        port.extend(map(deepcopy, like.iter("dim")))
    return layer
