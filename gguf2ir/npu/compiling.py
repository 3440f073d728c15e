"""`compile`: run the NPU's compiler ahead of the first load, and record what each blob was compiled from and for.

A blob holds no weights, only their places in the .bin file, so with any other model it would be silently wrong.
"""

import hashlib
import io
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gguf2ir import late
from gguf2ir.errors import InstallationError, OptionError, OutputError
from gguf2ir.folder.held_files import replace_patiently
from gguf2ir.folder.manifest import LANGUAGE_MODEL_NAME, MANIFEST_NAME, MODEL_NAME, read_manifest, write_json
from gguf2ir.folder.staging import staging_for
from gguf2ir.npu import prompts
from gguf2ir.npu import properties as npu
from gguf2ir.npu.properties import Properties, describe_platform
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Compilation
from gguf2ir.system import worker
from gguf2ir.system.arguments import PathLike, user_path
from gguf2ir.system.digests import digest_of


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


def compile(
    folder: PathLike,
    *,
    platform: str | None = None,
    max_prompt: int | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Compilation:
    """Compile the export in `folder` for an NPU, and keep the result in that folder.

    The arguments are the options of `gguf2ir compile`. A failure raises a subclass of `Gguf2irError`.
    """
    path, start = user_path(folder), time.monotonic()
    wanted = None if platform is None else npu.parse_platform(str(platform))
    limit = _checked_limit(path, read_manifest(path), max_prompt)
    target, choices = _compiler_for(wanted)
    # The lock keeps an export from replacing the model meanwhile.
    with staging_for(path, overwrite=True) as staging:
        manifest: Mapping[str, Any] = read_manifest(path)
        unfinished = staging.scratch / "model.blob"
        properties = npu.pipeline(limit, npu.response_room(manifest)) | choices | npu.needed_by(manifest["backends"])
        properties |= prompts.reuse(manifest, limit, target)
        stage = f"Compiling for platform {describe_platform(target)}"
        try:
            with worker.started(_write_blob, _model(path), properties, unfinished) as finish:
                # The compiler tells nothing of its progress, so this only shows that time passes.
                finish(meanwhile=lambda: Reporter(progress).progress(stage))
        except worker.RunError as error:
            raise OutputError(f"The NPU's compiler cannot compile {path}: {error}.") from error
        blob = Blob(target, limit, late.ov.get_version(), model_digest(path), digest_of(unfinished))
        staging.require_names([blob.name])
        write_json(staging.scratch / MANIFEST_NAME, _with_blob(manifest, blob))
        # The manifest goes first: a blob that it does not list would outlive its model.
        replace_patiently(staging.scratch / MANIFEST_NAME, path / MANIFEST_NAME)
        replace_patiently(unfinished, path / blob.name)
    return Compilation(
        blob=path / blob.name,
        platform=target,
        max_prompt=limit,
        seconds=round(time.monotonic() - start, 1),
        properties=blob.properties(path),
    )


def has_own_compiler() -> bool:
    """OpenVINO's wheels for Windows hold the compiler. Elsewhere it comes with the NPU's driver."""
    return any(Path(late.ov.__file__).with_name("libs").glob("*openvino_intel_npu_compiler*"))


def _checked_limit(folder: Path, manifest: Mapping[str, Any], max_prompt: int | None) -> int:
    if manifest.get("task") != "text-generation":
        raise OutputError(f"{folder} holds no model that generates text, and only those are compiled ahead.")
    if not (backend := manifest["backends"]["npu"])["supported"]:
        raise OutputError(f"The model in {folder} does not run on the NPU: {backend['note']}.")
    most = npu.longest_prompt(manifest)
    return min(npu.DEFAULT_PROMPT, most) if max_prompt is None else npu.checked_limit(max_prompt, most)


def _compiler_for(wanted: str | None) -> tuple[str, Properties]:
    """The platform, and the properties that choose a compiler for it."""
    present, has_own = npu.present_platform(), has_own_compiler()
    if present and wanted in (None, present):
        return present, {"NPU_COMPILER_TYPE": "PLUGIN" if has_own else "DRIVER"}
    if not has_own:
        driver = f"the driver's compiles only for {describe_platform(present)}" if present else "finds no NPU driver"
        raise InstallationError(
            f"This OpenVINO has no NPU compiler of its own, and {driver}; "
            "compile on Windows, or on a machine with that NPU and its driver."
        )
    if wanted is None:
        raise OptionError("OpenVINO finds no NPU; install its driver, or name the NPU to compile for with --platform.")
    return wanted, npu.for_absent_npu(wanted)


def _write_blob(model_path: Path, properties: Properties, blob_path: Path) -> None:
    """This runs in the worker."""
    core, blob = late.ov.Core(), io.BytesIO()
    core.compile_model(core.read_model(model_path), "NPU", properties).export_model(blob)
    blob_path.write_bytes(blob.getbuffer())


def listed_blobs(manifest: Mapping[str, Any]) -> list[Blob]:
    return [Blob(**entry) for entry in manifest.get("compiled", [])]


def _with_blob(manifest: Mapping[str, Any], blob: Blob) -> dict[str, Any]:
    """It joins the export's own files, so an export that replaces the model removes it."""
    blobs = [other for other in listed_blobs(manifest) if other.name != blob.name] + [blob]
    return {**manifest, "files": sorted({*manifest["files"], blob.name}), "compiled": list(map(asdict, blobs))}


def model_digest(folder: Path) -> str:
    return hashlib.sha256((digest_of(_model(folder)) + digest_of(_weights(folder))).encode()).hexdigest()


def _model(folder: Path) -> Path:
    """Of a folder for VLMPipeline, only the language model runs on the NPU."""
    return folder / (LANGUAGE_MODEL_NAME if (folder / LANGUAGE_MODEL_NAME).is_file() else MODEL_NAME)


def _weights(folder: Path) -> Path:
    return _model(folder).with_suffix(".bin")
