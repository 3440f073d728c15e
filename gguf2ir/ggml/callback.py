"""The evaluation callback, through which ggml's scheduler shows each node of a graph, with its inputs filled in."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from gguf2ir.ggml.abi import FLAG_COMPUTE, tensor_at

_Function = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)


class EvalCallback:
    """Give `function` to a context as `cb_eval`, and run each of its graphs inside `watching`."""

    def __init__(self) -> None:
        self.function = _Function(self._visit)
        self._switched_off: list[int] = []
        self._failure: Exception | None = None  # ctypes would only print it

    def before(self, node: int) -> bool:
        """Whether to call `after`, once all up to this node has been computed."""
        return False

    def after(self, node: int) -> None:
        pass

    def switch_off(self, node: int) -> None:
        """ggml will not compute the node."""
        tensor_at(node).flags &= ~FLAG_COMPUTE
        self._switched_off.append(node)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._switched_off, self._failure = [], None
        yield
        for node in self._switched_off:  # llama.cpp reuses the graph for a batch of the same shape.
            tensor_at(node).flags |= FLAG_COMPUTE
        if self._failure:
            raise self._failure

    def _visit(self, node: int, is_asking: bool, _user_data: object) -> bool:
        try:
            if is_asking:  # Nodes without the flag are branches that this batch does not take.
                return bool(tensor_at(node).flags & FLAG_COMPUTE) and self.before(node)
            self.after(node)
        except Exception as error:
            self._failure = self._failure or error
        return True


class NodeLister(EvalCallback):
    """Lists the nodes of a graph and computes none, so that no weight is read."""

    @property
    def nodes(self) -> list[int]:
        """Of the last graph, in the order of computation."""
        return self._switched_off

    def before(self, node: int) -> bool:
        self.switch_off(node)
        return False
