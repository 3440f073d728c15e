import functools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.tokenizer.check import as_splittable
from gguf2ir.tokenizer.pretokenizers import PRE_TOKENIZERS
from gguf2ir.tokenizer.vocabulary import Spelling
from tests.tokenizer.harness import load_and_free, mismatches
from tests.tokenizer.random_text import random_texts
from tests.tokenizer.vocabularies import SPECIAL_TOKENS, bpe, write_vocabulary

TEXTS = [*random_texts(400), *random_texts(50, 1, SPECIAL_TOKENS), " " * 1300 + "a", "1" * 100, "ab " * 3000]
TEXTS = as_splittable(TEXTS)


def vocabulary_for(name):
    spelling = {Spelling.BYTES: "bytes", Spelling.MARKED_SPACES: "marked", Spelling.PLAIN: "plain"}
    # llama.cpp aborts on two spaces in a row if "whitespace" is only the pre-tokenizer.
    return bpe(spelling[PRE_TOKENIZERS[name].spelling]) | {
        "pre": name,
        "model": name if name == "whitespace" else "gpt2",
    }


@pytest.fixture(scope="module")
def our_ids(oracle, export):
    """Names that share an entry of the table give the same files, so one of them is exported."""

    @functools.cache
    def ids(pre_tokenizer):
        name = next(name for name, entry in PRE_TOKENIZERS.items() if entry == pre_tokenizer)
        exported = export(oracle(vocabulary_for(name)))
        assert exported.notices == []
        options = {"add_special_tokens": False}
        return exported.encode(TEXTS, **options), exported.encode_with_transformers(TEXTS, **options)

    return ids


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_ids_equal_llama_cpp(name, oracle, our_ids):
    expected = oracle(vocabulary_for(name)).encode(TEXTS)
    in_genai, in_transformers = our_ids(PRE_TOKENIZERS[name])
    assert mismatches(TEXTS, in_genai, expected) == []
    assert mismatches(TEXTS, in_transformers, expected) == []


def test_the_texts_tell_every_two_entries_apart(our_ids):
    by_ids = defaultdict(list)
    for entry, name in {entry: name for name, entry in PRE_TOKENIZERS.items()}.items():
        by_ids[repr(our_ids(entry)[0])].append(name)
    assert [names for names in by_ids.values() if len(names) > 1] == [["granite-embed-multi-311m", "domyn-small"]]


@pytest.mark.parametrize(("name", "length"), [("gemma4", 1), ("domyn-small", 2)])
def test_the_last_two_differ_on_line_ends_that_no_merge_joins(name, length, oracle, export):
    metadata = vocabulary_for(name)
    exported = export(oracle(metadata, tokens=[*metadata["tokens"][:-1], "\n" * 5]))
    (ids,) = exported.encode(["\n" * 5], add_special_tokens=False)
    assert [ids] == exported.llama.encode(["\n" * 5])
    assert len(ids) == length


def _names_that_load(session, path):
    """Every word in llama.cpp's library, and the endings of some: the linker stores "qwen2" inside "rwkv6qwen2"."""
    import llama_cpp

    library = Path(llama_cpp.llama_cpp._lib._name).read_bytes()
    words = {word.decode() for word in re.findall(rb"(?<=\0)[a-z][a-z0-9._-]{1,39}(?=\0)", library)}
    words |= {word[at:] for word in words if not re.search("[._]", word) for at in range(len(word) - 2)}
    tiny = {"model": "gpt2", "tokens": ["a", "aa"], "merges": ["a a"], "unknown_token_id": 0, "eos_token_id": 1}
    known = set()
    for name in words:
        try:
            load_and_free(session, write_vocabulary(path, tiny, pre=name), lambda _: known.add(name))  # noqa: B023
        except UnsupportedModelError:
            continue
    return known


def test_llama_cpp_knows_no_other_name(llama_process, tmp_path):
    assert llama_process.call(_names_that_load, tmp_path / "probe.gguf") == set(PRE_TOKENIZERS)
