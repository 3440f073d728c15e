"""A request that fails, in the words of each API."""

from dataclasses import dataclass
from typing import Self

from starlette.responses import JSONResponse

from gguf2ir.generation.jobs import Failed, Json, TooLong

_STATUSES = {"request": 400, "load": 429, "model": 500}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "api_error"}


@dataclass
class ApiError(Exception):
    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, event: TooLong | Failed, advice: str) -> Self:
        """`advice` says how to make room for a longer prompt."""
        if isinstance(event, Failed):
            return cls(f"{event.cause[0].upper()}{event.cause[1:]}.", _STATUSES[event.blame])
        tokens = "with its images, the tokens" if event.tokens is None else f"{event.tokens} tokens"
        # Claude Code looks for these words, and the others for the code.
        return cls(f"prompt is too long: {tokens} > {event.limit} maximum{advice}", code="context_length_exceeded")

    @property
    def body(self) -> Json:
        """Both APIs' clients read this."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)
