"""What the check of a template is asked, and what it answers."""

from dataclasses import dataclass, field

from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.markup.syntax import Syntax


@dataclass(frozen=True)
class Request:
    source: str
    tokens: dict[str, str]
    add_bos: bool  # Every prompt must start with a BOS token.
    stops: tuple[str, ...] = ()  # The texts of the tokens that end generation.
    chat: ChatSettings = field(default_factory=ChatSettings)
    lacks_tools: bool = False  # The model has a way to call tools, and the source is not it.
    form: str | None = None  # Check this form of the source, instead of looking for the best.


@dataclass(frozen=True)
class Written:
    """A template as it is in a folder, to learn the syntax of replies from."""

    form: str
    tokens: dict[str, str]
    stops: tuple[str, ...]
    hidden: tuple[str, ...] = ()  # The texts of the tokens that decoding drops.


@dataclass(frozen=True)
class Outcome:
    """`failures` gives a cause for each feature that GenAI renders wrongly from `form`."""

    form: str
    conversations: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    unchecked: str | None = None  # The error that the template raises on every conversation.
    unusable: str | None = None  # Why it is no chat template at all, or must not be run.
    tool_failure: str | None = None  # Why `form` was made to raise an error on tools.
    answer_markup: str = ""  # Holds the tags that belong inside an answer.
    answer_ending: str = ""  # What follows the text of an answer that has no markup.
    tool_call: str = ""  # A sample answer that calls a tool.
    syntax: Syntax = field(default_factory=Syntax)  # of replies
