"""The public functions. Each checks its options and starts llama.cpp, and only then imports what does the work."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from attrs import asdict, evolve

from gguf2ir import late
from gguf2ir.folder.staging import staging_for
from gguf2ir.npu.compiling import compile
from gguf2ir.opened import open_source
from gguf2ir.options import InspectOptions, ModelOptions, Options
from gguf2ir.pipeline.overwriting import require_replaceable
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Compilation, ExportResult, Inspection, Verification
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import recipe_here
from gguf2ir.source.resolution import is_remote
from gguf2ir.system.arguments import PathLike, is_auto
from gguf2ir.system.resources import free_memory

if TYPE_CHECKING:
    import openvino as ov

    from gguf2ir.parts.plan import Parts
    from gguf2ir.pipeline.advice import Purpose

__all__ = ["Compilation", "compile", "convert", "export", "inspect", "load", "verify"]
_Keywords = ParamSpec("_Keywords")
_Options = TypeVar("_Options")
_Result = TypeVar("_Result")
_ModelOptions = TypeVar("_ModelOptions", bound=ModelOptions)


class _Taking(Generic[_Keywords, _Options]):
    """Turns a function's last parameter into the keyword arguments of its class, also for editors and `help`."""

    def __init__(self, options: Callable[_Keywords, _Options]) -> None:
        self._options: Callable[..., _Options] = options

    @overload
    def __call__(
        self, function: Callable[[PathLike, _Options], _Result]
    ) -> Callable[Concatenate[PathLike, _Keywords], _Result]: ...
    @overload
    def __call__(
        self, function: Callable[[PathLike, PathLike, _Options], _Result]
    ) -> Callable[Concatenate[PathLike, PathLike, _Keywords], _Result]: ...
    def __call__(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        *places, _ = signature(function).parameters.values()
        public = signature(function).replace(parameters=[*places, *signature(self._options).parameters.values()])

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> _Result:
            given = public.bind(*args, **kwargs)
            keywords = {name: x for name, x in kwargs.items() if public.parameters[name].kind is Parameter.KEYWORD_ONLY}
            return function(*given.args, self._options(**keywords))

        vars(checked)["__signature__"] = public
        return checked


@_Taking(Options)
def export(source: PathLike, output: PathLike, options: Options) -> ExportResult:
    """Export the GGUF model `source` to the folder `output`, which appears whole or not at all.

    The keyword arguments are the options of `gguf2ir export`. A failure raises a subclass of `Gguf2irError`.
    """
    return run_export(source, output, options)


def run_export(source: PathLike, output: PathLike, options: Options, purpose: "Purpose" = "export") -> ExportResult:
    """For `chat` and `serve`, a model that they could not run here is refused before the download."""

    def advise(parts: "Parts") -> None:
        if not is_advised:
            late.advice.advise(parts, options, purpose)

    with staging_for(output, options.overwrite) as staging:
        require_replaceable(staging, options)
        options = _with_device(source, options)
        is_advised = False
        if is_remote(source) and not options.tokenizer_only:
            is_advised = late.advice.advise_before_download(os.fspath(source), options, staging, purpose)
        with open_source(source, options, vocab_only=options.tokenizer_only, scratch=staging) as opened:
            result = late.export.write(opened, options, staging, advise)
        staging.publish()  # Nothing is mapped or open any more, which Windows requires of a folder that is renamed.
    return result


@_Taking(ModelOptions)
def convert(source: PathLike, options: ModelOptions) -> "ov.Model":
    """The model that `export` would write, in memory, without a tokenizer. Notices are issued as warnings."""
    options = _with_device(source, options)
    with open_source(source, options) as opened:
        model = late.export.in_memory(opened, options)
    for notice in opened.reporter.notices:
        warnings.warn(notice, stacklevel=3)
    return model


@_Taking(InspectOptions)
def inspect(source: PathLike, options: InspectOptions) -> Inspection:
    """Describe a model and its export. A sound file that will not export is no error: see `Inspection.refusal`."""
    free = free_memory()  # before this process takes its share
    return late.inspect.inspection(source, _with_device(source, options), free)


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
    checkpoint: PathLike | None = None,
    revision: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Verification:
    """Compare the exported folder `output` with llama.cpp on the GGUF model `source`.

    The arguments are the options of `gguf2ir verify`. A mismatch is returned, with `passed` false; an exception means
    that no comparison could be made.
    """
    device = None if is_auto(device) else device
    options = Options(
        device=device, lora=lora, mmproj=mmproj, checkpoint=checkpoint, revision=revision, progress=progress
    )
    return late.verify.verification(source, Export.open(output), options, text, tokens, layers, report)


def load(
    folder: PathLike,
    device: str | None = None,
    *,
    draft: bool = True,
    max_prompt: int | None = None,
    properties: Mapping[str, Any] | None = None,
) -> Any:
    """GenAI's pipeline for an export, with all that the folder needs. What is chosen for you is issued as a warning.

    Without a `device`, it is the export's own, or the CPU if that is absent. `max_prompt` sizes the NPU, and
    `properties` are OpenVINO's. With `draft`, a request that the draft would answer differently raises.
    """
    device = None if is_auto(device) else device
    recipe = recipe_here(
        Export.open(folder), device, properties or {}, max_prompt=max_prompt, drafting="draft" if draft else None
    )
    for remark in recipe.remarks:
        warnings.warn(remark, stacklevel=2)
    return recipe.load()


def _with_device(source: PathLike, options: _ModelOptions) -> _ModelOptions:
    """With the device that "auto" stands for, so that the manifest names it. A profile has its own."""
    if not is_auto(options.device):
        return options
    full = options if isinstance(options, Options) else Options(**asdict(options, recurse=False))
    if full.profile or full.tokenizer_only:
        return evolve(options, device=None)
    choice = late.placement.choose_device(source, full)
    Reporter(options.progress).progress(choice.reason)
    return evolve(options, device=choice.device)
