"""Builders for the ops of openvino-tokenizers, and the tables that they take."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset15 as op
import openvino_tokenizers
from openvino.utils.node_factory import NodeFactory

from gguf2ir.tokenizer.recipe import Fold

_BLOCK = 256
_IS_VALUE = 1 << 31
_HAS_VALUE = 1 << 8
# No letters with case or accents, and no marks, lie outside these.
_CODE_POINTS = (range(1, 0x3400), range(0xA000, 0xD800), range(0xF900, 0x1F000), range(0x2F800, 0x2FA20))
_VARIATION_SELECTORS = range(0xE0100, 0xE01F0)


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


Encoder = Callable[[Strings], Rows]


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


def folding_rules(fold: Fold) -> bytes:
    """Rules for the CharsMapNormalization op, whose own case folding is not llama.cpp's lower-casing."""
    replacements = {}
    for span in (*_CODE_POINTS, _VARIATION_SELECTORS):
        for character in map(chr, span):
            result = unicodedata.normalize("NFD", character)[0] if fold.strip_accents else character
            if fold.strip_accents and unicodedata.category(result)[0] == "M":
                result = ""
            elif fold.lowercase:
                result = result.lower()[0]
            if result != character:
                replacements[character] = result
    return precompiled(replacements)


def precompiled(replacements: dict[str, str]) -> bytes:
    """SentencePiece's format: the size of a double-array trie, the trie, and NUL-terminated replacements.

    A unit holds its byte in bits 0 to 7, and from bit 10 the offset that, XORed with its own position, gives the
    position of its children; child 0 is its value. Here each inner node simply has a block to itself.
    """
    texts = bytearray()
    units = [_IS_VALUE] * _BLOCK
    value_positions = {}
    for text in dict.fromkeys(replacements.values()):
        value_positions[text] = len(units)
        units.append(_IS_VALUE | len(texts))
        texts += text.encode() + b"\0"
    units += [_IS_VALUE] * (-len(units) % _BLOCK)

    def place(position: int, byte: int, entries: dict[bytes, str]) -> None:
        if b"" in entries:
            units[position] = (position ^ value_positions[entries[b""]]) << 10 | _HAS_VALUE | byte
            return
        block = len(units)
        units[position] = (position ^ block) << 10 | byte
        units.extend([_IS_VALUE] * _BLOCK)
        children: dict[int, dict[bytes, str]] = defaultdict(dict)
        for key, text in entries.items():
            children[key[0]][key[1:]] = text
        for child, rest in children.items():
            place(block + child, child, rest)

    place(0, 0, {character.encode(): text for character, text in replacements.items()})
    trie = np.array(units, "<u4").tobytes()
    return len(trie).to_bytes(4, "little") + trie + texts
