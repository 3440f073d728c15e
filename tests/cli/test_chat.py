import re
import shlex
import shutil
import subprocess
import sys

import pytest

import gguf2ir
from tests.server import harness
from tests.support.command import invoke, refuse, succeed
from tests.support.scripted import write_scripted

BRIEFLY = ("--max-new-tokens", "4")


def test_a_conversation_remembers_until_it_is_cleared(exported):
    question = "What is my name?"
    typed = f"My name is Ada. Say hello.\r\n\r\n{question}\r\n/clear\r\n{question}\r\n/exit\r\nNever read.\r\n"
    answers = succeed("chat", exported(), "--max-new-tokens", "12", typed=typed).stdout.strip().splitlines()
    assert "Ada" in answers[-2]
    assert "Ada" not in answers[-1]


def test_the_system_prompt_reaches_the_model(exported):
    options = ("--system", "Your name is Quill.", "--prompt", "What is your name?", "--max-new-tokens", "12")
    assert "Quill" in succeed("chat", exported(), *options).stdout


def test_a_missing_device_is_replaced_unless_it_was_asked_for(tiny_gguf, tmp_path):
    gguf2ir.export(tiny_gguf, tmp_path, device="GPU.7", verify=False)
    assert "runs on the CPU" in succeed("chat", tmp_path, "--prompt", "Hello", *BRIEFLY).stderr
    assert "finds no GPU.7" in refuse("chat", tmp_path, "--prompt", "Hello", "--device", "gpu.7")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prompt", " "], "prompt is empty"),
        (["--property", "KEY"], "write KEY=VALUE"),
        (["--temperature", "-1"], "from 0 up"),
        (["--temperature", "nan"], "from 0 up"),
    ],
)
def test_a_bad_option(tiny_export, options, cause):
    assert cause in refuse("chat", tiny_export, *options)


def test_a_folder_that_cannot_chat(tiny_gguf, tiny_export, tmp_path):
    foreign = shutil.copytree(tiny_export, tmp_path / "foreign", ignore=shutil.ignore_patterns("gguf2ir.json"))
    assert "not a gguf2ir export" in refuse("chat", foreign)
    gguf2ir.export(tiny_gguf, tmp_path / "tokenizer", tokenizer_only=True)
    assert "only a tokenizer" in refuse("chat", tmp_path / "tokenizer")
    (shutil.copytree(tiny_export, tmp_path / "damaged") / "openvino_model.bin").write_bytes(b"cut")
    assert "cannot load" in refuse("chat", tmp_path / "damaged")


@pytest.fixture(scope="module")
def templated(tiny_gguf, tmp_path_factory):
    """Its template has a switch for reasoning, and refuses the text "refuse" in a message of two lines."""
    place = tmp_path_factory.mktemp("templated")
    (place / "template.jinja").write_text(
        "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('First line.\\nSecond line.') }}"
        "{% endif %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
        "{% if enable_thinking is defined and not enable_thinking %}0123456789{% endif %}",
        encoding="ascii",
    )
    return gguf2ir.export(tiny_gguf, place / "out", chat_template=place / "template.jinja", verify=False).output


def test_a_failure_is_told_in_full_and_fails_a_piped_conversation(templated):
    result = invoke(("chat", templated, *BRIEFLY), typed="refuse\nHello\n")
    assert "The model could not answer: its chat template failed: First line. Second line.\n" in result.stderr
    assert ".cpp" not in result.stderr
    assert result.stdout.strip()
    assert result.exit_code == 1


def test_no_think_reaches_the_template_and_stats_count_the_tokens(templated, tiny_export):
    def prompt_tokens(*options):
        told = succeed("chat", templated, "--prompt", "Hello", "--stats", *BRIEFLY, *options).stderr
        assert "changes nothing" not in told
        return int(re.search(r"Prompt: (\d+) tokens\. .* Answer: 4 tokens at [\d.]+ tokens/s\. Peak memory", told)[1])

    assert prompt_tokens("--no-think") == prompt_tokens() + 10
    assert "--no-think changes nothing" in succeed("chat", tiny_export, "--no-think", typed="").stderr


def test_the_system_prompt_can_be_changed(templated):
    typed = "Hi\n/clear\n/system Be brief\n/system\nHi\n/clear\n/system off\nHi\n"
    told = succeed("chat", templated, "--stats", *BRIEFLY, typed=typed).stderr
    plain, with_system, again = map(int, re.findall(r"Prompt: (\d+) tokens", told))
    assert plain == again < with_system
    assert "\nBe brief\n" in told


def test_reasoning_is_set_apart_and_stays_out_of_the_output(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "_TEMPLATE", harness._TEMPLATE.replace("else ':'", "else 'A'"))
    result = succeed("chat", harness.export_scripted(tmp_path), typed="Hello\nHello\n")
    assert result.stderr.count("[reasoning]\nHm\n[end of reasoning]\n") == 2
    assert "Bern" in result.stdout
    assert "Hm" not in result.stdout


def test_a_seed_repeats_sampled_answers_and_commands_are_not_sent(tiny_export):
    def answers(*options):
        result = succeed("chat", tiny_export, "--max-new-tokens", "16", *options, typed="/help\n/quit\nHello\n")
        assert result.stderr.count("Start a new conversation") == 2
        return result.stdout

    first, again, other = (answers("--temperature", "2", "--seed", seed) for seed in "112")
    greedy = succeed("chat", tiny_export, "--max-new-tokens", "16", "--prompt", "Hello").stdout
    assert other != first == again != greedy == answers("--temperature", "0")


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """It never stops by itself, and its context is 256 tokens."""
    place = tmp_path_factory.mktemp("endless")
    return gguf2ir.export(write_scripted(place / "m.gguf"), place / "out", context_length=256, verify=False).output


@pytest.mark.parametrize("options", [(), ("--max-new-tokens", "200")])
def test_an_answer_ends_with_the_context_and_that_is_said(endless, options):
    result = succeed("chat", endless, "--prompt", "x" * 100, *options)
    prompt = int(re.search(r"cut off, as the context holds 256 tokens and the prompt has (\d+)", result.stderr)[1])
    assert result.stdout.strip() == "?" * (256 - prompt)


def test_a_prompt_beyond_the_context_is_refused_with_both_lengths(endless):
    assert re.search(r"makes 3\d\d tokens, and the context holds 256", refuse("chat", endless, "--prompt", "x" * 300))


def test_a_long_conversation_drops_its_oldest_turns(endless):
    result = succeed("chat", endless, "--max-new-tokens", "20", typed=("x" * 50 + "\n") * 4)
    assert result.stdout.split() == ["?" * 20] * 4
    assert result.stderr.count("The oldest turn was dropped, as the context holds 256 tokens") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="It needs sh and /dev/full")
@pytest.mark.parametrize(
    ("command", "cause"), [("chat . <&-", "input is closed"), ("inspect . > /dev/full", "No space left")]
)
def test_a_stream_that_cannot_be_used(tiny_export, command, cause):
    line = f"{shlex.quote(sys.executable)} -m gguf2ir {command}"
    done = subprocess.run(["sh", "-c", line], cwd=tiny_export, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert cause in done.stderr
