"""Nodes and graphs, and their text form."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass

import numpy as np

from gguf2ir.graph.ops import Op, Rows
from gguf2ir.results import Task

Shape = tuple[int, ...]
_LISTED_IN_FULL = 4


@dataclass(eq=False, repr=False)
class Node:
    """One value. If `per_token`, every token has its own, of this shape; else it depends on weights alone."""

    op: Op
    inputs: tuple["Node", ...]
    shape: Shape
    per_token: bool
    integer: bool = False
    name: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def become(self, other: "Node") -> None:
        """Compute what `other` does, for every node that reads this one."""
        assert other.shape == self.shape
        self.op, self.inputs, self.per_token = other.op, other.inputs, other.per_token


@dataclass(frozen=True, order=True)
class Limit:
    """How many tokens a graph holds for."""

    tokens: int
    is_exact_beyond: bool  # It still computes what llama.cpp does, but the model was not made for that.
    reason: str  # with the remedy, as a clause


@dataclass
class Graph:
    """Outputs are named as in the exported model, the main one first. So are inputs, which are `Input` nodes."""

    outputs: dict[str, Node]
    task: Task
    limit: Limit | None = None

    @property
    def output(self) -> Node:
        return next(iter(self.outputs.values()))

    def nodes(self) -> list[Node]:
        """The nodes that the outputs depend on, each after its inputs."""
        ordered: dict[Node, None] = {}
        pending = list(reversed(self.outputs.values()))
        while pending:
            waiting = [source for source in reversed(pending[-1].inputs) if source not in ordered]
            if waiting:
                pending += waiting
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def __str__(self) -> str:
        """A line for each node, stable enough to diff."""
        numbers = {node: number for number, node in enumerate(self.nodes())}
        lines = [f"graph for {self.task}; * stands for [batch, tokens]"]
        for node, number in numbers.items():
            arguments = [f"%{numbers[source]}" for source in node.inputs] + _attributes(node.op)
            comment = f"  # {_printable(node.name)}" if node.name else ""
            lines.append(f"%{number}: {_type(node)} = {type(node.op).__name__}({', '.join(arguments)}){comment}")
        return "\n".join(lines + [f"{name} = %{numbers[node]}" for name, node in self.outputs.items()])


def count_readers(nodes: Iterable[Node]) -> Counter[Node]:
    return Counter(source for node in nodes for source in node.inputs)


def _type(node: Node) -> str:
    sizes = ["*"] * node.per_token + [str(size) for size in node.shape]
    return f"{'int' if node.integer else 'f32'}[{', '.join(sizes)}]"


def _attributes(owner: object) -> list[str]:
    assert is_dataclass(owner)
    values = ((field, getattr(owner, field.name)) for field in fields(owner))
    return [
        f"{field.name}={_format(value)}"
        for field, value in values
        if isinstance(value, np.ndarray) or value != field.default
    ]


def _format(value: object) -> str:
    if isinstance(value, Rows):
        return _printable(value.tensor) + (_format(value.order) if value.order else "")
    if is_dataclass(value):
        return f"{type(value).__name__}({', '.join(_attributes(value))})"
    if isinstance(value, tuple | np.ndarray):
        flat = np.ravel(value)
        shown = [_format(item) for item in flat[:_LISTED_IN_FULL].tolist()]
        return f"[{', '.join(shown + ['...'] * (len(flat) > _LISTED_IN_FULL))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
