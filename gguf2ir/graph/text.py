"""The graph's text form: a line a node, stable enough to diff."""

import dataclasses

import numpy as np

from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.graph.ops import Rows

_LISTED_IN_FULL = 4


def format_graph(graph: Graph) -> str:
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    lines = [f"graph for {graph.task}; * stands for [batch, tokens]"]
    for node, number in numbers.items():
        arguments = [f"%{numbers[source]}" for source in node.inputs] + _attributes(node.op)
        comment = f"  # {_printable(node.name)}" if node.name else ""
        lines.append(f"%{number}: {_type(node)} = {type(node.op).__name__}({', '.join(arguments)}){comment}")
    return "\n".join(lines)


def _type(node: Node) -> str:
    sizes = ["*"] * node.per_token + [str(size) for size in node.shape]
    return f"{'int' if node.integer else 'f32'}[{', '.join(sizes)}]"


def _attributes(owner: object) -> list[str]:
    assert dataclasses.is_dataclass(owner)
    values = ((field, getattr(owner, field.name)) for field in dataclasses.fields(owner))
    return [
        f"{field.name}={_format(value)}"
        for field, value in values
        if isinstance(value, np.ndarray) or value != field.default
    ]


def _format(value: object) -> str:
    if isinstance(value, Rows):
        return _printable(value.tensor) + (_format(value.order) if value.order else "")
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({', '.join(_attributes(value))})"
    if isinstance(value, tuple | np.ndarray):
        flat = np.ravel(value)
        shown = [_format(item) for item in flat[:_LISTED_IN_FULL].tolist()]
        return f"[{', '.join(shown + ['...'] * (len(flat) > _LISTED_IN_FULL))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
