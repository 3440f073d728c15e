"""`chat` at a terminal, with its keys as a terminal sends them."""

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from gguf2ir.cli import chat

LEFT, CTRL_C, CTRL_D = "\x1b[D", "\x03", "\x04"


@pytest.fixture
def lines_of(monkeypatch):
    monkeypatch.setattr("gguf2ir.cli.editor.create_output", lambda always_prefer_tty: DummyOutput())

    def lines(keys):
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            keyboard.send_text(keys + CTRL_D)
            return list(chat._typed_lines())

    return lines


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        (f"ac{LEFT}b\r", ["abc"]),
        ("\x1b[200~def f():\r    pass\r/exit\x1b[201~\r", ["def f():\n    pass\n/exit"]),
        ("one\x1b\rtwo\rthree\n", ["one\ntwo", "three"]),
        (f"never{CTRL_C}{CTRL_C}sent\r{CTRL_C}", ["sent"]),
        ("/sy\t x\r", ["/system x"]),
    ],
)
def test_keys(lines_of, keys, lines):
    assert lines_of(keys) == lines


def test_ctrl_c_twice_on_an_empty_line_quits(lines_of, capsys):
    with pytest.raises(KeyboardInterrupt):
        lines_of(CTRL_C * 2)
    assert capsys.readouterr().err.count("Ctrl-C again") == 1
