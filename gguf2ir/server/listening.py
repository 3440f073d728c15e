"""The socket, and the server's life."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from gguf2ir.errors import OptionError
from gguf2ir.generation.generator import Generator
from gguf2ir.server.app import application
from gguf2ir.server.guard import is_loopback


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """On Windows, `create_server` leaves out SO_REUSEADDR, which would let two servers share the port."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not key and not is_loopback(str(address[0])):
            raise OptionError(f"Anyone who can reach {host} could use the model", "give an --api-key")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OptionError(f"Another program uses port {port}", "stop it, or give another --port") from error
        raise OptionError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def serving(listener: socket.socket, generator: Generator, name: str, key: str | None) -> Iterator[threading.Thread]:
    """On a thread of its own, so that signals stay the caller's. At the end, open requests get an error."""
    app = application(generator, name, key, is_loopback(listener.getsockname()[0]))
    settings = uvicorn.Config(
        app, log_config=None, log_level="error", access_log=False, lifespan="off", ws="none", proxy_headers=False,
        timeout_graceful_shutdown=2,
    )  # fmt: skip
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        generator.close()
        thread.join()
