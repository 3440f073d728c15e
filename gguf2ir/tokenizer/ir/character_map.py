"""Rules for the CharsMapNormalization op, whose own case folding is not llama.cpp's lower-casing."""

import unicodedata
from collections import defaultdict

import numpy as np

from gguf2ir.tokenizer.recipe import Fold

_BLOCK = 256
_IS_VALUE = 1 << 31
_HAS_VALUE = 1 << 8
# No letters with case or accents, and no marks, lie outside these.
_CODE_POINTS = (range(1, 0x3400), range(0xA000, 0xD800), range(0xF900, 0x1F000), range(0x2F800, 0x2FA20))
_VARIATION_SELECTORS = range(0xE0100, 0xE01F0)


def folding_rules(fold: Fold) -> bytes:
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
