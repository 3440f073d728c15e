"""Requests that are malformed, unsupported or foreign."""

import base64
import io

import pytest
from PIL import Image

from tests.server.harness import COUNTED, HELLO, TOOLS, running

CHAT = "/v1/chat/completions"


def with_image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def data_url(size, kind="PNG"):
    Image.new("1", size).convert("L" if kind == "EPS" else "1").save(file := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "no message"),
        ({"messages": "Hello"}, "messages: Input should be"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "of f"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2}, "does not support n;"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"logprobs": True}, "logprobs"),
        ({"grammar": "root ::= x"}, "grammar"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"tools": [{"type": "function"}]}, "lacks its function"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "asks for f"),
        ({"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
        (with_image(__file__), "reads no files"),
        (with_image("http://127.0.0.1:0/cat.png"), "fetches nothing"),
        (with_image("data:image/png;base64,A"), "not valid base64"),
        (with_image(data_url((8, 8), "EPS")), "Image 1 is not an image"),
        (with_image(data_url((8000, 8000))), "64,000,000 pixels"),
        (with_image(data_url((8, 8))), "takes text only"),
    ],
)
def test_a_bad_request_gets_its_cause(server, fields, cause):
    reply = server.http.post(CHAT, json={"messages": HELLO} | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"])
@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{}", b"\xff", b"[" * 5000, rb'{"input": "\ud800", "prompt": [999]}'], ids=len
)
def test_a_malformed_body_gets_a_400(server, path, body):
    assert server.http.post(path, content=body).status_code == 400


def test_what_changes_nothing_is_accepted(server):
    harmless = {"n": 1, "logit_bias": {}, "logprobs": False, "stop": None, "user": "me", "model": "/no/such/file"}
    for fields in (harmless, {"top_p": 0}, {"min_p": 1}, {"seed": -5}, {"max_tokens": 10**30}):
        assert (
            server.http.post(CHAT, json={"messages": HELLO} | fields).json()["choices"][0]["message"]["content"]
            == COUNTED
        )


def test_a_token_beyond_the_vocabulary_is_refused(server):
    assert "from 0 to 287" in server.http.post("/v1/completions", json={"prompt": [288]}).text


def test_a_large_body_is_refused_though_it_states_no_length(server):
    reply = server.http.post(CHAT, content=(b" " * 10**6 for _ in range(33)))
    assert (reply.status_code, reply.json()["error"]["message"]) == (413, "A request may have at most 32 MB.")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.example:8000"}, 403),
        ({"origin": "https://page.example", "content-type": "text/plain"}, 403),
        ({"origin": "http://127.0.0.1.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "vscode-webview://1a2b"}, 200),
    ],
)
def test_only_this_machines_names_and_pages_are_served(server, headers, status):
    reply = server.http.post(CHAT, json={"messages": HELLO}, headers=headers)
    assert reply.status_code == status
    assert reply.headers.get("access-control-allow-origin") == (headers.get("origin") if status == 200 else None)


def test_a_key_is_required_in_either_header(scripted):
    with running(scripted, key="s3cret") as server:
        for headers in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": "é".encode()}):
            assert server.http.get("/v1/models", headers=headers).status_code == 401
        assert server.http.get("/health").status_code == 200
        assert (
            server.says() == server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=99).content[0].text
        )
