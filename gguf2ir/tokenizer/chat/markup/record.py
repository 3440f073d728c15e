"""The syntax of replies as the manifest stores it, with the template that it was learnt from."""

import hashlib
from dataclasses import asdict

from gguf2ir import late
from gguf2ir.folder.manifest import ReplyRecord
from gguf2ir.tokenizer.chat.markup.syntax import Syntax

_VERSION = 1  # Raise it when a syntax changes its meaning or is learnt better: older folders then learn theirs again.


def record_of(syntax: Syntax, template: str) -> ReplyRecord:
    return {"version": _VERSION, "template_sha256": _digest(template), "syntax": asdict(syntax)}


def stored_syntax(record: ReplyRecord | None, template: str) -> Syntax | None:
    """None if it must be learnt again."""
    if record is None or (record["version"], record["template_sha256"]) != (_VERSION, _digest(template)):
        return None
    try:
        return late.pydantic.TypeAdapter(Syntax).validate_python(record["syntax"])
    except late.pydantic.ValidationError:
        return None


def _digest(template: str) -> str:
    return hashlib.sha256(template.encode(errors="replace")).hexdigest()
