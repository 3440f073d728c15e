"""What goes around a text for a task: special tokens, padding and the length limit."""

import re
from dataclasses import dataclass, field, replace

from gguf2ir.errors import SourceError
from gguf2ir.tokenizer.vocabulary import Kind, Vocabulary

GENERATION, RERANK = "text-generation", "rerank"


@dataclass(frozen=True)
class Framing:
    """One text is `before` text `after`. A reranker's two have `between` between them, or fill a template."""

    before: list[int]
    after: list[int]
    pad_right: bool
    max_length: int | None
    takes_pairs: bool = False
    between: list[int] = field(default_factory=list)
    pair_template: list[str] | None = None  # Its parts, among them "{query}" and "{document}".

    @property
    def parses_control(self) -> bool:
        """llama.cpp's server takes the name of a control token in a query or a document as plain text."""
        return not self.takes_pairs or self.pair_template is not None


def framing_for(vocabulary: Vocabulary, task: str, max_length: int | None) -> Framing:
    roles = vocabulary.roles
    if task == RERANK:
        return _pair_framing(vocabulary, max_length)
    if vocabulary.kind is Kind.WORDPIECE:  # llama.cpp ignores the flags for this kind.
        before, after = _token(roles.bos, "BOS"), _token(roles.sep, "separator")
    else:
        before, after = _token(roles.bos, "BOS", roles.add_bos), _token(roles.eos, "EOS", roles.add_eos)
    return Framing(before, after, task != GENERATION, max_length)


def _pair_framing(vocabulary: Vocabulary, max_length: int | None) -> Framing:
    """A query and a document as llama.cpp's server joins them."""
    bare = Framing([], [], pad_right=True, max_length=max_length, takes_pairs=True)
    if template := vocabulary.templates.get("rerank"):
        return replace(bare, pair_template=re.split("({query}|{document})", template))
    roles = vocabulary.roles
    end = _token(roles.sep if roles.eos is None else roles.eos, "EOS", roles.add_eos)
    between = end + _token(roles.sep, "separator", roles.add_sep)
    return replace(bare, before=_token(roles.bos, "BOS", roles.add_bos), between=between, after=end)


def _token(token: int | None, role: str, wanted: bool = True) -> list[int]:
    if not wanted:
        return []
    if token is None:
        raise SourceError(f"The vocabulary asks for a {role} token but does not name one; convert the model again.")
    return [token]
