"""A SOCKS5 proxy on the loopback address. Whatever it is asked for, it connects to one port there."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def socks_proxy(target_port):
    """Yields its URL, and a list of the connections that it has passed on."""
    passed = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            client.recv(256)
            client.sendall(b"\x05\x00")
            passed.append(client.recv(256))
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            with socket.create_connection(("127.0.0.1", target_port)) as target, suppress(OSError):
                while data := (ready := select.select([client, target], [], [])[0][0]).recv(2**16):
                    (target if ready is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"socks5://127.0.0.1:{server.server_address[1]}", passed
        finally:
            server.shutdown()
