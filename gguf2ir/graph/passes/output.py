"""Gives the graph the ending that GenAI's pipelines look for."""

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node


def finish_output(graph: Graph) -> None:
    if graph.task == "text-generation":
        graph.outputs["logits"] = _scale_before_head(graph.output)
    elif graph.task == "rerank":
        graph.outputs["logits"] = _relevance_logit(graph.output)


def _scale_before_head(logits: Node, scale: float = 1.0) -> Node:
    """Affine(Linear(x)) -> Linear(Affine(x)). GenAI computes logits for the whole prompt behind a trailing scale."""
    match logits.op:
        case ops.Affine(factor, 0.0) if not isinstance(logits.inputs[0].op, ops.Unary):
            return _scale_before_head(logits.inputs[0], scale * factor)
        case ops.Linear() if scale != 1:
            return build.apply(logits.op, build.affine(logits.inputs[0], scale), shape=logits.shape)
        case ops.Binary("add") if isinstance(logits.inputs[1].op, ops.Constant) and scale != 1:
            return build.binary(
                "add", _scale_before_head(logits.inputs[0], scale), build.affine(logits.inputs[1], scale)
            )
        case ops.Binary("mul") if (
            isinstance(factor_op := logits.inputs[1].op, ops.Constant) and logits.inputs[1].size == 1
        ):
            return _scale_before_head(logits.inputs[0], scale * factor_op.values.item())
    return build.affine(logits, scale)


def _relevance_logit(scores: Node) -> Node:
    """The pipeline applies a sigmoid, so the probability of the first of two answers becomes a logit."""
    if isinstance(scores.op, ops.Softmax) and scores.size == 2:
        relevant, other = (build.rearrange(scores.inputs[0], place) for place in build.places(scores.shape)[:, None])
        return build.binary("sub", relevant, other)
    if scores.size > 1:
        raise UnsupportedModelError(
            f"This model sorts texts into {scores.size} classes, and TextRerankPipeline takes one score for each."
        )
    return scores
