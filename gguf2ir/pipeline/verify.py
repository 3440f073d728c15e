"""`verify`: check the arguments, load the source, and run the checks."""

from contextlib import ExitStack
from pathlib import Path

from attrs import evolve

from gguf2ir.errors import OptionError, VerificationError
from gguf2ir.folder.manifest import SourceRecord, describe_source
from gguf2ir.opened import Opened, open_source
from gguf2ir.options import Options
from gguf2ir.parts.vision import open_projector
from gguf2ir.results import Verification
from gguf2ir.runtime.export import Export
from gguf2ir.system.arguments import PathLike, existing_file, user_path
from gguf2ir.trace.tasks import detect_task
from gguf2ir.verification.full import FullCheck
from gguf2ir.verification.passages import read_text
from gguf2ir.verification.report import write_report
from gguf2ir.verification.subject import Subject
from gguf2ir.weights import Adapter, merge_adapters, parse_adapter

_LEAST_TOKENS = 32


def verification(
    source: PathLike,
    export: Export,
    options: Options,
    text: PathLike | None,
    tokens: int,
    layers: bool,
    report: PathLike | None,
) -> Verification:
    if not isinstance(tokens, int) or tokens < _LEAST_TOKENS:
        raise OptionError(f"Cannot compare the models on {tokens!r} tokens", f"give a number from {_LEAST_TOKENS} up")
    report_path = None if report is None else _report_path(report)
    content = read_text(existing_file(text, "--text"), tokens)
    if options.mmproj and not export.takes_images:
        raise OptionError(f"{export.folder} was exported without --mmproj, and takes text only", "leave the option out")
    if (name := export.manifest["settings"].get("checkpoint")) and not options.checkpoint:
        raise OptionError("The export has a pooler that llama.cpp needs too", f"pass --checkpoint {name}")
    with ExitStack() as stack:
        opened, projector = stack.enter_context(open_source(source, as_exported(options, export))), None
        require_same_model(opened, export)
        _apply_adapters(opened, options, export)
        if export.takes_images:
            recorded = Path(export.manifest["projector"]["source"]).name
            projector = stack.enter_context(open_projector(opened, options.mmproj or "auto", recorded))
        subject = Subject(opened, export, projector, text=content, reports_runs=False)  # It counts passages instead.
        check = FullCheck(subject, tokens, options.device or export.device)
        result = check.result(with_layers=layers or report_path is not None)
    if report_path:
        write_report(report_path, result, describe_source(opened.model)["origin"], check.points())
    return result


def as_exported(options: Options, export: Export) -> Options:
    return evolve(options, pooling=export.manifest["settings"].get("pooling"))


def _report_path(name: PathLike) -> Path:
    path = user_path(name)
    if path.suffix.lower() not in (".html", ".htm"):  # A slip must not overwrite the model.
        raise OptionError(f"The report is a web page; give it a name that ends in .html, not {path}.")
    if not path.parent.is_dir():
        raise OptionError(f"There is no folder {path.parent} for the report; check the path.")
    return path


def require_same_model(source: Opened, export: Export) -> None:
    """Another file of the same model may be meant, to learn what the two conversions lose together."""
    model, recorded = source.model, export.manifest["source"]
    if (task := detect_task(model, source.llama)) != export.task:
        raise VerificationError(
            f"The folder is for the task {export.task}, and {model.origin} for {task}",
            f"give the file that it was exported from, {recorded['origin']}",
        )
    if _identity(recorded) != _identity(describe_source(model)):
        source.reporter.notice(f"The folder was exported from another file, {recorded['origin']}.", code="other-source")


def _identity(source: SourceRecord) -> tuple[str, str, int]:
    return source["name"], source["architecture"], source["tensor_bytes"]


def _apply_adapters(source: Opened, options: Options, export: Export) -> None:
    own, given = list(map(Adapter, source.model.adapter_paths)), list(map(parse_adapter, options.lora))
    recorded = [f"--lora {each['name']}:{each['scale']:g}" for each in export.manifest["adapters"][len(own) :]]
    if len(given) < len(recorded):
        raise OptionError(f"The export has adapters merged, and llama.cpp needs them too; pass {' '.join(recorded)}.")
    if sorted(recorded) != sorted(f"--lora {each.path.name}:{each.scale:g}" for each in given):
        notice = f"The folder was exported with {' '.join(recorded) or 'no --lora'}."
        source.reporter.notice(notice, code="other-adapters")
    merge_adapters(source.model, source.llama, [*own, *given], source.reporter)
