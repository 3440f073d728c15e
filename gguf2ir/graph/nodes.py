"""Nodes and graphs."""

import math
from collections import Counter
from dataclasses import dataclass

from gguf2ir.graph.ops import Op
from gguf2ir.results import Task

Shape = tuple[int, ...]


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


@dataclass
class Graph:
    output: Node
    task: Task

    def nodes(self) -> list[Node]:
        """The nodes that the output depends on, each after its inputs."""
        ordered: dict[Node, None] = {}
        pending = [self.output]
        while pending:
            waiting = [source for source in reversed(pending[-1].inputs) if source not in ordered]
            if waiting:
                pending += waiting
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def count_readers(self) -> Counter[Node]:
        return Counter(source for node in self.nodes() for source in node.inputs)

    def __str__(self) -> str:
        from gguf2ir.graph.text import format_graph

        return format_graph(self)
