"""A GGUF's vocabulary as llama.cpp reads it, and the special tokens that it puts around a text."""

import codecs
import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntFlag, StrEnum, auto
from functools import cached_property
from typing import Any

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.llama.vocabulary import TokenRoles

GENERATION, RERANK = "text-generation", "rerank"
SPACE_MARK = "▁"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def _byte_alphabet() -> str:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 and onwards."""
    substitutes = iter(range(256, 512))
    return "".join(chr(b if chr(b).isprintable() and b != 32 else next(substitutes)) for b in range(256))


BYTE_ALPHABET = _byte_alphabet()


class Kind(StrEnum):
    BPE = "BPE"
    SENTENCEPIECE = "SentencePiece"
    WORDPIECE = "WordPiece"
    UNIGRAM = "Unigram"
    LONGEST_MATCH = "longest match"


class Spelling(Enum):
    """How the vocabulary writes text."""

    BYTES = auto()  # One character for each byte.
    MARKED_SPACES = auto()  # As it is, but a space is "▁". Unknown characters become <0xNN> tokens.
    PLAIN = auto()


class Attribute(IntFlag):
    """`llama_token_attr` of llama.h."""

    UNKNOWN = 1 << 0
    UNUSED = 1 << 1
    NORMAL = 1 << 2
    CONTROL = 1 << 3
    USER_DEFINED = 1 << 4
    BYTE = 1 << 5
    STRIP_LEFT = 1 << 7
    STRIP_RIGHT = 1 << 8


HIDDEN = Attribute.CONTROL | Attribute.UNKNOWN
SPECIAL = HIDDEN | Attribute.USER_DEFINED

KINDS = {
    "gpt2": Kind.BPE,
    "gemma4": Kind.BPE,
    "whitespace": Kind.BPE,
    "llama": Kind.SENTENCEPIECE,
    "bert": Kind.WORDPIECE,
    "t5": Kind.UNIGRAM,
    "rwkv": Kind.LONGEST_MATCH,
}
_DEFAULT_UNKNOWN: dict[Kind | None, int] = {Kind.SENTENCEPIECE: 0, Kind.WORDPIECE: 100, Kind.UNIGRAM: 2}
_TAG = re.compile(r"<.+>|\[.+\]")
_TEMPLATE_KEY = "tokenizer.chat_template"
_ESCAPES = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNSPELLABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class SpecialToken:
    """A token that is cut out of the text before anything else. A hidden one is dropped in decoding."""

    id: int
    text: str
    hidden: bool
    strip_left: bool
    strip_right: bool


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], roles: TokenRoles) -> None:
        self.metadata = metadata
        self.roles = roles
        self.model_name: str = self.setting("model", "none")
        self.kind = KINDS.get(self.model_name)
        self.tokens = _spellable(self.setting("tokens", []))
        if self.kind is Kind.LONGEST_MATCH:
            is_special = (roles.attributes & int(SPECIAL)).tolist()
            self.tokens = [
                text if kept else _unescaped(text) for text, kept in zip(self.tokens, is_special, strict=True)
            ]

    def with_control_tokens(self, texts: Sequence[str]) -> "Vocabulary":
        """Those that are not special tokens become control tokens. New ones get ids beyond the model's."""
        if not (changed := [text for text in texts if self.special_text(self.ids.get(text)) is None]):
            return self
        added = [text for text in changed if text not in self.ids]
        tokens = self.tokens + added
        attributes, scores = (
            np.pad(each, (0, len(tokens) - len(each))) for each in (self.roles.attributes, self.scores)
        )
        attributes[list(map(tokens.index, changed))] = Attribute.CONTROL
        stored = [*self.setting("tokens", []), *added]  # `self.tokens` has lost how the file spells some of them.
        metadata = {**self.metadata, "tokenizer.ggml.tokens": stored, "tokenizer.ggml.scores": scores}
        return Vocabulary(metadata, replace(self.roles, attributes=attributes))

    def with_roles(self, **changes: Any) -> "Vocabulary":
        changed = copy.copy(self)
        changed.roles = replace(self.roles, **changes)
        vars(changed).pop("special_tokens", None)
        return changed

    def without_guessed_end(self) -> "Vocabulary":
        """Where the file names no EOS token, llama.cpp takes a fixed id, which in most BPE vocabularies is a comma."""
        eos = self.roles.eos
        if eos is None or eos == self.setting("eos_token_id") or self.roles.add_eos or self.is_markup(eos):
            return self
        stops = tuple(token for token in self.roles.end_of_generation if token != eos)
        return self.with_roles(eos=next(iter(stops), None), end_of_generation=stops)

    def with_writable_bos(self) -> "Vocabulary":
        """GenAI adds no BOS token to a chat prompt, so the template needs a text that always gives it."""
        if not self.roles.add_bos or (bos := self.roles.bos) is None:
            return self
        if not self.is_markup(bos):
            raise SourceError(
                f"The GGUF starts each prompt with the ordinary token {self.tokens[bos][:40]!r} as BOS, which no chat "
                "template can write; convert the model again, or set its bos_token_id with gguf-new-metadata."
            )
        return self.with_control_tokens([self.tokens[bos]])

    def is_markup(self, token: int) -> bool:
        """Old converters typed some special tokens as ordinary ones."""
        return bool(self.special_text(token) or _TAG.fullmatch(self.tokens[token]))

    def setting(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{name}", default)

    def having(self, attributes: Attribute) -> list[int]:
        return np.flatnonzero(self.roles.attributes & int(attributes)).tolist()

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each token, in characters."""
        return np.fromiter(map(len, self.tokens), np.int32, len(self.tokens))

    @cached_property
    def scores(self) -> np.ndarray:
        size = len(self.tokens)
        return np.array(self.setting("scores", np.zeros(size))[:size], np.float32)

    @cached_property
    def special_tokens(self) -> list[SpecialToken]:
        ids = [token for token in self.having(SPECIAL) if token not in self._fragments]
        flags = [int(flag) for flag in (HIDDEN, Attribute.STRIP_LEFT, Attribute.STRIP_RIGHT)]
        return [
            SpecialToken(token, self.tokens[token], *(bool(attributes & flag) for flag in flags))
            for token, attributes in zip(ids, self.roles.attributes[ids].tolist(), strict=True)
        ]

    def showing(self, tokens: Sequence[int]) -> "Vocabulary":
        """A copy in which decoding keeps these control tokens."""
        attributes = self.roles.attributes.copy()
        attributes[list(tokens)] = attributes[list(tokens)] & ~int(HIDDEN) | int(Attribute.USER_DEFINED)
        return self.with_roles(attributes=attributes)

    def special_text(self, token: int | None) -> str | None:
        """The text of a token, if that text in a prompt always gives this token."""
        return self.tokens[token] if token is not None and self.roles.attributes[token] & SPECIAL else None

    @property
    def unknown(self) -> int | None:
        candidates = (self.setting("unknown_token_id"), _DEFAULT_UNKNOWN.get(self.kind))
        return next((int(token) for token in candidates if token is not None and token < len(self.tokens)), None)

    @property
    def pad(self) -> int:
        """Rows of a batch are also padded for decoding, so a token that decoding drops is best."""
        named = [token for token in (self.roles.pad, self.roles.eos) if token is not None]
        hidden = [token for token in named if self.roles.attributes[token] & HIDDEN]
        return (hidden or self.having(HIDDEN) or named or [0])[0]

    @property
    def role_ids(self) -> dict[str, int]:
        ids = {"bos_token_id": self.roles.bos, "eos_token_id": self.roles.eos, "pad_token_id": self.pad}
        return {name: token for name, token in ids.items() if token is not None}

    @cached_property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. The unnamed one is "default"."""
        keys = (key for key in self.metadata if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}."))
        texts = {key[len(_TEMPLATE_KEY) + 1 :] or "default": self.metadata[key] for key in keys}
        return {name: text for name, text in texts.items() if isinstance(text, str) and text.strip()}

    def pieces(self, spelling: Spelling) -> list[bytes]:
        """The bytes that each token stands for in decoded text."""
        if spelling is Spelling.BYTES:
            pieces = _from_byte_alphabet(self.tokens)
        else:
            text = "\0".join(self.tokens)
            pieces = (
                (text.replace(SPACE_MARK, " ") if spelling is Spelling.MARKED_SPACES else text).encode().split(b"\0")
            )
        for token in np.flatnonzero(self.roles.attributes != Attribute.NORMAL).tolist():
            attributes, text = int(self.roles.attributes[token]), self.tokens[token]
            if attributes & SPECIAL.value:
                pieces[token] = text.encode()
            elif attributes & Attribute.BYTE.value:
                pieces[token] = bytes([BYTE_TOKENS.index(text) if text in BYTE_TOKENS else 0])
            elif not attributes & Attribute.NORMAL.value and self.kind is not Kind.LONGEST_MATCH:
                pieces[token] = b""
        for token, text in self._fragments.items():
            if pieces[token] and spelling is not Spelling.BYTES:
                spaced = text.replace(SPACE_MARK, " ") if spelling is Spelling.MARKED_SPACES else text
                pieces[token] = spaced.encode(errors="surrogateescape")
        return pieces

    @cached_property
    def _fragments(self) -> dict[int, str]:
        """The tokens that are not UTF-8, as stored. No text gives one, but a model may write it."""
        stored = self.setting("tokens", [])
        renamed = {token: text.partition("\0")[0] for token, text in enumerate(stored) if text != self.tokens[token]}
        return {token: text for token, text in renamed.items() if _SURROGATE.search(text)}


def _spellable(tokens: list[str]) -> list[str]:
    """llama.cpp ends a token at a NUL and gives an empty one a name. No text can hold one that is not UTF-8."""
    if all(tokens) and not _UNSPELLABLE.search("".join(tokens)):
        return tokens
    cut = (token.partition("\0")[0] for token in tokens)
    return [token if token and not _UNSPELLABLE.search(token) else f"[EMPTY_{i}]" for i, token in enumerate(cut)]


def _unescaped(token: str) -> str:
    """From RWKV's spelling, which is that of Python's bytes, to the byte alphabet."""

    def byte_of(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else _ESCAPES.get(escape[2], escape[2])

    return "".join(BYTE_ALPHABET[byte] for byte in re.sub(rb"(?s)\\(?:x([0-9a-f]{2})|(.?))", byte_of, token.encode()))


def _from_byte_alphabet(tokens: list[str]) -> list[bytes]:
    table = codecs.charmap_build(BYTE_ALPHABET)
    pieces = []
    for token in tokens:
        try:
            pieces.append(codecs.charmap_encode(token, "strict", table)[0])
        except UnicodeEncodeError:  # An added token that was stored as plain text.
            pieces.append(token.encode())
    return pieces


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
    is_prompt: bool = False

    @property
    def cut_at(self) -> int | None:
        """A prompt has no default limit: before 2026.3, GenAI would cut its end off unasked."""
        return None if self.is_prompt else self.max_length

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
    return Framing(before, after, task != GENERATION, max_length, is_prompt=task == GENERATION)


def _pair_framing(vocabulary: Vocabulary, max_length: int | None) -> Framing:
    """A query and a document as llama.cpp's server joins them."""
    bare = Framing([], [], pad_right=True, max_length=max_length, takes_pairs=True)
    if template := vocabulary.templates.get("rerank"):
        if "{document}" not in template:
            raise SourceError("The rerank template has no place for {document}; convert the model again.")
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
