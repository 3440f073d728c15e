"""Models on the Hugging Face Hub. Tokens, the cache, retries and offline mode are huggingface_hub's."""

import errno
import io
import re
import warnings
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    parse_hf_uri,
    parse_ratelimit_headers,
)
from tqdm import tqdm

from gguf2ir.errors import OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source.header import TensorInfo, UnfinishedHeaderError, parse_header
from gguf2ir.source.model import Companion, GgufModel, Provenance, open_gguf
from gguf2ir.source.names import (
    CompanionKind,
    companion_kind,
    companions_of,
    describe_piece,
    group_parts,
    is_gguf_name,
    list_models,
    model_stem,
    only_model,
    part_names,
    with_quantization,
)
from gguf2ir.source.rewrite import write_preview

_STEP = 2**20
_SHA256 = re.compile("[0-9a-f]{64}")
_DEFAULT_QUANTIZATIONS = ("Q4_K_M", "Q8_0")  # llama.cpp's, in its order
_UNREACHABLE = (hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError, httpx2.TransportError)
_BUSY = (407, 429, 500, 502, 503, 504)
# hf_xet raises RuntimeError, and a lack of disk space is a warning that `_download` turns into an error.
_FAILURES = (OSError, ValueError, httpx2.HTTPError, RuntimeError, UserWarning)
_PROXY_KINDS = "its address must start with http://, https://, socks5:// or socks5h://"
_PROXY_ADVICE = "check HTTPS_PROXY and ALL_PROXY, which take a login as http://user:password@host:port"

# The program that uses gguf2ir may have imported huggingface_hub before gguf2ir set the variable of this name.
hub.constants.HF_HUB_DISABLE_TELEMETRY = True


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None = None
    path: str = ""  # a file, a folder, or empty for the whole repository
    quantization: str | None = None

    def spell(self, path: str) -> str:
        """What to type for `path` in this repository."""
        revision = "" if self.revision in (None, "main") else f"@{self.revision}"
        return f"{self.repository}{revision}/{path}".rstrip("/")


def parse_address(text: str, revision: str | None) -> HubAddress:
    location, quantization = text, None
    if "?" not in text and (match := re.fullmatch(r"(.*/[^/]+):([\w.-]+)", text)):
        location, quantization = match.groups()
    if not re.match(r"\w+://|(www\.)?(huggingface|hf)\.co/", location, re.I):
        location = f"hf://{location}"
    try:
        uri = parse_hf_uri(location.rstrip("/"), endpoint=hub.constants.ENDPOINT)
    except ValueError as error:
        raise SourceError(
            f"{text} is neither a local path nor an address on the Hugging Face Hub; download the file and give its "
            "path, or write org/repo/file.gguf."
        ) from error
    if uri.type != "model":
        raise SourceError(f"{text} is in a {uri.type}, not in a model repository; download the file and give its path.")
    if revision and uri.revision not in (None, "main", revision):
        raise OptionError(f"The address names revision {uri.revision}, and --revision names {revision}; keep one.")
    # The "Use this model" panel opens a file's details over the repository's page.
    shown = httpx2.URL(text).params.get("show_file_info", "") if text.startswith("http") else ""
    return HubAddress(uri.id, revision or uri.revision, uri.path_in_repo or shown, quantization)


class _Repository:
    """The first file that is fetched fixes the commit, so an upload meanwhile cannot mix two versions."""

    def __init__(self, text: str, address: HubAddress, reporter: Reporter, preview_folder: Path | None = None) -> None:
        self._text, self._reporter, self._preview_folder = text, reporter, preview_folder
        self.address = self.pinned = address
        self._listings = cache(_list_files)

    def files(self) -> tuple[dict[str, int], bool]:
        """See `_list_files`."""
        return self._listings(self.pinned)

    def fetch(self, name: str) -> Path:
        """With all its parts. Returns the first."""
        parts = part_names(name)
        with _explained(self._text, self.address, name):
            is_preview = is_gguf_name(name) and not all(_is_cached(self.pinned, each) for each in parts)
        first, *_ = (self._fetch_part(part, self._preview_folder if is_preview else None) for part in parts)
        return first

    def _fetch_part(self, name: str, preview_folder: Path | None) -> Path:
        with _explained(self._text, self.address, name):
            if preview_folder:
                _require_client()
                url = hub.hf_hub_url(self.pinned.repository, name, revision=self.pinned.revision)
                metadata = hub.get_hf_file_metadata(url, retry_on_errors=True)
                self.pinned = replace(self.pinned, revision=metadata.commit_hash or self.pinned.revision)
                url = hub.hf_hub_url(self.pinned.repository, name, revision=self.pinned.revision)
                return _download_preview(url, metadata.size or 0, preview_folder, name)
            path = _download(self.pinned, name, self._reporter)
            self.pinned = replace(self.pinned, revision=_snapshot(path, name).name)
            return path


def _snapshot(path: Path, name: str) -> Path:
    """The folder in the cache that holds the file `name`. It is named for its commit."""
    return path.parents[name.count("/")]


def fetch_files(text: str, names: Collection[str]) -> list[Path]:
    """Those of `names` that the repository, or the folder in it, has."""
    repository = _Repository(text, address := parse_address(text, None), Reporter())
    with _explained(text, address):
        files, _ = repository.files()
    folder = PurePosixPath(address.path).parent if address.path in files else PurePosixPath(address.path)
    return [repository.fetch(path) for name in names if (path := str(folder / name)) in files]


def open_hub_model(text: str, revision: str | None, reporter: Reporter, preview_folder: Path | None) -> GgufModel:
    repository = _Repository(text, address := parse_address(text, revision), reporter, preview_folder)
    reporter.progress("Asking the Hub")
    name = address.path
    if not is_gguf_name(name):
        with _explained(text, address):
            files, is_complete = repository.files()
        if not is_complete:
            if not any(map(is_gguf_name, files)):
                raise SourceError(_advice(hub_errors.LocalEntryNotFoundError(text), text, address, ""))
            reporter.notice(
                f"The Hub is out of reach, so only the cached files of {address.repository} were considered.",
                code="hub-unreachable",
            )
        name = _choose_file(address, files, reporter)
    if description := describe_piece(PurePosixPath(name).name):
        raise SourceError(f"{address.spell(name)} is {description}.")
    model = open_gguf(first := repository.fetch(name))
    model.origin = address.spell(name)
    if not preview_folder:
        pinned = repository.pinned
        digest = partial(_known_digest, pinned, _snapshot(first, name).absolute())
        model.provenance = Provenance(tuple(model.files), digest, pinned.revision, pinned.spell(name))
    model.companions = partial(_companions, repository, name)
    return model


@dataclass(frozen=True)
class Found:
    origin: str
    etags: list[str]  # of each part
    download_bytes: int  # 0 if the cache has some version of it

    @property
    def digests(self) -> list[str] | None:
        return self.etags if all(map(_SHA256.fullmatch, self.etags)) else None


def look_up(text: str, revision: str | None) -> Found | None:
    """What the Hub has under this name now. None if it is out of reach or overloaded, for which nothing waits."""
    name = (address := parse_address(text, revision)).path
    with _explained(text, address, name if is_gguf_name(name) else ""):
        try:
            client = _require_client()
            if not is_gguf_name(name):
                # A listing that is refused as too much is retried for minutes.
                listing = f"{hub.constants.ENDPOINT}/api/models/{address.repository}/tree/main"
                timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
                if client.head(listing, headers=build_hf_headers(), timeout=timeout).status_code in _BUSY:
                    return None
                files, is_complete = _list_files(address)
                if not is_complete:
                    return None
                name = _choose_file(address, files, Reporter())
            urls = (hub.hf_hub_url(address.repository, part, revision=address.revision) for part in part_names(name))
            parts = list(map(hub.get_hf_file_metadata, urls))
        except (*_UNREACHABLE, hub_errors.HfHubHTTPError) as error:
            if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code not in _BUSY:
                raise
            return None
    if not all(part.etag for part in parts):  # Something else has answered, such as a hotel's login page.
        return None
    origin = address.spell(part_names(name)[0])
    size = 0 if cached_path(origin) else sum(part.size or 0 for part in parts)
    return Found(origin, [str(part.etag) for part in parts], size)


def cached_path(origin: str) -> Path | None:
    """That of the first part, if the cache has them all."""
    address = parse_address(origin, None)
    look = partial(hub.try_to_load_from_cache, address.repository, revision=address.revision)
    paths = list(map(look, part_names(address.path)))
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None


def _known_digest(address: HubAddress, snapshot: Path, path: Path) -> str | None:
    """A large file's ETag is its SHA-256, and names its blob in the cache. Windows often has no links to blobs."""
    with suppress(*_FAILURES):
        if path.is_symlink():
            etag: str | None = path.readlink().name
        else:
            url = hub.hf_hub_url(address.repository, path.relative_to(snapshot).as_posix(), revision=address.revision)
            etag = hub.get_hf_file_metadata(url).etag
        return etag if _SHA256.fullmatch(etag or "") else None
    return None


def _choose_file(address: HubAddress, files: dict[str, int], reporter: Reporter) -> str:
    """As llama.cpp's `-hf` does, but where that would take whichever file is listed first, the user must choose."""
    place = address.spell(address.path)
    inside = {name: size for name, size in files.items() if PurePosixPath(name).is_relative_to(address.path)}
    models = group_parts(
        {name: size for name, size in inside.items() if is_gguf_name(name) and not companion_kind(name)}
    )
    if not models:
        if drafts := {name: size for name, size in inside.items() if companion_kind(name) == "draft"}:
            raise SourceError(
                f"{list_models(drafts, address.spell)}\nBy their names, the files of {place} are draft heads for "
                "speculative decoding; give the model that they were made for, or one of those above if it is a model."
            )
        raise SourceError(f"{place} holds no GGUF model; look on the Hub for a repository whose name ends in -GGUF.")
    if address.quantization and address.quantization != "latest":
        matching = with_quantization(models, address.quantization)
        if not matching:
            listing = list_models(models, address.spell)
            raise SourceError(f"{listing}\n{place} has no {address.quantization} file; give one of those above.")
        return only_model(matching, f"{place}:{address.quantization}", address.spell)
    usual = next(filter(None, (with_quantization(models, label) for label in _DEFAULT_QUANTIZATIONS)), {})
    if len(models) > 1 and len(usual) == 1:
        (name,) = usual
        reporter.notice(
            f"Of the {len(models)} models in {place}, {name!r} was taken, as llama.cpp would; "
            "for another, add its quantization after a colon.",
            code="file-chosen",
        )
        return name
    return only_model(models, place, address.spell)


def _companions(repository: _Repository, model: str, kind: CompanionKind) -> list[Companion]:
    try:
        files, _ = repository.files()
    except _FAILURES:
        return []
    names = companions_of(model, kind, {name: companion_kind(name) for name in files} | {model: None})
    return [Companion(repository.address.spell(name), files[name], partial(repository.fetch, name)) for name in names]


def _list_files(address: HubAddress) -> tuple[dict[str, int], bool]:
    """Sizes by name, and whether they are the Hub's. If that is out of reach or overloaded, they are the cache's."""
    try:
        # A listing has no timeout, and without a network it is retried for 20 seconds.
        _require_client().head(
            hub.constants.ENDPOINT, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT, follow_redirects=False
        )
        entries = hub.list_repo_tree(address.repository, revision=address.revision, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}, True
    except (*_UNREACHABLE, hub_errors.HfHubHTTPError) as error:
        if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code not in _BUSY:
            raise
        if cached := _cached_files(address):
            return cached, False
        raise


def _cached_files(address: HubAddress) -> dict[str, int]:
    try:
        snapshot = Path(
            hub.snapshot_download(
                address.repository, revision=address.revision, local_files_only=True, allow_patterns=[]
            )
        )
    except hub_errors.LocalEntryNotFoundError:
        return {}
    return {
        path.relative_to(snapshot).as_posix(): path.stat().st_size for path in snapshot.rglob("*") if path.is_file()
    }


def _is_cached(address: HubAddress, name: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(address.repository, name, revision=address.revision), str)


def _download(address: HubAddress, name: str, reporter: Reporter) -> Path:
    class ReportingBar(tqdm):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            if self.total:
                reporter.progress(f"Downloading {PurePosixPath(name).name}", int(self.n), int(self.total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Given this method, a Xet download makes no second bar for the compressed bytes on the wire."""

        set_transfer_postfix_str = update_transfer

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough free disk space")  # It would go on until the disk is full.
        download = partial(hub.hf_hub_download, address.repository, name, revision=address.revision)
        try:
            _require_client()
            return Path(download(tqdm_class=ReportingBar))
        except httpx2.ProxyError:  # For this one failure, huggingface_hub does not look in the cache.
            if not _is_cached(address, name):
                raise
            return Path(download(local_files_only=True))


def _require_client() -> httpx2.Client:
    try:
        return hub.get_session()
    except (ImportError, ValueError) as error:  # Their messages may hold the proxy's password.
        cause = "SOCKS needs `pip install socksio`" if isinstance(error, ImportError) else _PROXY_KINDS
        raise httpx2.ProxyError(cause) from None


def _download_preview(url: str, size: int, folder: Path, name: str) -> Path:
    """Fetch only what a preview needs of `url`, which is the file `name` of its repository."""

    def read_tensor(tensor: TensorInfo) -> bytes:
        with closing(_fetch(url, tensor.offset, tensor.nbytes)) as chunks:
            return next(chunks, b"")[: tensor.nbytes]

    # Of a name that the repository chose, only the part number and the extension go into the path.
    stem = model_stem(name)
    path = folder / f"preview-{zlib.crc32(stem.encode()):x}{name.removeprefix(stem)}"
    write_preview(path, _fetch_header(url, Path(PurePosixPath(name).name), size), size, read_tensor)
    return path


def _fetch_header(url: str, name: Path, size: int) -> bytes:
    """A header does not say how long it is, so read on until it parses."""
    start, next_try = b"", 0
    with closing(_fetch(url, 0, size)) as chunks:
        for chunk in chunks:
            start += chunk
            if len(start) >= next_try:
                with suppress(UnfinishedHeaderError):
                    parse_header(start, name, size)
                    return start
                next_try = len(start) * 3 // 2
    parse_header(start, name)
    return start


def _fetch(url: str, offset: int, size: int) -> Generator[bytes, None, None]:
    if size == 0:
        return
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        hf_raise_for_status(response)
        if offset and response.status_code != 206:
            raise OSError("the server does not send parts of a file")
        yield from response.iter_bytes(_STEP)


@contextmanager
def _explained(text: str, address: HubAddress, file: str = "") -> Iterator[None]:
    """Turn each way in which the Hub can fail into its own advice."""
    try:
        yield
    except _FAILURES as error:
        raise SourceError(_advice(error, text, address, file)) from error


def _advice(error: BaseException, text: str, address: HubAddress, file: str) -> str:
    repository = address.repository
    page = f"{hub.constants.ENDPOINT}/{repository}"
    if isinstance(error.__cause__, hub_errors.HfHubHTTPError) and isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__  # The Hub did answer, and the cache was only the last resort.
    match error:
        case hub_errors.GatedRepoError() if error.response.status_code == 403:
            return f"{repository} is gated, and your account or token has no access to it yet; ask for that at {page}."
        case hub_errors.GatedRepoError():
            return f"{repository} is gated; accept its terms at {page}, then log in with `hf auth login`."
        case hub_errors.RepositoryNotFoundError():
            return (
                f"There is no local path {text}, and no repository {repository} on the Hub; check the spelling, "
                "or log in with `hf auth login` if it is private."
            )
        case hub_errors.RevisionNotFoundError():
            return f"{repository} has no revision {address.revision}; give one of its branches, tags or commits."
        case hub_errors.RemoteEntryNotFoundError():
            return f"{repository} has no file {file}; give just {repository} to see the models that it has."
        case hub_errors.DisabledRepoError():
            return f"The Hub has disabled {repository}; look for the model in another repository."
        case hub_errors.EgressLimitError():
            return (
                f"Your allowance for downloads from the Hub is used up; see your account at {hub.constants.ENDPOINT}."
            )
        case hub_errors.HfHubHTTPError() if error.response.status_code == 429:
            limit = parse_ratelimit_headers(error.response.headers)
            wait = f"{limit.reset_in_seconds} seconds" if limit else "a few minutes"
            return f"The Hub's rate limit is reached; try again in {wait}, or log in with `hf auth login` to raise it."
        case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return (
                f"There is no local path {text}, and the Hub denies access to {repository}; check the spelling, "
                "or check your token with `hf auth whoami`."
            )
        case httpx2.ProxyError():
            return f"The proxy does not lead to the Hub ({error}); {_PROXY_ADVICE}."
        case hub_errors.HfHubHTTPError() if error.response.status_code == 407:
            return f"The proxy asks for a login; {_PROXY_ADVICE}."
        case hub_errors.HfHubHTTPError():
            return f"The Hub answered with status {error.response.status_code} for {repository}; try again later."
        case OSError(errno=errno.ENOSPC) | UserWarning():
            return f"The disk of the Hub's cache, {hub.constants.HF_HUB_CACHE}, is too full; make room, or set HF_HOME."
        case httpx2.RemoteProtocolError() | httpx2.ReadError() | httpx2.ReadTimeout() if file:
            return f"The download of {address.spell(file)} broke off; check your connection, and try again."
    if not isinstance(error, _UNREACHABLE):
        cause = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
        remedy = ", or set HF_HUB_DISABLE_XET=1 to download over plain HTTP" if isinstance(error, RuntimeError) else ""
        return f"Cannot download {address.spell(file)} ({cause}); try again{remedy}."
    if hub.is_offline_mode():
        return f"{text} is neither a local path nor in the Hub's cache, and offline mode is on; unset HF_HUB_OFFLINE."
    return f"{text} is not a local path, and the Hub cannot be reached; check your connection and proxy settings."
