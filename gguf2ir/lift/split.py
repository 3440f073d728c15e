"""Splits a language model where image embeddings enter it, by comparing its graph for text with that for an image.

The two must be one graph, but for what GenAI's inputs can express: the embeddings themselves, features that are added
after some layers (deepstack), a second table of embeddings for each layer, M-RoPE, and two-way attention in an image.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.graph.passes import run_passes
from gguf2ir.lift.lifting import lift_unoptimized
from gguf2ir.trace.model import TracedModel

_NEEDS_OTHER_TOKENS = ops.Positions | ops.Rope | ops.KeyValues | ops.CausalConv | ops.DeltaNet | ops.SelectiveScan


@dataclass(frozen=True)
class Split:
    language: Graph  # from `inputs_embeds` to the logits
    text_embeddings: Graph
    per_layer_embeddings: Graph | None  # gives the language model's `per_layer_inputs`


def lift_split(model: TracedModel, two_way: bool, placeholders: Collection[int]) -> Split:
    """With `two_way`, libmtmd decodes an image without causal attention.

    `placeholders` are the ids that stand for an image's tokens in a prompt, as do all ids beyond the vocabulary.
    """
    text = lift_unoptimized(model)
    image = lift_unoptimized(replace(model, batch="two-way image" if two_way else "image"))
    found = _Differences(model.settings["embedding_length"])
    found.compare(text.output, image.output)
    if len(found.embeddings) != 1 or len(found.per_layer) > 1:
        raise _refusal("it does not take their embeddings in one place")

    [embeddings] = found.embeddings
    given = build.named_input("inputs_embeds", embeddings.shape)
    text_embeddings = _cut_off(embeddings, given, ops.ReplaceIds((), model.vocabulary_size, 0))
    per_layer = None
    for rows, image_token in found.per_layer.items():
        layers = model.settings["block_count"]
        if rows.size % layers:
            raise _refusal(f"it looks {rows.name!r} up by token id, which an image lacks")
        given = build.named_input("per_layer_inputs", (layers, rows.size // layers))
        per_layer = _cut_off(rows, given, ops.ReplaceIds(tuple(placeholders), model.vocabulary_size, image_token))
    run_passes(text)
    return Split(text, text_embeddings, per_layer)


def lift_text_split(model: TracedModel) -> Split:
    """For a model that takes no images, and yet must run in `VLMPipeline`: it is cut after its table of tokens."""
    text = lift_unoptimized(model)
    readers = [node for node in text.nodes() if any(source.op == ops.Input("input_ids") for source in node.inputs)]
    if len(readers) != 1 or not isinstance(readers[0].op, ops.Lookup):
        raise UnsupportedModelError("This model reads its token ids in several places, so VLMPipeline cannot run it.")
    given = build.named_input("inputs_embeds", readers[0].shape)
    text_embeddings = _cut_off(readers[0], given, ops.ReplaceIds((), model.vocabulary_size, 0))
    run_passes(text)
    return Split(text, text_embeddings, None)


@dataclass
class _Differences:
    """Notes where the graph for text must be cut, and gives its other nodes what they need for images."""

    width: int
    embeddings: set[Node] = field(default_factory=set)
    per_layer: dict[Node, int] = field(default_factory=dict)  # a Lookup, and the id that it reads for an image

    def compare(self, text_output: Node, image_output: Node) -> None:
        pending, seen, changes = [(text_output, image_output)], set(), {}
        while pending:
            text, image = pair = pending.pop()
            if pair in seen:
                continue
            seen.add(pair)
            part, parts = self._part_of_input(image)
            if text.shape != image.shape:
                raise _differs(text)
            if part == 0:
                self.embeddings.add(text)
            elif part and isinstance(text.op, ops.Constant) and not text.op.values.any():
                changes[text] = Node(ops.ImageFeatures(part - 1, parts - 1), (), text.shape, per_token=True)
            elif _is_same_op(text.op, _for_text(image.op)) and len(text.inputs) == len(image.inputs):
                if isinstance(image.op, ops.Lookup) and isinstance(ids := image.inputs[0].op, ops.Constant):
                    self.per_layer[text] = ids.values.item()
                else:
                    changes[text] = replace(text, op=image.op)
                    pending += zip(text.inputs, image.inputs, strict=True)
            else:
                raise _differs(text)
        for node, changed in changes.items():
            node.become(changed)

    def _part_of_input(self, node: Node) -> tuple[int | None, int]:
        """An image's rows may be several embeddings wide. Which of them the node is, if any, and how many there are."""
        match node.op, node.inputs:
            case ops.Input("inputs_embeds"), _ if node.shape == (self.width,):
                return 0, 1
            case ops.Binary("mul"), (rows, Node(op=ops.Constant(factor))) if (factor == 1).all():
                return self._part_of_input(rows)  # Only text is scaled.
            case ops.Rearrange(index), (Node(op=ops.Input("inputs_embeds")) as rows,):
                part = int(index.flat[0]) // self.width
                if np.array_equal(index, part * self.width + np.arange(self.width)):
                    return part, rows.size // self.width
        return None, 0


def _for_text(op: ops.Op) -> ops.Op:
    if isinstance(op, ops.Rope):
        return replace(op, position_rows=None)
    if isinstance(op, ops.Attention):
        return replace(op, mask=replace(op.mask, two_way_images=False))
    return op


def _is_same_op(one: ops.Op, other: ops.Op) -> bool:
    if isinstance(one, ops.Constant | ops.Rearrange) and type(other) is type(one):
        return all(np.array_equal(getattr(one, each.name), getattr(other, each.name)) for each in fields(one))
    return one == other


def _cut_off(node: Node, given: Node, replacement: ops.ReplaceIds) -> Graph:
    """The node becomes the input `given`. Returns the graph that computed it, with some ids replaced first."""
    assert isinstance(given.op, ops.Input)
    ids = build.apply(replacement, build.token_ids(), integer=True)
    copies: dict[Node, Node] = {}
    for each in Graph({"": node}, "embedding").nodes():
        if isinstance(each.op, _NEEDS_OTHER_TOKENS):
            raise _differs(each)
        copy = replace(each, inputs=tuple(copies[source] for source in each.inputs))
        copies[each] = ids if isinstance(each.op, ops.Input) else copy
    node.become(build.reshape(given, node.shape))
    return Graph({given.op.name: build.reshape(copies[node], given.shape)}, "embedding")


def _differs(node: Node) -> UnsupportedModelError:
    return _refusal(f"llama.cpp computes {type(node.op).__name__} {node.name!r} differently for them")


def _refusal(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot translate this model for images: {reason}. It still exports without --mmproj."
    )
