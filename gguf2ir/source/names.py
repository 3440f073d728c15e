"""Models by their file names: the parts of a split file, and the choice among several files."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

from gguf2ir.errors import SourceError
from gguf2ir.system.resources import format_bytes

MAX_LISTED = 40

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


def group_parts(sizes: Mapping[str, int]) -> dict[str, int]:
    """One entry a model, with the size of all its parts, under the name of the first part that is there."""
    first_seen: dict[str, str] = {}
    models: dict[str, int] = {}
    for name in sorted(sizes):
        key = first_seen.setdefault(part_names(name)[0], name)
        models[key] = models.get(key, 0) + sizes[name]
    return models


def with_quantization(models: Mapping[str, int], label: str) -> dict[str, int]:
    """The models whose names carry `label`. `Q4_K` is not `Q4_K_M`, and `F16` is not `BF16`."""
    word = rf"(?<![a-z0-9]){re.escape(label)}(?![a-z0-9]|_(x*[sml]|[kp0-9]|nl)(?![a-z0-9]))"
    found = {name: size for name, size in models.items() if re.search(word, model_stem(name), re.I)}
    named = {name: size for name, size in found.items() if re.search(word, PurePosixPath(name).name, re.I)} or found
    # Beside model-Q4_K_M there may be model-UD-Q4_K_M or model-Q4_K_M-imat; the label alone means the plain one.
    words = {name: set(re.split(r"[-./]", model_stem(name).lower())) for name in named}
    plain = [name for name in named if all(words[name] < words[other] for other in named if other != name)]
    return {name: named[name] for name in plain} or named


def only_model(models: Mapping[str, int], place: str, spell: Callable[[str], str]) -> str:
    """The name of the only model. `spell` turns a name into what the user should type to choose it."""
    if len(models) == 1:
        return next(iter(models))
    raise SourceError(f"{list_models(models, spell)}\n{place} holds {len(models)} models; give one of those above.")


def list_models(models: Mapping[str, int], spell: Callable[[str], str]) -> str:
    by_size = sorted(models, key=lambda name: (models[name], name))
    # Only printable characters, so that no name can pass for a line of its own.
    lines = [
        f"{format_bytes(models[name]):>10}  {''.join(c if c.isprintable() else '?' for c in spell(name))}"
        for name in by_size[:MAX_LISTED]
    ]
    if len(by_size) > MAX_LISTED:
        lines.append(f"{'':10}  and {len(by_size) - MAX_LISTED} more")
    return "\n".join(lines)
