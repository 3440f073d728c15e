"""The names of a model that is split over several files: `model-00001-of-00003.gguf`."""

import re

_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)


def part_names(name: str) -> list[str]:
    """The names of all parts, in order, given the name of any. A file that is whole is its only part."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match["stem"], match["count"], match["suffix"]
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def model_stem(name: str) -> str:
    """A file's name without its part number and its extension."""
    match = _PART.fullmatch(name)
    return match["stem"] if match else re.sub(r"\.gguf$", "", name, flags=re.I)
