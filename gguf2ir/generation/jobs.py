"""What a generator is asked, and what it answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gguf2ir.tokenizer.chat.conversations import THINKING
from gguf2ir.tokenizer.chat.replies import Piece

Json = dict[str, Any]
IMAGE_TAG = re.compile(r"<ov_genai_(?:image|video)_\d+>")


def thinking(is_on: bool) -> Json:
    return dict(THINKING["on" if is_on else "off"])


def image_tag(number: int) -> str:
    return f"<ov_genai_image_{number}>"


@dataclass(frozen=True)
class Chat:
    """Messages and tools have OpenAI's shapes. Each content is a string, which holds the `image_tag` of its images."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[np.ndarray] = ()
    is_strict: bool = False  # A call must follow its tool's schema.


@dataclass(frozen=True)
class Continuation:
    """Text or token ids, which get no template."""

    start: str | Sequence[int]
    images: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Generate:
    prompt: Chat | Continuation
    sampling: Mapping[str, Any] = field(default_factory=dict)  # on top of generation_config.json
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    schema: Json | None = None
    required_tools: Sequence[Json] = ()  # One of these must be called.
    parallel_calls: bool = True


@dataclass(frozen=True)
class Count:
    prompt: Chat | Continuation


@dataclass(frozen=True)
class Score:
    """Embeds each text, or with a `query`, says how well each answers that."""

    texts: Sequence[str]
    query: str | None = None


Job = Generate | Count | Score


@dataclass(frozen=True)
class Accepted:
    """The prompt fits, and waits for its turn. An image counts with the fewest tokens that it can take."""

    prompt_tokens: int


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    new_tokens: int
    stop_string: str | None = None
    seconds_to_first: float = 0
    seconds_after_first: float = 0
    drafted_tokens: int = 0
    peak_memory: int = 0  # of the model's process


@dataclass(frozen=True)
class Computed:
    """The token ids of a `Count`, or for `Score`, a vector or a number for each text."""

    prompt_tokens: int
    values: Sequence[Any] = ()


@dataclass(frozen=True)
class TooLong:
    tokens: int | None  # None where images make it so, as GenAI does not tell their size.
    limit: int


@dataclass(frozen=True)
class Failed:
    cause: str
    blame: Literal["request", "load", "model"] = "request"  # "load": too many requests wait.


LastEvent = Finished | Computed | TooLong | Failed
Event = Accepted | Piece | LastEvent


class RefusalError(Exception):
    """Carries the last event of a job that cannot be done."""

    def __init__(self, event: TooLong | Failed) -> None:
        super().__init__(event)
        self.event = event
