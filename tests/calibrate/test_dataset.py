"""`--dataset`, in the forms in which people save it."""

import json
import tracemalloc

import pytest

from gguf2ir.calibrate.dataset import read_dataset
from gguf2ir.errors import OptionError
from gguf2ir.llama.process import LlamaProcess
from tests.support.gguf_bytes import edited
from tests.support.tiny_models import VOCABULARY

CHAT = (("user", "Hi"), ("assistant", "Grüß dich"))


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(tmp_path / name)

    return read


@pytest.mark.parametrize("start", ["", "\ufeff", "\n\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_line_ends_and_blank_lines_change_nothing(read, start, newline):
    assert read(f"{start}Grüße{newline}aus 東京{newline * 2}", "data.txt") == ["Grüße\naus 東京"]
    lines = f'{start}"a\u2028b"{newline * 2}{{"text": "c"}}{newline}'
    assert sorted(read(lines, "DATA.JSONL")) == ["a\u2028b", "c"]


@pytest.mark.parametrize(
    ("record", "passage"),
    [
        ({"id": "7", "text": "Hello"}, "Hello"),
        ({"instruction": "Add", "output": "2", "score": 1}, "Add\n\n2"),
        ({"messages": [{"role": role, "content": content} for role, content in CHAT]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Grüß dich"}]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]}, CHAT[:1]),
        ({"text": "half an emoji \ud83d"}, "half an emoji ?"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, (("user", "?"),)),
    ],
)
def test_records(read, record, passage):
    assert read(json.dumps(record)) == [passage]


def test_records_without_text_are_passed_over(read):
    assert read('{"id": "7", "text": null}\n{"id": 8}\n{"messages": []}\n"kept"') == ["kept"]


def test_a_number_of_any_length_is_passed_over(read):
    assert read('{"id": ' + "9" * 5000 + ', "text": "kept"}') == ["kept"]


def test_a_file_of_one_line_is_not_held_whole(tmp_path):
    (tmp_path / "data.txt").write_text("word " * 6_000_000)
    tracemalloc.start()
    try:
        assert read_dataset(tmp_path / "data.txt")
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()
    with pytest.raises(OptionError, match=r"Line 1 .* a line of its own"):
        read_dataset((tmp_path / "data.txt").rename(tmp_path / "data.jsonl"))


def test_a_large_file_is_sampled_from_end_to_end_and_always_alike(read):
    text = "".join(f"{number:04} {'x' * 500}\n" for number in range(10_000))
    passages = read(text, "data.txt")
    assert passages == read(text, "data.txt")
    assert sum(map(len, passages)) < len(text) / 4
    assert {passage[0] for passage in passages} == set("0123456789")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \r\n", "data.txt", "holds no text"),
        ('"a"\n{"text": \n', "data.jsonl", "Line 2 .* is not JSON"),
        ('{"score": 1}\n', "data.jsonl", "holds no text; each line must be"),
        pytest.param("[" * 100_000, "data.jsonl", "Line 1 .* nested too deeply", id="deep"),
        ('[{"text": "a"}]', "data.json", "JSON Lines"),
        ("Grüße".encode("cp1252"), "data.txt", "save it as UTF-8"),
        ("Hello".encode("utf-16"), "data.txt", "save it as UTF-8"),
        ("Hello".encode("utf-16-le"), "data.txt", "save it as UTF-8"),
    ],
)
def test_refusals(read, content, name, message):
    with pytest.raises(OptionError, match=message):
        read(content, name)


def make_windows(session, passages):
    from gguf2ir.calibrate.text import windows

    return windows(session, passages, 256, 64)


def test_passages_become_windows_that_begin_as_a_prompt_does(uneven, tmp_path):
    path = tmp_path / "with-bos.gguf"
    path.write_bytes(edited(uneven, {"tokenizer.ggml.add_bos_token": True}))
    with LlamaProcess([path]) as llama:
        tokens = llama.call(make_windows, [CHAT, "x" * 1000])
        assert tokens.shape == (4, 64)
        assert (tokens[:, 0] == VOCABULARY - 3).all()
        assert tokens[0, 1] == VOCABULARY - 2  # <|im_start|>

        tokens = llama.call(make_windows, ["x" * 99])
        assert tokens.shape == (2, 50)

        with pytest.raises(OptionError, match="only 3 tokens"):
            llama.call(make_windows, ["xx"])
