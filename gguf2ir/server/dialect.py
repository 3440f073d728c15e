"""What an API must say of a request: its job, and its answer, whole or as server-sent events."""

import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gguf2ir.generation.jobs import Finished, Generate, Json
from gguf2ir.server.errors import ApiError
from gguf2ir.server.fields import Sampled
from gguf2ir.tokenizer.chat.replies import Call, Piece


def new_id(length: int = 24) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def sse(data: Json, is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


@dataclass
class Block:
    """A run of text or of reasoning, or a call."""

    first: Piece
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(9))  # Mistral's templates raise on any other length.

    @property
    def text(self) -> str:
        return (
            json.dumps(self.first.arguments, ensure_ascii=False)
            if isinstance(self.first, Call)
            else "".join(self.texts)
        )


class Dialect(ABC):
    shape: ClassVar[type[Sampled]]

    def __init__(self, request: Any, model: str) -> None:
        self.request, self.model, self.id, self.created = request, model, new_id(), int(time.time())
        self.blocks: list[Block] = []

    @abstractmethod
    def job(self, config: Mapping[str, Any]) -> Generate: ...

    @abstractmethod
    def whole(self, end: Finished) -> Json: ...

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def delta(self, piece: Piece, is_new_block: bool) -> Iterator[str]:
        """The piece is in the last block already."""

    @abstractmethod
    def closing(self, end: Finished) -> Iterator[str]: ...

    def ping(self) -> str:
        return ": ping\n\n"

    def failure(self, error: ApiError) -> str:
        return sse(error.body)

    def add(self, piece: Piece) -> bool:
        """Whether it begins a block."""
        if is_new := isinstance(piece, Call) or not self.blocks or type(self.blocks[-1].first) is not type(piece):
            self.blocks.append(Block(piece))
        if not isinstance(piece, Call):
            self.blocks[-1].texts.append(piece.text)
        return is_new

    def of_kind(self, kind: type[Piece]) -> list[Block]:
        return [block for block in self.blocks if isinstance(block.first, kind)]

    def text_of(self, kind: type[Piece]) -> str:
        return "".join(block.text for block in self.of_kind(kind))
