"""Small builders that the tokenizer graphs share."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset15 as op
import openvino_tokenizers
from openvino.utils.node_factory import NodeFactory


class Strings(NamedTuple):
    """String i is `data[begins[i]:ends[i]]`."""

    begins: ov.Output
    ends: ov.Output
    data: ov.Output


class Rows(NamedTuple):
    """Row i holds the ids `ids[begins[i]:ends[i]]`."""

    begins: ov.Output
    ends: ov.Output
    ids: ov.Output


@cache
def _factory() -> NodeFactory:
    factory = NodeFactory()
    factory.add_extension(openvino_tokenizers._ext_path)
    return factory


def extension(name: str, *inputs: Any, **attributes: Any) -> list[ov.Output]:
    """The outputs of a new op of openvino-tokenizers."""
    outputs = [value.output(0) if isinstance(value, ov.Node) else value for value in inputs]
    return _factory().create(name, outputs, attributes).outputs()


def integers(values: int | Sequence[int] | np.ndarray) -> ov.Output:
    return op.constant(np.array(values, np.int32)).output(0)


def blob(data: str | bytes) -> ov.Output:
    return op.constant(np.frombuffer(data.encode() if isinstance(data, str) else data, np.uint8).copy()).output(0)


def byte_strings(values: Iterable[bytes]) -> Strings:
    values = list(values)
    lengths = np.fromiter(map(len, values), np.int32, len(values))
    ends = np.cumsum(lengths)
    return Strings(integers(ends - lengths), integers(ends), blob(b"".join(values)))


def packed(values: Iterable[str]) -> tuple[np.ndarray, np.ndarray, bytes]:
    """The begins, ends and data of strings that hold no NUL."""
    data = "\0".join((*values, "")).encode()
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
    return np.concatenate(([0], ends + 1))[:-1], ends, data


def strings(values: Iterable[str]) -> Strings:
    begins, ends, data = packed(values)
    return Strings(integers(begins), integers(ends), blob(data))


def length(vector: ov.Output) -> ov.Output:
    return op.squeeze(op.shape_of(vector, "i32"), integers(0)).output(0)


def counting(stop: Any, start: int = 0) -> ov.Output:
    return op.range(integers(start), stop, integers(1), "i32").output(0)


def take(vector: Any, indices: Any, axis: int = 0) -> ov.Output:
    return op.gather(vector, indices, integers(axis)).output(0)


def but_last(vector: ov.Output) -> ov.Output:
    return op.slice(vector, integers([0]), integers([-1]), integers([1])).output(0)


def joined(first: Strings, second: Strings) -> Strings:
    """The strings of both, in one list."""
    offset = length(first.data)
    return Strings(
        op.concat([first.begins, op.add(second.begins, offset)], 0).output(0),
        op.concat([first.ends, op.add(second.ends, offset)], 0).output(0),
        op.concat([first.data, second.data], 0).output(0),
    )


def replaced(texts: Strings, pattern: str, replacement: str, *skip: ov.Output) -> Strings:
    """The result lies in one run of memory, in order. `$0` in the replacement is the match."""
    outputs = extension("RegexNormalization", *texts, *skip, blob(pattern), blob(replacement), global_replace=True)
    return Strings(*outputs[:3])


def text_input(name: str) -> ov.Node:
    return op.parameter([-1], ov.Type.string, name)


def named(value: ov.Node, name: str) -> ov.Output:
    value.output(0).set_names({name})
    return value.output(0)
