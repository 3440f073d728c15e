"""Takes a whole text through the model a stretch at a time, in the memory of one layer. Runs in the child process."""

import numpy as np

from gguf2ir.calibrate.network import Network, SharedInput
from gguf2ir.ggml.abi import name_of, owner_of, sources_of, tensor_at
from gguf2ir.ggml.compute import ELEMENTS, ReplacedWeight, memory_of

# Activations with more columns, the inside of a large feed-forward block, are kept as bf16.
_WIDE = 8192


class Stream:
    """Every window on its way through the network. Of each, only the tensors that later nodes read are kept."""

    def __init__(self, network: Network) -> None:
        self.windows = range(len(network.inputs))
        self._network = network
        self._position = 0
        self._checkpoints = [dict(inputs) for inputs in network.inputs]
        self._replacements: dict[int, ReplacedWeight] = {}  # by the position of the node that reads it

    def replace(self, weight: str) -> ReplacedWeight:
        """What the products still ahead will read in the place of a weight. The caller fills it."""
        nodes = self._network.nodes
        reads = {
            position: source
            for position in range(self._position, len(nodes))
            if (source := tensor_at(nodes[position]).src[0]) and name_of(source) == weight
        }
        replacement = ReplacedWeight(next(iter(reads.values())))
        self._replacements |= dict.fromkeys(reads, replacement)
        return replacement

    def advance(self, site: SharedInput) -> None:
        """Compute everything before the site."""
        network, stretch = self._network, range(self._position, site.position)
        nodes = network.nodes[stretch.start : stretch.stop]
        written = {owner_of(node) for node in nodes}
        touched = written | {owner_of(source) for node in nodes for source in sources_of(node)}
        # Caches and recurrent states are leaves that nodes write to. Each window finds them empty.
        caches = [t for t in touched if not tensor_at(t).op and network.first_write.get(t, -1) >= stretch.start]
        needed = {tensor for tensor in touched if network.readers.get(tensor, [-1])[-1] >= stretch.stop}
        replacements = {network.nodes[p]: self._replacements.pop(p) for p in stretch if p in self._replacements}
        for checkpoint in self._checkpoints:
            for cache in caches:
                memory_of(cache).fill(0)
            for tensor in touched & checkpoint.keys():
                memory_of(tensor)[:] = _as_bytes(checkpoint[tensor] if tensor in needed else checkpoint.pop(tensor))
            network.runner.compute(nodes, replacements)
            checkpoint.update({tensor: _saved(tensor) for tensor in written & needed})
        self._position = stretch.stop

    def rows(self, site: SharedInput, matrix: int, window: int) -> np.ndarray:
        """[tokens, columns]: what one of the site's matrices multiplies in a window."""
        activations = self._read(site.activations, window)
        if site.choices is None:
            heads = activations.shape[1] // site.matrices
            return _flat(activations[:, matrix * heads : (matrix + 1) * heads])
        tokens, slots = np.nonzero(self._read(site.choices, window)[0, 0] == matrix)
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


def _saved(tensor: int) -> np.ndarray:
    if ELEMENTS.get(tensor_at(tensor).type) is np.float32 and tensor_at(tensor).ne[0] > _WIDE:
        return ((memory_of(tensor).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return memory_of(tensor).copy()


def _as_bytes(saved: np.ndarray) -> np.ndarray:
    return np.left_shift(saved, 16, dtype=np.uint32).view(np.uint8) if saved.dtype == np.uint16 else saved
