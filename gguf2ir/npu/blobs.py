"""Compiled models in an export's folder, and what each was compiled from and for.

A blob holds no weights, only their places in the .bin file, so with any other model it would be silently wrong.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gguf2ir.errors import OutputError
from gguf2ir.folder.manifest import MANIFEST_NAME, MODEL_NAME
from gguf2ir.npu.platforms import describe_platform
from gguf2ir.npu.properties import Properties

_KEY = "compiled"


@dataclass(frozen=True)
class Blob:
    platform: str
    max_prompt: int
    openvino: str  # the build, as OpenVINO imports only its own blobs
    model_digest: str
    digest: str

    @property
    def name(self) -> str:
        return f"npu-{self.platform}-{self.max_prompt}.blob"

    def properties(self, folder: Path) -> Properties:
        """For `LLMPipeline`."""
        return {"BLOB_PATH": (folder / self.name).as_posix(), "WEIGHTS_PATH": _weights(folder).as_posix()}

    def objection(self, folder: Path, platform: str | None, openvino: str, model_digest: str) -> str | None:
        """Why it must not be loaded here."""
        if self.platform != platform:
            return f"it is for platform {describe_platform(self.platform)}"
        if self.openvino != openvino:
            return f"it was compiled with OpenVINO {self.openvino}"
        if self.model_digest != model_digest:
            return "the model has changed since it was compiled"
        if not (folder / self.name).is_file() or digest_of(folder / self.name) != self.digest:
            return "it is missing or damaged"
        return None


def listed_in(manifest: Mapping[str, Any]) -> list[Blob]:
    try:
        return [Blob(*(entry[field.name] for field in fields(Blob))) for entry in manifest.get(_KEY, [])]
    except (KeyError, TypeError) as error:
        raise OutputError(f"{MANIFEST_NAME} is damaged under {_KEY!r}; remove that key, and compile again.") from error


def with_blob(manifest: Mapping[str, Any], blob: Blob) -> dict[str, Any]:
    """It joins the export's own files, so an export that replaces the model removes it."""
    blobs = [other for other in listed_in(manifest) if other.name != blob.name] + [blob]
    return {**manifest, "files": sorted({*manifest["files"], blob.name}), _KEY: list(map(asdict, blobs))}


def model_digest(folder: Path) -> str:
    return hashlib.sha256((digest_of(folder / MODEL_NAME) + digest_of(_weights(folder))).encode()).hexdigest()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights(folder: Path) -> Path:
    return (folder / MODEL_NAME).with_suffix(".bin")
