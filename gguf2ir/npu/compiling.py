"""`compile`: run the NPU's compiler ahead of the first load."""

import io
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gguf2ir.errors import InstallationError, OptionError, OutputError
from gguf2ir.folder.manifest import MANIFEST_NAME, MODEL_NAME, read_manifest, write_json
from gguf2ir.folder.staging import staging_for
from gguf2ir.npu import blobs
from gguf2ir.npu.platforms import describe_platform, parse_platform, present_platform
from gguf2ir.npu.properties import DEFAULT_PROMPT, Properties, checked_limit, for_absent_npu, needed_by, pipeline
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Compilation
from gguf2ir.system import worker
from gguf2ir.system.arguments import PathLike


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
    import openvino as ov

    path, start = Path(folder).expanduser(), time.monotonic()
    wanted = None if platform is None else parse_platform(str(platform))
    limit = _checked_limit(path, read_manifest(path), max_prompt)
    target, choices = _compiler_for(wanted)
    # The lock keeps an export from replacing the model meanwhile.
    with staging_for(path, overwrite=True) as staging:
        manifest, unfinished = read_manifest(path), staging.scratch / "model.blob"
        properties = pipeline(limit) | choices | needed_by(manifest["backends"])
        stage = f"Compiling for platform {describe_platform(target)}"
        try:
            with worker.started(_write_blob, path / MODEL_NAME, properties, unfinished) as finish:
                # The compiler tells nothing of its progress, so this only shows that time passes.
                finish(meanwhile=lambda: Reporter(progress).progress(stage))
        except worker.RunError as error:
            raise OutputError(f"The NPU's compiler cannot compile {path}: {error}.") from error
        blob = blobs.Blob(target, limit, ov.get_version(), blobs.model_digest(path), blobs.digest_of(unfinished))
        staging.require_names([blob.name])
        write_json(staging.scratch / MANIFEST_NAME, blobs.with_blob(manifest, blob))
        # The manifest goes first: a blob that it does not list would outlive its model.
        (staging.scratch / MANIFEST_NAME).replace(path / MANIFEST_NAME)
        unfinished.replace(path / blob.name)
    return Compilation(
        blob=path / blob.name,
        platform=target,
        max_prompt=limit,
        seconds=round(time.monotonic() - start, 1),
        properties=blob.properties(path),
    )


def has_own_compiler() -> bool:
    """OpenVINO's wheels for Windows hold the compiler. Elsewhere it comes with the NPU's driver."""
    import openvino as ov

    return any(Path(ov.__file__).with_name("libs").glob("*openvino_intel_npu_compiler*"))


def _checked_limit(folder: Path, manifest: Mapping[str, Any], max_prompt: int | None) -> int:
    if manifest.get("task") != "text-generation":
        raise OutputError(f"{folder} holds no model that generates text, and only those are compiled ahead.")
    if not (npu := manifest["backends"]["npu"])["supported"]:
        raise OutputError(f"The model in {folder} does not run on the NPU: {npu['note']}.")
    return DEFAULT_PROMPT if max_prompt is None else checked_limit(max_prompt, manifest["context_length"])


def _compiler_for(wanted: str | None) -> tuple[str, Properties]:
    """The platform, and the properties that choose a compiler for it."""
    present, has_own = present_platform(), has_own_compiler()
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
    return wanted, for_absent_npu(wanted)


def _write_blob(model_path: Path, properties: Properties, blob_path: Path) -> None:
    """This runs in the worker."""
    import openvino as ov

    core, blob = ov.Core(), io.BytesIO()
    core.compile_model(core.read_model(model_path), "NPU", properties).export_model(blob)
    blob_path.write_bytes(blob.getbuffer())
