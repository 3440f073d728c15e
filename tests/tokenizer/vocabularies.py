"""Small vocabularies of each kind, as GGUF metadata. They are fitted to the random texts, so a wrong cut shows."""

import functools
import random
import re
import struct
from collections import Counter

import numpy as np

from gguf2ir.tokenizer.ir.ops import precompiled
from gguf2ir.tokenizer.vocabulary import BYTE_ALPHABET, BYTE_TOKENS
from tests.support.gguf_bytes import ARRAY, Raw, gguf_bytes
from tests.tokenizer.random_text import random_texts

_UINT8 = 0
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNK, BOS, EOS, END_OF_TURN, SEP = range(5)
SPECIAL_TOKENS = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|im_end|>": CONTROL,
    "[SEP]": CONTROL,
    "<|endoftext|>": CONTROL,
    "<mask>": CONTROL,
    "<think>": USER_DEFINED,
    "</think>": USER_DEFINED,
    "<tool_call>": USER_DEFINED,
    "k></": USER_DEFINED,  # Overlaps longer ones.
    "(é+ *)": USER_DEFINED,
}


def write_vocabulary(path, vocabulary, **settings):
    """`settings` are keys under tokenizer.ggml, or whole keys if they have a dot. None removes one."""
    metadata = {"general.architecture": "llama", "llama.context_length": 64}
    for key, value in (vocabulary | settings).items():
        if value is not None:
            metadata[key if key.startswith(("general.", "tokenizer.")) else f"tokenizer.ggml.{key}"] = value
    path.write_bytes(gguf_bytes(metadata, {}))
    return path


@functools.cache
def bpe(spelling="bytes"):
    """Merges of all neighbouring characters in a random order, and then some of longer parts."""
    spell = {"bytes": _as_bytes, "marked": _marked, "plain": str}[spelling]
    words = [word for text in random_texts(400) for word in spell(text).replace("\0", " ").split(" ")]
    characters = list(BYTE_ALPHABET) if spelling == "bytes" else _common(words, 1)[:-12]
    rng = random.Random(0)
    known, merges = dict.fromkeys(characters), []
    for size, count in ((2, 6000), (3, 500), (4, 300), (6, 50)):
        for token in rng.sample(common := _common(words, size)[:count], len(common)):
            cuts = [at for at in range(1, size) if token[:at] in known and token[at:] in known]
            if cuts:
                merges += [f"{token[:at]} {token[at:]}" for at in cuts]
                known[token] = None
    known |= dict.fromkeys(spell(word) for word in ("camel", "camelCase"))  # No merge makes these.
    return _metadata("gpt2", known, spelling == "marked") | {"pre": "gpt-2", "merges": merges}


@functools.cache
def sentencepiece():
    tokens = _words()
    scores = [-1e9 if not token.strip("▁") else -rank for rank, token in enumerate(tokens)]
    return _metadata("llama", tokens, True, scores)


@functools.cache
def unigram():
    tokens = _words()
    rules = precompiled({"７": "7", "½": "1/2", "\n": " ", "\t": " ", "\u00a0": " ", "\x01": ""})
    return _metadata("t5", tokens, False, np.random.default_rng(0).uniform(-12, -3, len(tokens))) | {
        "precompiled_charsmap": Raw(struct.pack("<IIQ", ARRAY, _UINT8, len(rules)) + rules),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
    }


@functools.cache
def wordpiece():
    parts = [part for part in _substrings(str) if len(part.split()) == 1 == len(part.split(" ")) and "▁" not in part]
    parts = [part for part in dict.fromkeys([*parts, *(chr(0x1100 + n) for n in range(19))]) if "#" not in part[1:]]
    return _metadata("bert", [*parts, *(f"▁{part}" for part in parts)], False) | {"eos_token_id": None}


@functools.cache
def longest_match(spans_words=False):
    """RWKV's: each token is spelled as Python spells bytes, and may end inside a character."""
    texts = [text.encode() for text in random_texts(400)]
    longer = [token for size, count in ((2, 1500), (3, 500), (5, 200)) for token in _common(texts, size)[:count]]
    longer = [token for token in longer if spans_words or not re.search(rb"[A-Za-z][ \n]", token)]
    tokens = [repr(token)[2:-1] for token in (*(bytes([byte]) for byte in range(256)), *longer)]
    return _metadata("rwkv", [token for token in tokens if token not in SPECIAL_TOKENS], False)


def _metadata(model, tokens, has_bytes, scores=()):
    kinds = SPECIAL_TOKENS | dict.fromkeys(BYTE_TOKENS if has_bytes else (), BYTE) | dict.fromkeys(tokens, NORMAL)
    return {
        "model": model,
        "tokens": list(kinds),
        "token_type": np.array(list(kinds.values()), np.int32),
        "scores": np.pad(np.array(scores, np.float32), (len(kinds) - len(scores), 0)),
        "unknown_token_id": UNK,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "seperator_token_id": SEP,
    }


def _words():
    """As SentencePiece trains them: a space only starts a token, and none leads up to the name of a byte token."""
    tokens = [token for token in _substrings(_marked) if not re.search("[^▁]▁|▁▁[^▁]|x4|41", token)]
    return sorted(tokens, key=lambda token: len(token) == 1)


def _substrings(spell):
    words = [word for text in random_texts(400) for word in spell(text).split("\0")]
    singles = dict.fromkeys([*_common(words, 1)[:-12], *"Thequickbrownfoxagdjmpvlzy"])
    longer = [
        token for size, count in ((2, 1500), (3, 500), (4, 200), (8, 3)) for token in _common(words, size)[:count]
    ]
    return [*singles, *(token for token in longer if token not in SPECIAL_TOKENS and singles.keys() >= set(token))]


def _common(words, size):
    counts = Counter(word[at : at + size] for word in words for at in range(len(word) - size + 1))
    return [token for token, _ in counts.most_common()]


def _as_bytes(text):
    return "".join(BYTE_ALPHABET[byte] for byte in text.encode())


def _marked(text):
    return text.replace(" ", "▁")
