"""Pieces of regular expressions that PCRE2 and Oniguruma read alike."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

# Unicode's white space, for use between brackets. PCRE2's own \s has U+180E too.
SPACE = r"\t-\r\x{85}\p{Z}"


def code_points(ranges: str) -> str:
    """Hexadecimal ranges such as "41-5A B5", for use between brackets."""
    return re.sub("[0-9A-F]+", r"\\x{\g<0>}", ranges).replace(" ", "")


def characters(members: Iterable[str]) -> str:
    """For use between brackets. Neighbours become ranges, to keep a large alphabet within PCRE2's size limit."""
    codes = set(map(ord, members))
    firsts, lasts = (sorted(code for code in codes if code + step not in codes) for step in (-1, 1))
    return code_points(" ".join(f"{first:X}-{last:X}" for first, last in zip(firsts, lasts, strict=True)))


def longest_of(texts: Collection[str]) -> str:
    """A pattern that finds `texts` as llama.cpp does: where two overlap, the longer one wins.

    It is a prefix tree whose equal branches are joined. A plain list of Gemma's 6000 tokens would exceed the size
    that PCRE2 compiles.
    """
    longer_than = defaultdict(list)
    first_characters = {text[0] for text in texts}
    endings = {text[at:] for text in texts for at in range(1, len(text)) if text[at] in first_characters}
    for text in texts:
        for at in range(1, len(text)):
            if text[:at] in endings:
                longer_than[text[:at]].append(text)

    def guard(text: str) -> str:
        rests = {
            rival[len(text) - at :]
            for at in range(1, len(text))
            for rival in longer_than.get(text[at:], ())
            if len(rival.encode()) > len(text.encode()) and not rival.startswith(text)
        }
        return f"(?!{_tree(dict.fromkeys(rests, '').items())})" if rests else ""

    return _tree((text, guard(text)) for text in texts)


def _tree(entries: Iterable[tuple[str, str]]) -> str:
    """`entries` are texts, each with a pattern that must follow it."""
    trunk = ""
    while True:  # A loop for as long as nothing branches: a token may be longer than Python's stack is deep.
        ending = None
        by_character = defaultdict(list)
        for text, guard in entries:
            if text:
                by_character[text[0]].append((text[1:], guard))
            else:
                ending = guard
        if ending is not None or len(by_character) != 1:
            break
        character, entries = by_character.popitem()
        trunk += _literal(character)

    by_rest: dict[str, list[str]] = defaultdict(list)
    for character in sorted(by_character):
        by_rest[_tree(by_character[character])].append(_literal(character))
    branches = [(heads[0] if len(heads) == 1 else f"[{''.join(heads)}]") + rest for rest, heads in by_rest.items()]
    if ending is not None:
        branches.append(ending)
    return trunk + (branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})")


def _literal(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):X}}}"
