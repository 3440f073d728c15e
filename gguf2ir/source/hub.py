"""Models on the Hugging Face Hub. Tokens, the cache, retries and offline mode are huggingface_hub's."""

import errno
import io
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_hf_uri
from tqdm import tqdm

from gguf2ir.errors import OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source.header import TensorInfo, UnfinishedHeaderError, parse_header
from gguf2ir.source.model import GgufModel, open_gguf
from gguf2ir.source.names import group_parts, list_models, model_stem, only_model, part_names, with_quantization
from gguf2ir.source.rewrite import write_preview

_STEP = 2**20
_QUANTIZATION_LABEL = re.compile(r"(?<![a-z0-9])([it]?q\d|b?f16|f32|[a-z]*fp\d)")
_UNREACHABLE = (hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError, httpx2.TransportError)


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


def open_hub_model(text: str, revision: str | None, reporter: Reporter, preview_folder: Path | None) -> GgufModel:
    address = parse_address(text, revision)
    reporter.progress("Asking the Hub")
    with _explained(text, address):
        name = address.path if address.path.lower().endswith(".gguf") else _choose_file(address, reporter)
    paths = []
    for part in part_names(name):
        with _explained(text, address, part):
            if preview_folder and not all(_is_cached(address, each) for each in part_names(name)):
                url = hub.hf_hub_url(address.repository, part, revision=address.revision)
                paths.append(_download_preview(url, preview_folder, part))
            else:
                paths.append(_download(address, part, reporter))
    model = open_gguf(paths[0])
    model.origin = address.spell(name)
    return model


def _choose_file(address: HubAddress, reporter: Reporter) -> str:
    files = _list_files(address, reporter)
    place = address.spell(address.path)
    models = group_parts(
        {
            name: size
            for name, size in files.items()
            if PurePosixPath(name).is_relative_to(address.path) and _is_named_like_a_model(name)
        }
    )
    if not models:
        raise SourceError(f"{place} holds no GGUF model; look on the Hub for a repository whose name ends in -GGUF.")
    if address.quantization and address.quantization != "latest":
        matching = with_quantization(models, address.quantization)
        if not matching:
            listing = list_models(models, address.spell)
            raise SourceError(f"{listing}\n{place} has no {address.quantization} file; give one of those above.")
        models, place = matching, f"{place}:{address.quantization}"
    return only_model(models, place, address.spell)


def _is_named_like_a_model(path: str) -> bool:
    """The Hub lists only names. `model-imatrix.gguf` is an importance matrix; `model-Q4_0-imatrix.gguf` is not."""
    name = PurePosixPath(path).name.lower()
    is_imatrix = "imatrix" in name and (".imatrix." in name or not _QUANTIZATION_LABEL.search(name))
    return name.endswith(".gguf") and "mmproj" not in name and not is_imatrix


def _list_files(address: HubAddress, reporter: Reporter) -> dict[str, int]:
    try:
        entries = hub.list_repo_tree(address.repository, revision=address.revision, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
    except _UNREACHABLE:
        snapshot = Path(
            hub.snapshot_download(
                address.repository, revision=address.revision, local_files_only=True, allow_patterns=[]
            )
        )
        reporter.notice(f"The Hub is out of reach, so only the cached files of {address.repository} were considered.")
        cached = [path for path in snapshot.rglob("*") if path.suffix.lower() == ".gguf" and path.is_file()]
        if not cached:
            raise
        return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in cached}


def _is_cached(address: HubAddress, name: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(address.repository, name, revision=address.revision), str)


def _download(address: HubAddress, name: str, reporter: Reporter) -> Path:
    class ReportingBar(tqdm):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            if self.total and not self.pos:  # a second bar, below this one, counts the bytes on the wire
                reporter.progress(f"Downloading {PurePosixPath(name).name}", int(self.n), int(self.total))

    return Path(hub.hf_hub_download(address.repository, name, revision=address.revision, tqdm_class=ReportingBar))


def _download_preview(url: str, folder: Path, name: str) -> Path:
    """Fetch only what a preview needs of `url`, which is the file `name` of its repository."""

    def read_tensor(tensor: TensorInfo) -> bytes:
        with closing(_fetch(url, tensor.offset, tensor.nbytes)) as chunks:
            return next(chunks, b"")[: tensor.nbytes]

    size = hub.get_hf_file_metadata(url).size or 0
    # Of a name that the repository chose, only the part number and the extension go into the path.
    path = folder / f"preview{name.removeprefix(model_stem(name))}"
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
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        hf_raise_for_status(response)
        if offset and response.status_code != 206:
            raise OSError("the server does not send parts of a file")
        yield from response.iter_bytes(_STEP)


@contextmanager
def _explained(text: str, address: HubAddress, file: str = "") -> Iterator[None]:
    """Turn each way in which the Hub can fail into its own advice."""
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise SourceError(_advice(error, text, address, file)) from error


def _advice(error: BaseException, text: str, address: HubAddress, file: str) -> str:
    repository = address.repository
    page = f"{hub.constants.ENDPOINT}/{repository}"
    if isinstance(error.__cause__, hub_errors.HfHubHTTPError) and isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__  # The Hub did answer, and the cache was only the last resort.
    match error:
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
        case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return (
                f"There is no local path {text}, and the Hub denies access to {repository}; check the spelling, "
                "or check your token with `hf auth whoami`."
            )
        case hub_errors.HfHubHTTPError():
            return f"The Hub answered with status {error.response.status_code} for {repository}; try again later."
        case OSError(errno=errno.ENOSPC):
            return f"The disk of the Hub's cache, {hub.constants.HF_HUB_CACHE}, is full; make room, or set HF_HOME."
    if not isinstance(error, _UNREACHABLE):
        return f"Cannot download {address.spell(file)} ({' '.join(str(error).split()).rstrip('.')})."
    if hub.is_offline_mode():
        return f"{text} is neither a local path nor in the Hub's cache, and offline mode is on; unset HF_HUB_OFFLINE."
    return f"{text} is not a local path, and the Hub cannot be reached; check your connection and proxy settings."
