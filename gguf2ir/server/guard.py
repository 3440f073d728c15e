"""Who may ask. A web page that the user visits can reach a loopback port, so that alone closes nothing."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gguf2ir.server.errors import ApiError

_THIS_MACHINE = r"(localhost|127\.\d+\.\d+\.\d+|\[::1\]|[\w-]+\.localhost)"
# Pages that this machine serves, and desktop programs.
ORIGINS = rf"https?://{_THIS_MACHINE}(:\d+)?|(vscode-webview|vscode-file|app|tauri)://[^/]*"
# No public name server can answer for .internal, which is how Docker and Podman name their host.
_HOSTS = rf"({_THIS_MACHINE}|host\.(docker|containers)\.internal)(:\d+)?"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


class Guard:
    """On another address, where there always is a key, the machine may go by any name."""

    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._objection(scope) if scope["type"] == "http" else None
        await (error.response if error else self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self._is_local and not re.fullmatch(_HOSTS, headers.get("host", ""), re.IGNORECASE):
            return ApiError("The Host header names another machine; use 127.0.0.1 or localhost.", 403)
        if not all(re.fullmatch(ORIGINS, origin) for origin in headers.getlist("origin")):
            return ApiError("Web pages from other machines may not use this server.", 403)
        if self._key is None or scope["path"] == "/health" or scope["method"] == "OPTIONS":
            return None
        given = (headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", ""))
        if any(secrets.compare_digest(each.encode("latin-1"), self._key.encode()) for each in given):
            return None
        return ApiError("The API key is missing or wrong.", 401, code="invalid_api_key")
