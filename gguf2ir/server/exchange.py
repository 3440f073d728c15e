"""A job for as long as its client waits for it."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from gguf2ir.generation.generator import Generator
from gguf2ir.generation.jobs import Accepted, Computed, Event, Failed, Finished, Job, TooLong
from gguf2ir.server.dialect import Dialect
from gguf2ir.server.errors import ApiError
from gguf2ir.tokenizer.chat.replies import Piece

PING_SECONDS = 10  # Coding agents give up on a silent stream.


class Exchange:
    def __init__(self, generator: Generator, job: Job, request: Request) -> None:
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        loop, recipe = asyncio.get_running_loop(), generator.recipe
        may_grow = recipe.max_prompt and recipe.max_prompt < recipe.export.longest_npu_prompt
        self._advice = "; start the server with a higher --max-prompt" if may_grow else ""
        self._cancel = generator.submit(job, lambda event: loop.call_soon_threadsafe(self._events.put_nowait, event))
        self._watcher = asyncio.create_task(self._watch(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel()
        self._watcher.cancel()

    async def computed(self) -> Computed:
        with self:
            event = await self._next()
        assert isinstance(event, Computed)
        return event

    async def whole(self, dialect: Dialect) -> Response:
        with self:
            while not isinstance(event := await self._next(), Finished):
                if isinstance(event, Piece):
                    dialect.add(event)
            # In ASCII, since a model may write half of a surrogate pair into a call.
            return Response(json.dumps(dialect.whole(event)), media_type="application/json")

    async def streamed(self, dialect: Dialect) -> Response:
        """A refusal gets its status, unless the model takes so long to load that the stream has begun."""
        try:
            first = await self._next(PING_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        chunks = self._chunks(dialect, first.prompt_tokens if isinstance(first, Accepted) else 0)
        return StreamingResponse(chunks, media_type="text/event-stream", headers={"cache-control": "no-cache"})

    async def _chunks(self, dialect: Dialect, prompt_tokens: int) -> AsyncIterator[str]:
        with self, suppress(ClientDisconnect):
            yield "".join(dialect.opening(prompt_tokens))
            try:
                while not isinstance(event := await self._next(PING_SECONDS), Finished):
                    yield (
                        "".join(dialect.delta(event, dialect.add(event)))
                        if isinstance(event, Piece)
                        else dialect.ping()
                    )
                yield "".join(dialect.closing(event))
            except ApiError as error:
                yield dialect.failure(error)

    async def _next(self, seconds: float | None = None) -> Event | None:
        """None after so many seconds."""
        try:
            async with asyncio.timeout(seconds):
                event = await self._events.get()
        except TimeoutError:
            return None
        if event is None:
            raise ClientDisconnect
        if isinstance(event, TooLong | Failed):
            raise ApiError.of(event, self._advice)
        return event

    async def _watch(self, request: Request) -> None:
        """The body has been read, so the next message says that the client has left."""
        await request.receive()
        self._cancel()
        self._events.put_nowait(None)
