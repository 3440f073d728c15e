"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gguf2ir.generation.generator import Generator
from gguf2ir.generation.jobs import Count, Generate, Json
from gguf2ir.results import Task
from gguf2ir.server.completions import ChatCompletions, Completions
from gguf2ir.server.dialect import Dialect
from gguf2ir.server.errors import ApiError
from gguf2ir.server.exchange import Exchange
from gguf2ir.server.fields import Shape
from gguf2ir.server.guard import ORIGINS, Guard
from gguf2ir.server.messages import Messages
from gguf2ir.server.responses import Responses
from gguf2ir.server.scores import Embeddings, Rerank

MOST_BODY_BYTES = 32_000_000
_Shape = TypeVar("_Shape", bound=Shape)
_PATHS = {"text-generation": "/v1/chat/completions", "embedding": "/v1/embeddings", "rerank": "/v1/rerank"}


def application(generator: Generator, name: str, key: str | None, is_local: bool) -> Starlette:
    """It has one model, so a request's `model` is not read."""
    served = _Served(generator, name)
    posts: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/v1/chat/completions": partial(served.generate, ChatCompletions),
        "/v1/completions": partial(served.generate, Completions),
        "/v1/responses": partial(served.generate, Responses),
        "/v1/messages": partial(served.generate, Messages),
        "/v1/messages/count_tokens": served.count,
        "/v1/embeddings": partial(served.score, Embeddings, "embedding"),
        "/v1/rerank": partial(served.score, Rerank, "rerank"),
    }
    gets = {"/health": served.health, "/v1/models": served.models, "/v1/models/{name:path}": served.model}
    return Starlette(
        routes=[
            *(Route(path, handler, methods=["POST"]) for path, handler in posts.items()),
            *(Route(path, handler) for path, handler in gets.items()),
        ],
        middleware=[
            Middleware(Guard, key, is_local),
            Middleware(CORSMiddleware, allow_origin_regex=ORIGINS, allow_methods=["*"], allow_headers=["*"]),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _explain),
    )


class _Served:
    def __init__(self, generator: Generator, name: str) -> None:
        self._generator, self._export, self._name = generator, generator.recipe.export, name
        self._card: Json = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "gguf2ir"}
        self._card["max_model_len"] = generator.recipe.max_total

    async def health(self, request: Request) -> Response:
        if not self._generator.loaded.done():
            raise ApiError("The model is loading.", 503)
        return JSONResponse({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card)

    async def generate(self, kind: type[Dialect], request: Request) -> Response:
        dialect, job = await self._translated(kind, request)
        exchange = Exchange(self._generator, job, request)
        return await (exchange.streamed if dialect.request.stream else exchange.whole)(dialect)

    async def count(self, request: Request) -> Response:
        _, job = await self._translated(Messages, request)
        counted = await Exchange(self._generator, Count(job.prompt), request).computed()
        return JSONResponse({"input_tokens": counted.prompt_tokens})

    async def score(self, shape: type[Embeddings | Rerank], task: Task, request: Request) -> Response:
        given = await self._read(shape, task, request)
        result = await Exchange(self._generator, given.job, request).computed()
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens)
        return JSONResponse({"object": "list", "model": self._name, **given.answer(result), "usage": usage})

    async def _translated(self, kind: type[Dialect], request: Request) -> tuple[Dialect, Generate]:
        dialect = kind(await self._read(kind.shape, "text-generation", request), self._name)
        return dialect, await run_in_threadpool(dialect.job, self._export.generation)  # It may decode images.

    async def _read(self, shape: type[_Shape], task: Task, request: Request) -> _Shape:
        if self._export.task != task:
            raise ApiError(f"This model is for {_PATHS[self._export.task]}, and not for {request.url.path}.")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise ApiError(f"A request may have at most {MOST_BODY_BYTES // 10**6} MB.", 413)
        try:
            return shape.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise ApiError(f"{place or 'The request'}: {first['msg']}.", param=place or None) from None


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}. The API is at /v1.", error.status_code)
    return error.response if isinstance(error, ApiError) else Response(status_code=499)  # Nobody reads that.
