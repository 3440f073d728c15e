"""Calibration text from the user's file: plain text, or JSON Lines."""

import heapq
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from gguf2ir.errors import OptionError

Conversation = tuple[tuple[str, str], ...]  # (role, content)
Passage = str | Conversation

_JSON_LINES = (".jsonl", ".ndjson")
_PASSAGE_CHARACTERS = 2000
_LONGEST_RECORD = 20_000_000  # characters; a long novel has a fifth of that
_KEPT_CHARACTERS = 400_000  # several times what any level uses, in any script
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_FORMS = '; each line must be a string, or an object with "text", with "messages", or with other strings'


def read_dataset(path: Path) -> list[Passage]:
    """A seeded random choice of passages from all over the file, which may be larger than memory."""
    if path.suffix.lower() == ".json":
        raise OptionError(f"The dataset {path} must be text, or JSON Lines in a file named *.jsonl.")
    has_records = path.suffix.lower() in _JSON_LINES
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = _lines(file, path, _LONGEST_RECORD if has_records else _PASSAGE_CHARACTERS)
            passages = _choose(_records(lines, path) if has_records else _passages(lines))
    except OSError as error:
        raise OptionError(f"Cannot read the dataset {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"The dataset {path} is not UTF-8 text; save it as UTF-8.") from error
    if not passages:
        raise OptionError(f"The dataset {path} holds no text{_FORMS if has_records else ''}.")
    return passages


def _lines(file: TextIO, path: Path, longest: int) -> Iterator[str]:
    """A longer line comes in pieces, so that it is never in memory whole."""
    while line := file.readline(longest):
        if "\0" in line:
            raise OptionError(f"The dataset {path} holds NUL characters, as UTF-16 does; save it as UTF-8.")
        yield line


def _choose(passages: Iterable[Passage]) -> list[Passage]:
    lots = random.Random(0)
    kept: list[tuple[float, int, int, Passage]] = []
    total = 0
    for index, passage in enumerate(passages):
        size = len(passage) if isinstance(passage, str) else sum(len(content) for _, content in passage)
        size = min(size, _PASSAGE_CHARACTERS)
        heapq.heappush(kept, (lots.random(), index, size, passage))
        total += size
        while total > _KEPT_CHARACTERS:
            total -= heapq.heappop(kept)[2]
    return [passage for *_, passage in sorted(kept, reverse=True)]


def _passages(lines: Iterable[str]) -> Iterator[str]:
    """The text in pieces, which end at the end of a line unless that is very long."""
    passage = ""
    for line in lines:
        for start in range(0, len(line), _PASSAGE_CHARACTERS):
            passage = (passage + line[start : start + _PASSAGE_CHARACTERS]).lstrip()
            if len(passage) >= _PASSAGE_CHARACTERS:
                yield passage
                passage = ""
    if passage:
        yield passage.rstrip()


def _records(lines: Iterable[str], path: Path) -> Iterator[Passage]:
    for number, line in enumerate(lines, 1):
        place = f"Line {number} of the dataset {path}"
        if len(line) == _LONGEST_RECORD:
            raise OptionError(f"{place} has over {_LONGEST_RECORD:,} characters; give each record a line of its own.")
        if not line.strip():
            continue
        try:
            content = _content(json.loads(line, parse_int=float))  # `int` refuses thousands of digits
        except json.JSONDecodeError as error:
            raise OptionError(f"{place} is not JSON: {error.msg}.") from error
        except RecursionError as error:
            raise OptionError(f"{place} is nested too deeply{_FORMS}.") from error
        if isinstance(content, str):
            yield from _passages([_encodable(content)])
        else:
            yield tuple((_encodable(role), _encodable(text)) for role, text in content)


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, as where a text was cut in the middle of an emoji."""
    return text.encode(errors="replace").decode()


def _content(record: Any) -> Passage:
    """An empty string for a record without text: exported tables often have some."""
    if not isinstance(record, dict):
        return record if isinstance(record, str) else ""
    if isinstance(turns := record.get("messages", record.get("conversations")), list):
        return _conversation(turn for turn in turns if isinstance(turn, dict)) or ""
    fields = [record["text"]] if "text" in record else record.values()
    return "\n\n".join(field for field in fields if isinstance(field, str))


def _conversation(turns: Iterable[dict[str, Any]]) -> Conversation:
    messages = []
    for turn in turns:
        role, content = str(turn.get("role", turn.get("from", "user"))), turn.get("content", turn.get("value"))
        if isinstance(content, list):  # parts, of which some may be images
            content = "".join(
                part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)
            )
        if isinstance(content, str) and content.strip():
            messages.append((_ROLES.get(role, role), content))
    return tuple(messages)
