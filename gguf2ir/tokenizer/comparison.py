"""The checks of an export, made again on a folder that exists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import token_roles
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.chat.templates import judge_written_template
from gguf2ir.tokenizer.framing import GENERATION, framing_for
from gguf2ir.tokenizer.hard_texts import hard_texts, spellable
from gguf2ir.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenizerComparison:
    texts: int
    wrong: list[str]  # Differences in the ids of ordinary text.
    rare: list[str]  # Those on hard texts, and in decoding.
    conversations: int
    chat: dict[str, str]  # By feature, how GenAI's prompt differs from Jinja2's.


def compare_tokenizer(
    model: GgufModel, folder: Path, llama: LlamaProcess, *, task: str, record: Mapping[str, Any], texts: Sequence[str]
) -> TokenizerComparison:
    """`record` is the manifest's `TokenizerReport`. `texts` are ordinary texts to try besides the built-in ones."""
    from gguf2ir.tokenizer.check import TokenizerCheck

    vocabulary = Vocabulary(model.metadata, llama.call(token_roles))
    if not vocabulary.tokens:
        return TokenizerComparison(0, [], [], 0, {})
    everyday, *hard = hard_texts(vocabulary, llama)
    ordinary = [everyday, *spellable(texts, vocabulary)]
    check = TokenizerCheck(folder, llama, vocabulary, framing_for(vocabulary, task, None))
    rare = [*check.encoding(hard).values(), *check.decoding(hard).values()]
    was_replaced = bool(record.get("chat_template_replaced"))
    verdict = judge_written_template(folder, vocabulary, was_replaced) if task == GENERATION else None
    return TokenizerComparison(
        texts=len(ordinary) + len(hard),
        wrong=list(check.encoding(ordinary).values()),
        rare=rare,
        conversations=verdict.conversations if verdict else 0,
        chat=verdict.failures if verdict else {},
    )
