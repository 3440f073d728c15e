"""Embeddings that are looked up by a hash of the last few tokens.

llama.cpp hashes outside its graph. The hash is rebuilt from the metadata, and must give the ids that the traces hold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.site import Site
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.traces import Probe

_MOST_ROWS = 2**28  # for one id, so that the remainders of eight bytes add up within 32 bits


@dataclass(frozen=True)
class _Hash:
    """`products[t, s]` is what token t adds from s places back. `filler` stands for tokens before the first.

    If it `separates`, it also stands for those before itself.
    """

    products: np.ndarray
    filler: int
    separates: bool
    op: ops.HashedRows

    def ids(self, probe: Probe) -> np.ndarray:
        tokens = dict.fromkeys(probe.cached, 0) | dict(zip(probe.positions.tolist(), probe.tokens, strict=True))
        length, hashes = self.products.shape[1], []
        for position in probe.positions.tolist():
            last = [tokens[position]]
            for back in range(1, length):
                is_cut = position - back not in tokens or (self.separates and self.filler in last[1:])
                last.append(self.filler if is_cut else tokens[position - back])
            hashes.append(np.bitwise_xor.accumulate(self.products[last, np.arange(length)])[1:])
        sizes, offsets = (np.array(each, np.uint64) for each in (self.op.sizes, self.op.offsets))
        return np.asarray(np.repeat(hashes, len(sizes) // (length - 1), axis=1) % sizes + offsets)

    def node(self, token_ids: Node) -> Node:
        """Numbers are kept as bytes, which any float holds, and XORed with the filler's, as states start at zero."""
        size, length = self.products.shape
        table = (self.products ^ self.products[self.filler]).astype("<u8").view(np.uint8).reshape(size, -1)
        table = np.column_stack([table, np.arange(size) == self.filler]).astype(np.float32)
        own = build.apply(ops.Take(), build.constant(table), build.reshape(token_ids, (1,)), shape=(1, table.shape[1]))
        numbers, reaches = [], None
        for back in range(length):
            columns = np.append(8 * back + np.arange(8), 8 * length)
            earlier = build.delayed(build.rearrange(own, columns), back)
            number = build.rearrange(earlier, build.places((1, 8)))
            numbers.append(build.binary("mul", number, reaches) if reaches else number)
            if self.separates and back:
                goes_on = build.affine(build.rearrange(earlier, np.array([[8]])), -1, 1)
                reaches = build.binary("mul", goes_on, reaches) if reaches else goes_on
        fillers = build.constant(self.products[self.filler].astype("<u8").view(np.uint8).reshape(length, 8))
        return build.apply(self.op, build.concat(numbers, 0), fillers, shape=(len(self.op.sizes),), integer=True)


def hashed_ngrams(site: Site) -> Node | None:
    """The value of this input, if it holds the ids of one of the model's hashes."""
    model, traces = site.lifter.model, site.lifter.traces

    def fits(candidate: _Hash, values: np.ndarray, probe: Probe) -> bool:
        return np.array_equal(values.ravel(), candidate.ids(probe).ravel())

    for candidate in _possible_hashes(model) if model.batch == "text" else ():
        if all(fits(candidate, trace.inputs[site.index], trace.probe) for trace in traces):
            before = traces[0].probe.tokens
            [around] = model.record([replace(traces[0].probe, tokens=(*before[:3], candidate.filler, *before[4:]))])
            if fits(candidate, around.inputs[site.index], around.probe):
                return candidate.node(site.lifter.token_ids)
    return None


def _possible_hashes(model: TracedModel) -> Iterator[_Hash]:
    settings = model.settings
    length = settings.get("ple.ngram_size", 0)
    count = (length - 1) * settings.get("ple.heads_per_ngram", 0)
    multipliers, sizes, offsets = (
        np.array(settings.get(f"ple.{key}", ()), np.uint64)
        for key in ("layer_multipliers", "head_vocab_sizes", "head_offsets")
    )
    tokens = np.array(settings.get("engram.token_map", range(model.vocabulary_size)), np.int64)
    filler = settings.get("engram.pad_token_id", settings.get("ple.eos_token_id", 0))
    if count < 1 or not 0 < sizes.max(initial=0) <= _MOST_ROWS or tokens.min() < 0:
        return
    if not filler < model.vocabulary_size <= len(tokens):
        return
    for layer in range(min(len(multipliers) // length, len(sizes) // count)):
        products = np.outer(tokens.astype(np.uint64), multipliers[layer * length :][:length])
        op = ops.HashedRows(*(tuple(each[layer * count :][:count].tolist()) for each in (sizes, offsets)))
        for separates in (False, True):
            yield _Hash(products, filler, separates, op)
