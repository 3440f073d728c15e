"""`verify`: check the arguments, load the source, and run the checks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from gguf2ir.errors import OptionError, OutputError, VerificationError
from gguf2ir.folder.manifest import MANIFEST_NAME, Manifest, SourceRecord, describe_source, read_manifest
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.settings import parse_adapters, parse_mmproj
from gguf2ir.pipeline.vision import open_projector
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Verification
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike, existing_file, parse_device, user_path
from gguf2ir.verification.exported import ExportedModel
from gguf2ir.verification.passages import read_text
from gguf2ir.verification.report import write_report

if TYPE_CHECKING:
    from gguf2ir.weights import Adapter

_LEAST_TOKENS = 32


def verify(
    source: PathLike,
    output: PathLike,
    *,
    device: str | None = None,
    text: PathLike | None = None,
    tokens: int = 512,
    layers: bool = False,
    report: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] | None = None,
    mmproj: PathLike | None = None,
    revision: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Verification:
    """Compare the exported folder `output` with llama.cpp on the GGUF model `source`.

    The arguments are the options of `gguf2ir verify`. A mismatch is returned, with `passed` false; an exception means
    that no comparison could be made.
    """
    if not isinstance(tokens, int) or tokens < _LEAST_TOKENS:
        raise OptionError(f"Cannot compare the models on {tokens!r} tokens; give a number from {_LEAST_TOKENS} up.")
    device = device and parse_device(device)
    report_path = None if report is None else _report_path(report)
    content = read_text(existing_file(text, "--text"), tokens)
    adapters = parse_adapters(lora) if lora else ()
    folder = user_path(output).absolute()
    manifest = read_manifest(folder)
    export, reporter = described_export(manifest, folder), Reporter(progress)
    wanted = parse_mmproj(mmproj)
    if wanted and not export.takes_images:
        raise OptionError(f"{folder} was exported without --mmproj, and takes text only; leave the option out.")
    with load_source(source, reporter, revision=revision) as (model, llama), ExitStack() as stack:
        from gguf2ir.verification.full import FullCheck

        require_same_model(model, llama, manifest, reporter)
        _apply_adapters(model, llama, adapters, manifest, reporter)
        projector = None
        if export.takes_images:
            recorded = Path(manifest["projector"]["source"]).name
            projector = stack.enter_context(open_projector(model, wanted or "auto", reporter, recorded))
        check = FullCheck(model, llama, export, content, tokens, reporter, projector)
        result = check.result(
            device or export.device, manifest["tokenizer"], with_layers=layers or report_path is not None
        )
    if report_path:
        write_report(report_path, result, check.points())
    return result


def _report_path(name: PathLike) -> Path:
    path = user_path(name)
    if path.suffix.lower() not in (".html", ".htm"):  # A slip must not overwrite the model.
        raise OptionError(f"The report is a web page; give it a name that ends in .html, not {path}.")
    if not path.parent.is_dir():
        raise OptionError(f"There is no folder {path.parent} for the report; check the path.")
    return path


def described_export(manifest: Manifest, folder: Path) -> ExportedModel:
    if not manifest.get("task"):
        raise OutputError(f"{folder} holds only a tokenizer; export the model.")
    try:
        export = ExportedModel.described_by(manifest, folder)
    except (LookupError, TypeError, ValueError, AttributeError):
        export = None
    if export is None or not manifest.keys() >= {"source", "adapters", "tokenizer"}:
        raise OutputError(f"{folder / MANIFEST_NAME} is damaged; export again.")
    needed = (name for name in manifest["files"] if name.startswith("openvino_"))
    if missing := next((name for name in needed if not (folder / name).is_file()), None):
        raise OutputError(f"{folder} lacks {missing}; export again.")
    return export


def require_same_model(model: GgufModel, llama: LlamaProcess, manifest: Manifest, reporter: Reporter) -> None:
    """Another file of the same model may be meant, to learn what the two conversions lose together."""
    from gguf2ir.trace.tasks import detect_task

    recorded, given = manifest["source"], describe_source(model)
    if (task := detect_task(model, llama)) != manifest["task"]:
        raise VerificationError(
            f"The folder is for the task {manifest['task']}, and {model.origin} for {task}; "
            f"give the file that it was exported from, {recorded['origin']}."
        )
    if _identity(recorded) != _identity(given):
        reporter.notice(f"The folder was exported from another file, {recorded['origin']}.")


def _identity(source: SourceRecord) -> tuple[str, str, int]:
    return source["name"], source["architecture"], source["tensor_bytes"]


def _apply_adapters(
    model: GgufModel, llama: LlamaProcess, given: "Sequence[Adapter]", manifest: Manifest, reporter: Reporter
) -> None:
    from gguf2ir.weights import Adapter, merge_adapters

    own = list(map(Adapter, model.adapter_paths))
    recorded = [f"--lora {each['name']}:{each['scale']:g}" for each in manifest["adapters"][len(own) :]]
    if len(given) < len(recorded):
        raise OptionError(f"The export has adapters merged, and llama.cpp needs them too; pass {' '.join(recorded)}.")
    if sorted(recorded) != sorted(f"--lora {each.path.name}:{each.scale:g}" for each in given):
        reporter.notice(f"The folder was exported with {' '.join(recorded) or 'no --lora'}.")
    merge_adapters(model, llama, [*own, *given], reporter)
