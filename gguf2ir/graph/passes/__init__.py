"""Rewrites of the graph that keep its values and give it the shapes that OpenVINO runs fast."""

from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes.experts import fuse_experts
from gguf2ir.graph.passes.output import finish_output
from gguf2ir.graph.passes.rope import deinterleave_rope


def run_passes(graph: Graph) -> None:
    deinterleave_rope(graph)
    fuse_experts(graph)
    finish_output(graph)
