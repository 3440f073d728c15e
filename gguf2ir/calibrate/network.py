"""Run a whole text through llama.cpp's graph a stretch at a time, in the memory of one layer. In the child process.

All windows of the text have the same length, so they share the graph's nodes. Tensors are known by their addresses.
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
from gguf2ir.ggml.replaced import ReplacedWeight
from gguf2ir.llama.session import Session

Checkpoint = dict[int, np.ndarray]  # the content of each tensor that is still needed

# Activations with more columns, the inside of a large feed-forward block, are kept as bf16.
_WIDE = 8192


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

    def __init__(self, nodes: list[int], inputs: list[Checkpoint], runner: NodeRunner, tokens: int) -> None:
        self.tokens = tokens  # in all windows
        self.nodes = nodes
        self.inputs = inputs
        self.runner = runner
        self.readers: dict[int, list[int]] = {}  # positions of the nodes that read each tensor's memory
        self.first_write: dict[int, int] = {}
        for position, node in enumerate(nodes):
            self.first_write.setdefault(owner_of(node), position)
            for source in sources_of(node):
                self.readers.setdefault(owner_of(source), []).append(position)

    def first_uses(self) -> dict[str, int]:
        """The position at which each tensor is first multiplied with, or looked up in."""
        return {
            name_of(tensor_at(node).src[0]): position
            for position, node in reversed(list(enumerate(self.nodes)))
            if op_name(node) in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS")
        }

    def shared_inputs(self, weights: Collection[str]) -> list[SharedInput]:
        """Where these weights are first multiplied, in the order of computation."""
        shared_inputs: dict[tuple[int, int | None, int], SharedInput] = {}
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
            shared = shared_inputs.setdefault(key, SharedInput(position, *key))
            shared.weights.append(name)
            if (
                choices is None
                and shared.matrices == 1
                and (residual := self._residual(node, shared.position)) is not None
            ):
                shared.residuals[name] = residual
        return list(shared_inputs.values())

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
                "llama.cpp's graph for this model changes with the text, so it cannot be calibrated on text",
                "use --quality fast, with --imatrix if you have one",
            )
        with open_runner(2 * len(nodes)) as runner:
            yield Network([node for node in nodes if op_name(node) not in VIEW_OPS], inputs, runner, windows.size)


class Stream:
    """Every window on its way through the network. Of each, only the tensors that later nodes read are kept."""

    def __init__(self, network: Network) -> None:
        self.windows = range(len(network.inputs))
        self._network = network
        self._position = 0
        self._checkpoints = [dict(inputs) for inputs in network.inputs]
        self._replacements: dict[int, ReplacedWeight] = {}  # by the position of the node that reads it

    def replace(self, weight: str, nibbles: bool) -> ReplacedWeight:
        """What the products still ahead will read in the place of a weight. The caller fills it."""
        nodes = self._network.nodes
        reads = {
            position: source
            for position in range(self._position, len(nodes))
            if (source := tensor_at(nodes[position]).src[0]) and name_of(source) == weight
        }
        replacement = ReplacedWeight(next(iter(reads.values())), nibbles)
        self._replacements |= dict.fromkeys(reads, replacement)
        return replacement

    def advance(self, position: int) -> None:
        """Compute all nodes before this one."""
        network, stretch = self._network, range(self._position, position)
        nodes = network.nodes[stretch.start : stretch.stop]
        written = {owner_of(node) for node in nodes}
        touched = written | {owner_of(source) for node in nodes for source in sources_of(node)}
        # Caches and recurrent states are leaves that nodes write to. Each window finds them empty.
        caches = [t for t in touched if not tensor_at(t).op and network.first_write.get(t, -1) >= stretch.start]
        needed = {tensor for tensor in touched if network.readers.get(tensor, [-1])[-1] >= stretch.stop}
        replacements = {network.nodes[p]: self._replacements.pop(p) for p in stretch if p in self._replacements}
        is_output = position == len(network.nodes)  # bf16 is too coarse for logits.
        needed |= {owner_of(network.nodes[-1])} if is_output else set()
        for checkpoint in self._checkpoints:
            for cache in caches:
                memory_of(cache).fill(0)
            for tensor in touched & checkpoint.keys():
                memory_of(tensor)[:] = _as_bytes(checkpoint[tensor] if tensor in needed else checkpoint.pop(tensor))
            network.runner.compute(nodes, replacements)
            checkpoint.update({tensor: _saved(tensor, is_output) for tensor in written & needed})
        self._position = stretch.stop

    def rows(self, shared: SharedInput, matrix: int, window: int) -> np.ndarray:
        """[tokens, columns]: what one of this input's matrices multiplies in a window."""
        activations = self._read(shared.activations, window)
        if shared.choices is None:
            heads = activations.shape[1] // shared.matrices
            return _flat(activations[:, matrix * heads : (matrix + 1) * heads])
        tokens, slots = np.nonzero(self._read(shared.choices, window)[0, 0] == matrix)
        return _flat(activations[0, tokens, slots % activations.shape[2]])

    def tokens(self, tensor: int, window: int) -> np.ndarray:
        """[tokens, columns]: a tensor that has been computed and is still needed."""
        return _flat(self._read(tensor, window))

    def _read(self, tensor: int, window: int) -> np.ndarray:
        owner, view = owner_of(tensor), tensor_at(tensor)
        saved, offset = _as_bytes(self._checkpoints[window][owner]), view.data - tensor_at(owner).data
        return np.ndarray(view.ne[::-1], ELEMENTS[view.type], saved.data, offset, view.nb[::-1])


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)


def _saved(tensor: int, exactly: bool) -> np.ndarray:
    if not exactly and ELEMENTS.get(tensor_at(tensor).type) is np.float32 and tensor_at(tensor).ne[0] > _WIDE:
        return ((memory_of(tensor).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return memory_of(tensor).copy()


def _as_bytes(saved: np.ndarray) -> np.ndarray:
    return np.left_shift(saved, 16, dtype=np.uint32).view(np.uint8) if saved.dtype == np.uint16 else saved
