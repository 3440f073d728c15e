"""The source of llama-cpp-python.

pip is not asked for it, because pip unpacks all of it, and some of its paths are too long for Windows.
"""

import ast
import base64
import hashlib
import html
import io
import re
import ssl
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

VERSION = "0.3.38"
ARCHIVE = f"llama_cpp_python-{VERSION}.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
LLAMA_CPP = "vendor/llama.cpp"
_NEEDED = (
    *("PKG-INFO", "LICENSE.md", "llama_cpp/"),
    *(f"{LLAMA_CPP}/{part}" for part in ("CMakeLists.txt", "LICENSE", "cmake/", "common/win-app.manifest")),
    *(f"{LLAMA_CPP}/{part}/" for part in ("ggml", "include", "src", "tools/mtmd", "vendor")),
)


def download(python: Path, version: str = VERSION) -> bytes:
    """The archive, from the index that this interpreter's pip uses."""
    archive = f"llama_cpp_python-{version}.tar.gz"
    settings = _pip_settings(python)
    index = urlsplit(settings.get("index-url", "https://pypi.org/simple"))
    host = index.netloc.rpartition("@")[2]
    page = index._replace(netloc=host).geturl().rstrip("/") + "/llama-cpp-python/"

    def read(url: str) -> bytes:
        request = urllib.request.Request(url)
        if index.username and urlsplit(url).netloc == host:
            login = unquote(f"{index.username}:{index.password or ''}")
            request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
        trusted = ssl.create_default_context(cafile=settings.get("cert"))
        with urllib.request.urlopen(request, timeout=180, context=trusted) as response:
            return response.read()

    try:
        link = re.search(f"href=[\"']([^\"']*{re.escape(archive)}[^\"']*)", read(page).decode())
        if not link:
            sys.exit(f"{page} does not list {archive}; set PIP_INDEX_URL to an index that does.")
        return read(urljoin(page, html.unescape(link[1])))
    except OSError as error:
        sys.exit(f"Cannot download {archive} from {page} ({error}); check the network and pip's index, and try again.")


def unpack(archive: bytes, folder: Path) -> None:
    """Only the parts that the wheel is made from."""
    if hashlib.sha256(archive).hexdigest() != SHA256:
        sys.exit(f"The download of {ARCHIVE} is damaged, or is not the published file; try again.")
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = member.name.partition("/")[2]
            if name.startswith(_NEEDED) and (content := members.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def _pip_settings(python: Path) -> dict[str, str]:
    listed = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, text=True, check=True).stdout
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")  # Each overrides the one before.
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listed, re.MULTILINE)
    }
