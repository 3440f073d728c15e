"""The chat formats that llama.cpp knows by name."""

import ctypes

import pytest

from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.conversations import Conversation
from gguf2ir.tokenizer.chat.engines import GenAI, Jinja
from gguf2ir.tokenizer.chat.formats import FORMATS
from tests.tokenizer.vocabularies import bpe

SYSTEM, USER, ANSWER, TOOL = ((role, f" é {role}'s text\n") for role in ("system", "user", "assistant", "tool"))
CHATS = [
    ([USER], True),
    ([SYSTEM, USER], True),
    ([SYSTEM, USER, ANSWER, USER, USER], True),
    ([USER, ANSWER, USER, ANSWER], False),
    ([USER, ANSWER, TOOL, ANSWER], False),
]


def prompts_of_llama_cpp(_session):
    import llama_cpp as ll

    names = (ctypes.c_char_p * 200)()
    count, buffer = ll.llama_chat_builtin_templates(names, len(names)), ctypes.create_string_buffer(4096)

    def prompt(name, turns, add_prompt):
        chat = (ll.llama_chat_message * len(turns))(*((role.encode(), text.encode()) for role, text in turns))
        size = ll.llama_chat_apply_template(name, chat, len(turns), add_prompt, buffer, len(buffer))
        return buffer.raw[:size].decode()

    return {name.decode(): [prompt(name, *chat) for chat in CHATS] for name in names[:count]}


@pytest.fixture(scope="module")
def expected(llama_process):
    return llama_process.call(prompts_of_llama_cpp)


def test_every_name_is_known(expected):
    assert FORMATS.keys() == expected.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_prompt_of_llama_cpp(name, expected, tmp_path):
    chats = [
        Conversation("", [{"role": role, "content": text} for role, text in turns], (), add_generation_prompt=add)
        for turns, add in CHATS
    ]
    assert list(map(Jinja(FORMATS[name], {}).render, chats)) == expected[name]
    genai = GenAI(FORMATS[name], {}, tmp_path)
    for chat, (turns, _), prompt in zip(chats, CHATS, expected[name], strict=True):
        # GenAI makes a place of its own for a tool's result, and for a system prompt that the format would drop.
        if TOOL not in turns and (SYSTEM not in turns or "system's" in prompt):
            assert genai.render(chat) == prompt


@pytest.mark.parametrize(
    ("template", "chat_format"),
    [("mistral-v7-tekken", None), (None, "mistral-v7-tekken")],
)
def test_an_export_takes_the_name_from_the_file_or_else_from_its_source(template, chat_format, oracle, export):
    exported = export(oracle(bpe(), **{"tokenizer.chat_template": template}), chat=ChatSettings(template=chat_format))
    assert exported.genai.apply_chat_template([{"role": "user", "content": "hi"}], True) == "[INST]hi[/INST]"
    assert exported.notices == []
