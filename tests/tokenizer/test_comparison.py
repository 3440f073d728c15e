"""The checks that `gguf2ir verify` makes on a folder that exists."""

import pytest

from gguf2ir.source import open_gguf
from gguf2ir.tokenizer.check import compare_tokenizer
from tests.tokenizer.vocabularies import bpe

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content|replace('?', '!') }}{% endfor %}"


@pytest.fixture
def llama(oracle):
    return oracle(bpe(), add_bos_token=True, **{"tokenizer.chat_template": TEMPLATE})


def compared(llama, exported):
    with open_gguf(llama.path) as model:
        options = {"task": "text-generation", "record": exported.report, "texts": ["In 1234567"]}
        return compare_tokenizer(model, exported.folder, llama, **options)


def test_a_fresh_export_agrees_and_an_edited_template_does_not(llama, export):
    exported = export(llama)
    found = compared(llama, exported)
    assert (found.wrong, found.rare, found.chat, found.conversations > 5) == ([], [], {}, True)
    (exported.folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert "a plain chat" in compared(llama, exported).chat


def test_another_tokenizer_is_wrong(llama, oracle, export):
    found = compared(llama, export(oracle(bpe(), add_bos_token=True, pre="qwen2")))
    assert "In 1234567" in found.wrong[-1]
    assert "a plain chat" in found.chat


def test_a_replaced_template_is_its_own_reference(llama, export, tmp_path):
    (tmp_path / "mine.jinja").write_text(f"Mine: {TEMPLATE}")
    found = compared(llama, export(llama, chat_template=tmp_path / "mine.jinja"))
    assert (found.chat, found.conversations > 5) == ({}, True)
