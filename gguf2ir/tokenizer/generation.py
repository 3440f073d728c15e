"""generation_config.json: when to stop."""

from collections.abc import Mapping
from typing import Any

from gguf2ir.errors import SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.sampling import sampling
from gguf2ir.tokenizer.vocabulary import HIDDEN, Attribute, Vocabulary

_FALLBACK_LENGTH = 4096


def with_end_of_turn(vocabulary: Vocabulary, ending: str) -> Vocabulary:
    """`ending` follows an answer in the chat template. Unless it holds a stop token, the one that starts it stops."""
    stops = vocabulary.roles.end_of_generation
    starting = [token for token in vocabulary.special_tokens if ending.lstrip().startswith(token.text)]
    if not starting or any(vocabulary.tokens[token] in ending for token in stops):
        return vocabulary
    found = max(starting, key=lambda token: len(token.text))
    return vocabulary.with_roles(end_of_generation=(*stops, found.id))


def stop_tokens(vocabulary: Vocabulary, overrides: Mapping[str, Any]) -> list[int]:
    """llama.cpp's, with the EOS token first, and then those that a stop string names."""
    named = (_control_token(vocabulary, text) for text in overrides.get("stop_strings", ()))
    own = sorted(vocabulary.roles.end_of_generation, key=lambda token: token != vocabulary.roles.eos)
    return list(dict.fromkeys((*own, *(token for token in named if token is not None))))


def preserved_tokens(vocabulary: Vocabulary, answer_markup: str, overrides: Mapping[str, Any]) -> list[int]:
    """The control tokens that decoding must keep: for parsers of an answer, and for stop strings that hold one."""
    text = "\n".join((answer_markup, *overrides.get("stop_strings", ())))
    dropped = {*stop_tokens(vocabulary, overrides), vocabulary.roles.bos, vocabulary.pad}
    found = (token for token in vocabulary.having(Attribute.CONTROL) if vocabulary.tokens[token] in text)
    return [token for token in found if token not in dropped]


def generation_config(
    model: GgufModel, vocabulary: Vocabulary, context_length: int | None, is_chat: bool, reporter: Reporter
) -> dict[str, Any]:
    overrides = model.generation_overrides
    roles, stops = vocabulary.roles, stop_tokens(vocabulary, overrides)
    if not stops and not overrides.get("stop_strings"):
        if is_chat:
            raise SourceError(
                "No answer would ever end: the GGUF names no end-of-generation token, and its chat template ends an "
                "answer with no special token; convert the model again, or pass --chat-template FILE one that does."
            )
        reporter.notice(
            "The model has no end-of-generation token, so only max_new_tokens or a full context stops it.",
            code="no-stop",
        )
    for token in stops:
        if not vocabulary.is_markup(token):
            reporter.notice(
                f"The GGUF names the ordinary token {vocabulary.tokens[token][:40]!r} as an end of generation, so "
                "answers stop there, as they do in llama.cpp.",
                code="ordinary-stop",
            )
    config = {
        "bos_token_id": roles.bos,
        "eos_token_id": stops or None,
        "pad_token_id": vocabulary.pad,
        # GenAI has no limit of its own. Unlike max_new_tokens, this one yields to either that a caller sets.
        "max_length": context_length or _FALLBACK_LENGTH,
        "max_new_tokens": overrides.get("max_new_tokens"),
        **sampling(model, reporter),
        "stop_strings": [x for x in overrides.get("stop_strings", ()) if _control_token(vocabulary, x) is None] or None,
    }
    return {key: value for key, value in config.items() if value is not None}


def _control_token(vocabulary: Vocabulary, stop_string: str) -> int | None:
    """GenAI looks for stop strings in decoded text, which has no control tokens."""
    tokens = (vocabulary.ids.get(text) for text in (stop_string, stop_string.strip()))
    return next((x for x in tokens if x is not None and vocabulary.roles.attributes[x] & HIDDEN), None)
