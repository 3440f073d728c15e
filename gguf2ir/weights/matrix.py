"""How the graph names the weights that it wants."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    """What a matrix does in the model. Profiles select by it."""

    embedding = "embedding"
    head = "head"
    attention = "attention"
    feed_forward = "feed_forward"
    expert = "expert"
    router = "router"
    other = "other"


@dataclass(frozen=True)
class Matrix:
    """A GGUF tensor [out, in] or a stack [E, out, in]. `rows` picks and orders the rows of each matrix."""

    tensor: str
    role: Role
    rows: tuple[int, ...] | None = None
