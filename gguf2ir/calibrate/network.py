"""llama.cpp's graph for a window of tokens, kept so that it can be computed piecemeal. Runs in the child process.

The evaluation callback lists the nodes. All windows have the same length, so they share them. Tensors are known by
their addresses.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml.abi import FLAG_INPUT, VIEW_OPS, name_of, op_name, owner_of, sources_of, tensor_at
from gguf2ir.ggml.callback import NodeLister
from gguf2ir.ggml.compute import ELEMENTS, NodeRunner, memory_of, open_runner
from gguf2ir.llama.session import Session

Checkpoint = dict[int, np.ndarray]  # the content of each tensor that is still needed


@dataclass
class SharedInput:
    """Weights that multiply the same activations, such as a layer's Q, K and V."""

    position: int  # of the first of these products among the graph's nodes
    activations: int
    choices: int | None  # which experts each token goes to
    matrices: int  # in each weight: 1, or the number of experts or heads
    weights: list[str] = field(default_factory=list)
    residuals: dict[str, int] = field(default_factory=dict)  # what a weight's product is then added to


class Network:
    """The graph for one window, and the inputs that llama.cpp made for each."""

    def __init__(self, nodes: list[int], inputs: list[Checkpoint], runner: NodeRunner) -> None:
        self.nodes = nodes
        self.inputs = inputs
        self.runner = runner
        self.readers: dict[int, list[int]] = {}  # positions of the nodes that read each tensor's memory
        self.first_write: dict[int, int] = {}
        for position, node in enumerate(nodes):
            self.first_write.setdefault(owner_of(node), position)
            for source in sources_of(node):
                self.readers.setdefault(owner_of(source), []).append(position)

    def sites(self, weights: Collection[str]) -> list[SharedInput]:
        """Where these weights are first multiplied, in the order of computation."""
        sites: dict[tuple[int, int | None, int], SharedInput] = {}
        unseen = set(weights)
        for position, node in enumerate(self.nodes):
            if op_name(node) not in ("MUL_MAT", "MUL_MAT_ID"):
                continue
            weight, activations, choices = tensor_at(node).src[:3]
            name = name_of(weight)
            if name not in unseen or tensor_at(weight).op or tensor_at(activations).type not in ELEMENTS:
                continue
            if owner_of(activations) not in self.first_write:  # a product of weights alone
                continue
            unseen.remove(name)
            key = (activations, choices, tensor_at(weight).ne[2])
            site = sites.setdefault(key, SharedInput(position, *key))
            site.weights.append(name)
            if choices is None and site.matrices == 1 and (residual := self._residual(node, site.position)) is not None:
                site.residuals[name] = residual
        return list(sites.values())

    def _residual(self, node: int, known_before: int) -> int | None:
        """The earlier activations that are added to a product, looking past a bias or an adapter's share."""
        while len(readers := self.readers.get(node, [])) == 1 and op_name(self.nodes[readers[0]]) == "ADD":
            addition = self.nodes[readers[0]]
            others = [source for source in sources_of(addition) if source != node]
            if len(others) != 1:
                return None
            if self.first_write.get(owner_of(others[0]), known_before) < known_before:
                alike = tensor_at(others[0]).ne[:] == tensor_at(node).ne[:] and tensor_at(others[0]).type in ELEMENTS
                return others[0] if alike else None
            node = addition
        return None


@contextmanager
def open_network(session: Session, windows: np.ndarray, embeddings: bool) -> Iterator[Network]:
    """The network for `windows`, token ids of shape [windows, length]. `embeddings` is for models without a head."""
    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), windows.shape[1])
    settings: dict[str, Any] = sizes | {"flash_attn_type": ll.LLAMA_FLASH_ATTN_TYPE_ENABLED, "embeddings": embeddings}
    with session.context(lister := NodeLister(), threads=1, **settings) as context:
        inputs, graphs = [], set()
        for window in windows:
            context.clear()
            context.decode(window[None])
            nodes = lister.nodes
            leaves = {owner_of(source) for node in nodes for source in sources_of(node)}
            given = [leaf for leaf in leaves if tensor_at(leaf).flags & FLAG_INPUT and not tensor_at(leaf).op]
            inputs.append({leaf: memory_of(leaf).copy() for leaf in given})
            graphs.add(tuple(nodes))
        if len(graphs) > 1 or len(set(nodes)) < len(nodes):
            raise UnsupportedModelError(
                "This model cannot be calibrated, as llama.cpp's graph for it changes with the text; "
                "use --quality fast, or --imatrix."
            )
        with open_runner(len(nodes)) as runner:
            yield Network([node for node in nodes if op_name(node) not in VIEW_OPS], inputs, runner)
