"""What goes around a text for a task: special tokens, padding and the length limit."""

from dataclasses import dataclass

from gguf2ir.tokenizer.vocabulary import Vocabulary

GENERATION, RERANK = "text-generation", "rerank"


@dataclass(frozen=True)
class Framing:
    """One text is `before` text `after`. Two are `before` text `between` text `after_pair`, or fill a template."""

    before: list[int]
    after: list[int]
    between: list[int]
    after_pair: list[int]
    pad_right: bool
    max_length: int | None
    pair_template: str | None = None


def framing_for(vocabulary: Vocabulary, task: str, max_length: int | None) -> Framing:
    before, after = vocabulary.frame
    if task != RERANK:
        return Framing(before, after, after, after, task != GENERATION, max_length)
    if template := vocabulary.metadata.get("tokenizer.chat_template.rerank"):
        return Framing([], [], [], [], True, max_length, template)
    before, between, after_pair = vocabulary.pair_frame
    # GenAI makes a pair by appending to the form of a single text.
    return Framing(before, after if between[: len(after)] == after else [], between, after_pair, True, max_length)
