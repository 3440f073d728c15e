import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest
from markdown_it import MarkdownIt

from tests.server.harness import COUNTED, Server
from tests.support.command import refuse

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"
# A line of input stands for the user's Ctrl-C.
INTERRUPTIBLE = """
import ctypes, importlib, os, signal, sys, threading
from gguf2ir.cli import main

command = importlib.import_module("gguf2ir.cli.serve")

def interrupt():
    sys.stdin.readline()
    if os.name == "nt":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
    else:
        os.killpg(0, signal.SIGINT)

def echo_then_wait(text, err=False, echo=command.echo):
    echo(text, err=err)
    if not err:  # Windows stalls the loading of some libraries while a thread reads the input.
        threading.Thread(target=interrupt, daemon=True).start()

command.echo = echo_then_wait
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits that it is ignored.
main()
"""


def test_it_answers_logs_no_prompt_and_stops_cleanly_on_ctrl_c(scripted):
    apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if os.name == "nt" else {"process_group": 0}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", INTERRUPTIBLE, "serve", scripted, "--port", "0"]
    with subprocess.Popen(command, text=True, **pipes, **apart) as process:
        try:
            server = Server(re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0], None, "none")
            assert server.says([{"role": "user", "content": "Confidential"}]) == COUNTED
            assert server.http.post("/v1/chat/completions", json={"messages": "Confidential"}).status_code == 400
            children = psutil.Process(process.pid).children(recursive=True)
            printed = "".join(process.communicate("\n", timeout=60))
        finally:
            process.kill()
    assert "Confidential" not in printed
    assert "Traceback" not in printed
    assert process.returncode == 0
    assert children
    assert not psutil.wait_procs(children, 10)[1]


@pytest.mark.parametrize(
    ("options", "cause"), [(["--host", "0.0.0.0"], "give an --api-key"), (["--api-key", "two words"], "without spaces")]
)
def test_a_bad_option(scripted, options, cause):
    assert cause in refuse("serve", scripted, *options)


def test_a_busy_port_is_named(scripted):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        assert f"Another program uses port {port}" in refuse("serve", scripted, "--port", port)


def test_the_manuals_example_calls_a_tool(server, monkeypatch, capsys):
    blocks = MarkdownIt().parse(PAGE.read_text("utf-8"))
    program = next(block.content for block in blocks if "tool_calls" in block.content and block.info == "python")
    client = server.openai
    monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: client)
    exec(program, {})
    assert capsys.readouterr().out == "Sun!\n"
