"""Several clients at once, and clients that leave."""

import json
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from gguf2ir.generation import generator
from gguf2ir.generation.jobs import Accepted, Chat, Finished, Generate
from gguf2ir.server import exchange
from gguf2ir.tokenizer.chat.replies import Text
from tests.server.harness import COUNTED, HELLO, running

MORE = [{"role": "user", "content": "More"}]


@pytest.fixture
def heard(each_server, monkeypatch):
    """All that the model's process says, even of jobs that were cancelled, by their numbers."""
    process, events = each_server.generator._process, {}

    class Listening(dict):
        def get(self, number):
            deliver = super().get(number, id)
            return lambda event: (events.setdefault(number, []).append(event), deliver(event))

        def __delitem__(self, number):
            self.pop(number, None)

    assert eventually(lambda: not process._waiting)  # A new server's warm-up would stay in the table that is put back.
    monkeypatch.setattr(process, "_waiting", Listening())
    return events


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_clients_at_once_each_get_their_own_answer(each_server):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda stop: each_server.says(stop=stop), "23456789"))
    assert answers == [COUNTED.partition(stop)[0] for stop in "23456789"]


def test_a_client_without_streaming_that_leaves_stops_its_work(each_server, heard):
    body = json.dumps({"messages": MORE}).encode()
    with socket.create_connection(("127.0.0.1", int(each_server.url.rpartition(":")[2]))) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        assert eventually(lambda: any(len(events) > 1 for events in list(heard.values())))
        left = max(heard)
    assert eventually(lambda: left not in each_server.generator._process._waiting)
    assert each_server.says(MORE, max_tokens=300) == "?" * 300
    count = len(heard[left])
    assert each_server.says(MORE, max_tokens=300) == "?" * 300
    assert len(heard[left]) == count
    assert len("".join(event.text for event in heard[left] if isinstance(event, Text))) < 1000


def test_a_queued_job_that_is_cancelled_never_starts(each_server, heard):
    if each_server.generator.recipe.is_paged:
        pytest.skip("With batching, no job queues.")
    events = queue.SimpleQueue()
    first, second = (each_server.generator.submit(Generate(Chat(MORE)), deliver) for deliver in (id, events.put))
    assert isinstance(events.get(), Accepted)
    queued = max(heard)
    second()
    first()
    assert each_server.says() == COUNTED
    assert len(heard[queued]) == 1


def test_after_20_streams_close_at_once_the_next_request_is_answered(each_server):
    with ExitStack() as streams:
        client = each_server.openai
        for _ in range(20):
            next(streams.enter_context(client.chat.completions.create(model="any", messages=MORE, stream=True)))
    assert each_server.says() == COUNTED
    assert eventually(lambda: not each_server.generator._process._waiting)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "("}, "used: Regex parsing error"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "knot"}, 'used: Unsupported type "knot"'),
        ({"properties": {"not": {"items": {"multipleOf": 3}}}}, "multipleOf would not be enforced"),
    ],
)
def test_a_bad_schema_harms_no_other_request(server, schema, cause):
    with server.chat(MORE, stream=True, max_tokens=300) as other:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(response_format={"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in other) == "?" * 300


def test_the_queue_is_bounded(server, monkeypatch):
    monkeypatch.setattr(generator, "MOST_JOBS", 0)
    with pytest.raises(openai.RateLimitError, match="waiting already"):
        server.chat()


def test_a_stream_that_waits_is_pinged(server, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)

    def submit_late(job, deliver):
        pool.submit(lambda: (time.sleep(0.3), deliver(Finished("stop", 1, 1))))
        return lambda: None

    monkeypatch.setattr(server.generator, "submit", submit_late)
    with ThreadPoolExecutor(1) as pool:
        for path, ping in (("chat/completions", ": ping"), ("messages", "event: ping"), ("responses", ".in_progress")):
            assert ping in server.http.post(f"/v1/{path}", json={"messages": HELLO, "input": "Hi", "stream": True}).text


def test_a_model_whose_process_dies_fails_its_stream_and_is_loaded_again(scripted):
    with running(scripted) as server:
        model = psutil.Process(server.generator._process._child._process.pid)
        with server.chat(MORE, stream=True) as stream:
            model.kill()
            with pytest.raises(openai.APIError, match="The model's process"):
                list(stream)
        assert server.says() == COUNTED
