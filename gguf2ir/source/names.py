"""Files by their names: the parts of a split model, the choice among models, and the files that go with one."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Literal

from gguf2ir.errors import SourceError
from gguf2ir.system.resources import format_bytes

CompanionKind = Literal["projector", "imatrix", "draft", "Q8_0"]  # the last is the same model in that type

MAX_LISTED = 40

_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)
# One file that was cut by bytes, to fit a limit on size: model.gguf.part1of2, or model.gguf-split-a.
_PIECE = re.compile(r"(?P<whole>.*\.gguf)(\.part[0-9]{1,3}of(?P<count>[0-9]{1,3})|-split-[a-z])", re.I | re.S)
_QUANTIZATION_LABEL = re.compile(r"(?<![a-z0-9])(?:[it]?q|b?f(?=16|32)|[a-z]*fp)([0-9]{1,2})\w*", re.I)
_DRAFT_MARKS = ("mtp-", "eagle3-", "dflash-", "dspark-")  # Only in lower case: Model-MTP-Q4_0.gguf is a whole model.


def part_names(name: str) -> list[str]:
    """The names of all parts, in order, given the name of any. A file that is whole is its only part."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match["stem"], match["count"], match["suffix"]
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def model_stem(name: str) -> str:
    """A file's name without its part number and its extension."""
    match = _PART.fullmatch(name := _joined_name(name))
    return match["stem"] if match else re.sub(r"\.gguf$", "", name, flags=re.I)


def is_gguf_name(name: str) -> bool:
    return _joined_name(name).lower().endswith(".gguf")


def is_quantization_label(text: str) -> bool:
    return bool(_QUANTIZATION_LABEL.fullmatch(text.removeprefix("UD-")))


def _joined_name(name: str) -> str:
    return match["whole"] if (match := _PIECE.fullmatch(name)) else name


def describe_piece(name: str) -> str | None:
    """How to join the pieces, if `name` is one of a file that was cut by bytes."""
    if not (match := _PIECE.fullmatch(name)):
        return None
    whole, count = match["whole"], int(match["count"] or 0)
    quote = '"{}"'.format if os.name == "nt" else shlex.quote
    pieces = [quote(f"{whole}.part{number}of{count}") for number in range(1, count + 1)]
    if os.name == "nt":
        command = f"cmd /c copy /b {' + '.join(pieces or [quote(whole + '-split-*')])} {quote(whole)}"
    else:
        command = f"cat {' '.join(pieces or [quote(whole) + '-split-*'])} > {quote(whole)}"
    return f"one piece of a file that was cut by bytes; put all pieces in one folder, and join them there: `{command}`"


def group_parts(sizes: Mapping[str, int]) -> dict[str, int]:
    """One entry a model, with the size of all its parts, under the name of the first part that is there."""
    first_seen: dict[str, str] = {}
    models: dict[str, int] = {}
    for name in sorted(sizes):
        if _joined_name(name) != name and _joined_name(name) in sizes:
            continue  # The pieces have been joined.
        key = first_seen.setdefault(part_names(_joined_name(name))[0], name)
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


def companion_kind(path: str) -> CompanionKind | None:
    """What the name says that the file is, by the words that llama.cpp's downloader looks for."""
    name = PurePosixPath(path).name
    lower = name.lower()
    if "imatrix" in lower and lower.endswith((".imatrix", ".dat")):
        return "imatrix"
    if not lower.endswith(".gguf"):
        return None
    if "mmproj" in lower:
        return "projector"
    # model-imatrix.gguf is an importance matrix, and model-Q4_0-imatrix.gguf a model that was made with one.
    if "imatrix" in lower and (".imatrix." in lower or not _QUANTIZATION_LABEL.search(lower)):
        return "imatrix"
    return "draft" if any(mark in name for mark in _DRAFT_MARKS) else None


def companions_of(model: str, kind: CompanionKind, kinds: Mapping[str, CompanionKind | None]) -> list[str]:
    """The files of that kind that go with `model`, the best first. `kinds` has all the files around it."""
    models = [name for name, each in kinds.items() if each is None and is_gguf_name(name)]
    if kind == "Q8_0":
        alike = {name: 0 for name in models if name != model and _name_words(name) == _name_words(model)}
        return list(with_quantization(group_parts(alike), kind))

    def is_within_reach(name: str, owner: str) -> bool:
        return PurePosixPath(owner).is_relative_to(PurePosixPath(name).parent)

    def likeness(name: str, owner: str) -> int:
        return len(_name_words(name) & _name_words(owner))

    def rank(name: str) -> tuple[int, int, int, str]:
        bits = _QUANTIZATION_LABEL.search(PurePosixPath(name).name)
        return -name.count("/"), -likeness(name, model), -int(bits[1] if bits else 32), name

    found = [
        name
        for name, each in kinds.items()
        if each == kind
        and is_within_reach(name, model)
        and not any(likeness(name, other) > likeness(name, model) for other in models if is_within_reach(name, other))
    ]
    return sorted(found, key=rank)


def _name_words(path: str) -> set[str]:
    """Those that tell one model from another."""
    name = _QUANTIZATION_LABEL.sub("", model_stem(PurePosixPath(path).name)).lower()
    return set(re.findall(r"[^\W_]+(?:\.[0-9]\w*)?", name)) - {"model", "mmproj", "imatrix", "mtp", "ud", "i1", "gguf"}
