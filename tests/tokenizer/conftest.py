import functools

import pytest

from gguf2ir.llama.process import LlamaProcess
from tests.tokenizer.harness import Exported, Oracle
from tests.tokenizer.reply_templates import FAMILIES, STOPS
from tests.tokenizer.vocabularies import bpe, write_vocabulary


@pytest.fixture(scope="package")
def llama_process(tmp_path_factory):
    with LlamaProcess([write_vocabulary(tmp_path_factory.mktemp("llama") / "v.gguf", bpe())], vocab_only=True) as child:
        yield child


@pytest.fixture(scope="package")
def oracle(llama_process, tmp_path_factory):
    """`oracle(bpe(), pre="qwen2")` is llama.cpp with that vocabulary."""

    def load(vocabulary, **settings):
        path = write_vocabulary(tmp_path_factory.mktemp("source") / "vocabulary.gguf", vocabulary, **settings)
        return Oracle(llama_process, path)

    return load


@pytest.fixture(scope="package")
def export(tmp_path_factory):
    """`export(oracle(...), task=...)` writes the tokenizer files."""
    return lambda llama, **options: Exported(llama, tmp_path_factory.mktemp("tokenizer"), **options)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """`model("harmony")` is that family's template, and the format that is learnt from it."""
    from tests.tokenizer.round_trip import Model

    return functools.cache(lambda family: Model.of(FAMILIES[family][0], STOPS, tmp_path_factory.mktemp("empty")))
