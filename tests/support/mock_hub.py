"""As much of the Hugging Face Hub as huggingface_hub needs to list and download files, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_token_of_the_mock_hub"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> revision -> path -> bytes
        self.branches = {}  # name -> the revision that it has moved on to
        self.gated = set()
        self.renamed = {}  # old name -> new name
        self.status, self.error_headers = None, {}  # answer everything with these
        self.limited = 0  # so many requests for listings and files meet the rate limit
        self.page_size = 1000  # entries of a listing
        self.drops = 0  # so many downloads break off halfway
        self.requests = []  # (path, User-Agent) of each
        self.after_download = lambda: None
        self.downloads = []  # (path, first byte) of each
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repository, files, revision="main"):
        self.repositories.setdefault(repository, {})[revision] = files

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up as soon as it has a header."""


def _commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()/?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        hub.requests.append((path, self.headers["User-Agent"]))
        if hub.status or not match:
            return self._reply(hub.status or 404, hub.error_headers)
        if hub.limited:
            hub.limited -= 1
            return self._reply(429, {"RateLimit": '"api";r=0;t=55'})
        repository, revision, name = map(unquote, match.groups())
        if repository in hub.renamed:
            return self._reply(307, {"Location": self.path.replace(repository, hub.renamed[repository], 1)})
        if repository not in hub.repositories:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        revisions = hub.repositories[repository]
        revision = hub.branches.get(revision, revision)
        revision = next((known for known in revisions if revision in (known, _commit(known))), None)
        if revision is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = revisions[revision]
        if listing:
            return self._send_listing(path, files)
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        return self._send_file(name, files[name], revision)

    do_HEAD = do_GET  # noqa: N815

    def do_CONNECT(self):
        """As a proxy, it lets nobody through."""
        self._reply(407)

    def _send_listing(self, path, files):
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", ["0"])[0])
        stop = start + self.server.page_size
        entries = [{"type": "file", "path": key, "size": len(data), "oid": "0" * 40} for key, data in files.items()]
        more = {"Link": f'<{self.server.url}{path}?cursor={stop}>; rel="next"'} if stop < len(entries) else {}
        self._reply(200, more, json.dumps(entries[start:stop]).encode())

    def _send_file(self, name, data, revision):
        headers = {"X-Repo-Commit": _commit(revision), "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        first, last = (int(wanted[1]), int(wanted[2] or len(data) - 1)) if wanted else (0, len(data) - 1)
        if wanted:
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        dropped = self.command == "GET" and self.server.drops > 0
        if self.command == "GET":
            self.server.downloads.append((name, first))
            self.server.drops -= dropped
            self.server.after_download()
        self._reply(206 if wanted else 200, headers, data[first : last + 1], dropped)

    def _reply(self, status, headers=None, body=b"", dropped=False):
        self.send_response(status)
        for key, text in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(text))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if dropped else body)

    def log_message(self, *arguments):
        pass
