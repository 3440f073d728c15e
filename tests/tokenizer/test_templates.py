import ctypes
import json
import os

import psutil
import pytest
from transformers import AutoTokenizer

import gguf2ir
from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat import sandbox
from tests.tokenizer.vocabularies import BOS, NORMAL, bpe

CHAT = [{"role": "user", "content": "Hi"}]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NOT_IN_WINE = pytest.mark.skipif(
    os.name == "nt" and hasattr(ctypes.windll.ntdll, "wine_get_version"),
    reason="When a stack overflows, Wine ends only the thread, and the check waits until its time is up.",
)


@pytest.fixture(scope="module")
def with_template(oracle, export):
    def run(template, named=None, options=None, **settings):
        keys = {f"tokenizer.chat_template.{name}": text for name, text in (named or {}).items()}
        return export(oracle(bpe(), **{"tokenizer.chat_template": template}, **keys, **settings), **(options or {}))

    return run


def prompt(exported, messages=CHAT):
    """What GenAI and transformers agree on."""
    text = exported.genai.apply_chat_template(messages, True)
    assert AutoTokenizer.from_pretrained(exported.folder).apply_chat_template(messages, tokenize=False) == text
    return text


def test_a_template_that_works_keeps_its_text_and_can_be_edited_and_passed_again(with_template):
    path = with_template(PLAIN + "\n").folder / "chat_template.jinja"
    assert path.read_text().endswith(PLAIN + "\n")
    again = with_template(None, options={"chat_template": path})
    assert (again.folder / path.name).read_text() == path.read_text().rstrip()


def test_a_template_that_genai_rejects_is_rewritten(with_template):
    source = "{% if mood is undefined %}{{ 'a-b'|replace('-', ' ') }}{% endif %}" + PLAIN
    exported = with_template(source)
    assert (exported.notices, exported.report["chat_templates"]) == ([], {"default": "rewritten"})
    assert prompt(exported) == "a b[user]Hi"
    assert (exported.folder / "chat_template.original.jinja").read_text() == source


def test_a_rejected_construct_is_rewritten_where_no_sample_reaches_it(with_template):
    exported = with_template("{% if rare %}{{ rare|sort|join }}{% endif %}" + PLAIN)
    assert exported.genai.apply_chat_template(CHAT, True, extra_context={"rare": [2, 1]}) == "12[user]Hi"


def test_tool_calls_in_a_form_that_minja_does_not_recognise_reach_the_template(with_template):
    exported = with_template(
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% for k, v in call.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}{% endfor %}{% endfor %}"
    )
    call = {"type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "!"}]
    assert (exported.notices, prompt(exported, CHAT + turns)) == ([], "Hi<city>Oslo!")


@pytest.mark.parametrize(
    ("source", "features"),
    [
        ("{% if enable_thinking %}{{ 'a b'|wordcount }}{% endif %}" + PLAIN, "with thinking on "),
        ("{% with x = 1 %}{% endwith %}" + PLAIN, "with a plain chat "),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_name(source, features, with_template):
    with pytest.raises(gguf2ir.UnsupportedModelError, match=f"{features}.*--chat-template"):
        with_template(source)


def test_a_template_that_is_wrong_only_with_tools_raises_on_them(with_template):
    exported = with_template("{% if tools %}{{ tools|tojson(ensure_ascii=true) }}{% endif %}" + PLAIN)
    assert prompt(exported) == "[user]Hi"
    assert "raises an error on tools" in exported.notices[0]
    with pytest.raises(RuntimeError, match="cannot use tools"):
        exported.genai.apply_chat_template(CHAT, True, tools=[{"type": "function"}])


def test_a_template_of_ollamas_that_has_no_equivalent_must_be_replaced(with_template, tmp_path):
    options = {"chat": ChatSettings("Be brief.", has_template=True, has_tools=True)}
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"none of llama\.cpp's formats.*--chat-template"):
        with_template(None, options=dict(options))
    (tmp_path / "mine.jinja").write_text(PLAIN)
    exported = with_template(None, options=options | {"chat_template": tmp_path / "mine.jinja"})
    assert (exported.notices, prompt(exported)) == ([], "[system]Be brief.[user]Hi")


def test_a_template_that_refuses_a_system_prompt_is_sound(with_template):
    assert with_template("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN).notices == []


def test_a_template_that_needs_more_than_a_chat_is_kept_with_a_notice(with_template):
    exported = with_template("{{ raise_exception('Name a language') if not language }}" + PLAIN)
    assert "Name a language" in exported.notices[0]
    assert exported.genai.apply_chat_template(CHAT, True, extra_context={"language": "de"}) == "[user]Hi"


@pytest.mark.parametrize(
    ("start", "add_bos", "counts"),
    [
        ("", True, (1, 1)),
        ("", False, (0, 0)),
        ("{{ bos_token }}", True, (1, 1)),
        ("{{ bos_token }}", False, (1, 1)),
        ("<s>", True, (1, 1)),
        ("{{ bos_token if messages|length > 1 }}", True, (1, 1)),
        ("{{ bos_token if messages|length > 1 }}", False, (0, 1)),
        ("\n{{ bos_token }}", True, (2, 2)),
    ],
)
def test_a_prompt_has_the_bos_tokens_of_llama_cpp(start, add_bos, counts, with_template):
    """llama.cpp drops a BOS that starts the text if it is going to add one."""
    exported = with_template(start + PLAIN, add_bos_token=add_bos)
    rows = exported.encode([prompt(exported), prompt(exported, CHAT * 2)], add_special_tokens=False)
    assert (exported.notices, tuple(row.count(BOS) for row in rows)) == ([], counts)
    assert not add_bos or rows[0][0] == BOS


def test_a_bos_token_that_is_typed_as_an_ordinary_one_still_starts_the_prompt(with_template):
    types = bpe()["token_type"].copy()
    types[BOS] = NORMAL
    exported = with_template(PLAIN, add_bos_token=True, token_type=types)
    assert exported.encode([prompt(exported)], add_special_tokens=False) == exported.llama.encode(["[user]Hi"], True)
    with pytest.raises(gguf2ir.SourceError, match="ordinary token ',' as BOS"):
        with_template(PLAIN, add_bos_token=True, bos_token_id=bpe()["tokens"].index(","))


def test_genai_takes_the_tool_use_template_when_there_are_tools(with_template):
    exported = with_template(PLAIN + "\n", {"tool_use": "{{ tools[0].function.name }}" + PLAIN + "!\n"})
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert (prompt(exported), exported.genai.apply_chat_template(CHAT, True, tools=tools)) == ("[user]Hi", "f[user]Hi!")


def test_named_templates_are_kept_inside_the_folder(with_template):
    exported = with_template(PLAIN, {"tool_use": "{{ tools|length }}" + PLAIN, "../../rag": "?" + PLAIN})
    tokenizer = AutoTokenizer.from_pretrained(exported.folder)
    assert tokenizer.chat_template.keys() == {"default", "tool_use", "______rag"}
    assert tokenizer.apply_chat_template(CHAT, tools=[{"type": "function"}], tokenize=False) == "1[user]Hi"
    assert prompt(exported) == "[user]Hi"


def test_tool_use_stands_in_for_a_missing_default(with_template):
    assert prompt(with_template(None, {"tool_use": PLAIN})) == "[user]Hi"


def test_a_missing_template_gives_a_notice(oracle, tmp_path):
    result = gguf2ir.export(oracle(bpe()).path, tmp_path / "out", tokenizer_only=True)
    assert ["has no chat template" in notice for notice in result.notices] == [True]
    assert not (result.output / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.jinja", "\ufeff{% if true %}\r\né{% endif %}" + PLAIN + "\r\n \r\n\r\n"),
        ("tokenizer_config.JSON", json.dumps({"chat_template": "é" + PLAIN})),
        pytest.param("long.json", json.dumps({"n": 7, "chat_template": "é" + PLAIN}).replace("7", "7" * 5000), id="n"),
        ("named.json", json.dumps({"chat_template": [{"name": "default", "template": "é" + PLAIN}]})),
    ],
)
def test_a_file_replaces_the_template(name, content, with_template, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert prompt(with_template("chatml", options={"chat_template": tmp_path / name})) == "é[user]Hi"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("ollama.txt", b"{{ .Prompt }}", "line 1"),
        ("empty.jinja", b"", "fixed text"),
        ("wide.jinja", PLAIN.encode("utf-16"), "not UTF-8"),
        pytest.param("deep.json", b"[" * 100_000, "nested too deeply", id="deep"),
        ("config.json", b"{}", "chat_template"),
        ("comma.json", b'{"chat_template": "",}', "line 1 column"),
        ("blank.jinja", b"{{ messages[0].content }}\r\n\r\n", "ends with a blank line"),
    ],
)
def test_a_file_that_is_no_template_is_refused(name, content, cause, with_template, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gguf2ir.OptionError, match=f"{name}.*{cause}"):
        with_template(PLAIN, options={"chat_template": tmp_path / name})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% set x = messages|string * 9999999 %}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "steps"),
        ("{% set x = namespace(s='x') %}{% for _ in range(30) %}{% set x.s = x.s + x.s %}{% endfor %}", "400 MiB"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "calls itself"),
        ("{% macro m() %}{{ n() }}{% endmacro %}{% macro n() %}{{ m() }}{% endmacro %}{{ m() if tools }}", "itself"),
        pytest.param(
            "{% macro m() %}{{ m() }}{% endmacro %}{{ m() if missing is none }}", "crashes", marks=NOT_IN_WINE
        ),
        ("{% for %}", "line 1"),
        pytest.param("{{ " + "[" * 5000 + "]" * 5000 + " }}", "nested too deeply", id="deep"),
        pytest.param("{{ " + "7" * 5000 + " }}", "5000 digits", id="long"),
        ("{{ '\\ud800' if x is undefined }}", "causes"),
    ],
)
def test_a_template_that_runs_away_or_is_broken_is_refused(source, cause, with_template, monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 400 * 2**20)
    with pytest.raises(gguf2ir.UnsupportedModelError, match=f"{cause}.*--chat-template"):
        with_template(source + PLAIN)


def test_a_template_is_kept_whatever_processor_time_the_system_reports(with_template, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (1e9, 1e9))
    assert with_template(PLAIN).report["chat_templates"] == {"default": "rewritten"}


def test_a_template_is_kept_however_much_memory_the_libraries_take(with_template, monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 60 * 2**20)
    assert with_template(PLAIN).report["chat_templates"] == {"default": "rewritten"}


def leave_at_once(*_):
    os._exit(1)


@pytest.mark.parametrize(("name", "value"), [("WAIT_POLLS", -1), ("_check", leave_at_once)])
def test_a_check_that_the_machine_cuts_short_stops_the_export(name, value, with_template, monkeypatch):
    monkeypatch.setattr(sandbox, name, value)
    with pytest.raises(gguf2ir.Gguf2irError, match=r"did not finish.*try again"):
        with_template(PLAIN)


def test_a_template_cannot_reach_python(with_template, tmp_path):
    target = (tmp_path / "reached").as_posix()
    exported = with_template(f"{{{{ raise_exception.__globals__.__builtins__.open('{target}', 'w') }}}}" + PLAIN)
    assert "unsafe" in exported.notices[0]
    assert not (tmp_path / "reached").exists()
