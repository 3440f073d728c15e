"""The options of an export, each declared once.

A field is a keyword argument of the library, an option of the command, a key of the manifest's `settings`, and a row of
the table in docs/cli.md. Its converter checks the value before any long work begins.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args

from attrs import Attribute, field, fields, frozen

from gguf2ir import late
from gguf2ir.errors import OptionError
from gguf2ir.progress import Progress
from gguf2ir.source.completion import PoolingChoice
from gguf2ir.system.arguments import PathLike, existing_file, is_auto, parse_device, user_path
from gguf2ir.system.installation import profile_names

Quality = Literal["fast", "good", "best"]
FileOrAuto = Path | Literal["auto"]
_Choice = TypeVar("_Choice", bound=str)


@frozen
class Described:
    help: str
    metavar: str | None = None  # None: a flag
    short: str | None = None
    is_recorded: bool = True  # It says how the model is made, and not where it comes from or goes to.
    shapes_weights: bool = False  # so that it has no use with --tokenizer-only


def _about(help: str, metavar: str | None = None, **facts: Any) -> dict[type, Described]:
    return {Described: Described(help, metavar, **facts)}


_about_weights = partial(_about, shapes_weights=True)


def _device(name: str | None) -> str | None:
    return None if name is None else "auto" if is_auto(name) else parse_device(name)


def _profile(name: PathLike | None) -> str | None:
    if name is not None:
        late.weights.load_profile(name)
    return _text(name)


def _context_length(tokens: int | None) -> int | None:
    if tokens is not None and not (isinstance(tokens, int) and 0 < tokens < 2**31):
        raise OptionError(f"The context length cannot be {tokens!r}", "give a positive number of tokens")
    return tokens


def _size(size: int | str | None) -> int | None:
    """GB and G are decimal, as the Hub shows sizes, and GiB is binary. A number alone is bytes."""
    if size is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower()):
        number, prefix, binary = match.groups()
        if count := round(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")):
            return count
    raise OptionError(f"--max-size cannot be {size!r}", "give a size such as 4.5GB or 900MB")


def _one_of(choices: tuple[_Choice, ...], text: str | None, subject: str) -> _Choice | None:
    if text is not None and text.lower() not in choices:
        raise OptionError(f"There is no {subject} {text!r}", f"choose {', '.join(choices[:-1])} or {choices[-1]}")
    return cast(_Choice | None, text and text.lower())


def _quality(text: str | None) -> Quality | None:
    return _one_of(get_args(Quality), text, "quality")


def _pooling(text: str | None) -> PoolingChoice | None:
    return _one_of(get_args(PoolingChoice), text, "pooling")


def _text(name: PathLike | None) -> str | None:
    return None if name is None else os.fspath(name)


def _path(name: PathLike | None) -> Path | None:
    return None if name is None else user_path(name)


def _path_or_auto(name: PathLike | None) -> FileOrAuto | None:
    return "auto" if isinstance(name, str) and name.lower() == "auto" else _path(name)


def _adapters(lora: PathLike | Sequence[PathLike] | None) -> tuple[str, ...]:
    names = tuple(os.fspath(name) for name in ([lora] if isinstance(lora, str | os.PathLike) else lora or ()))
    for name in names:
        late.weights.parse_adapter(name)
    return names


def _exists(_options: object, option: "Attribute[Any]", value: object) -> None:
    if isinstance(value, Path):
        existing_file(value, flag_of(option.name))


@frozen(kw_only=True)
class ModelOptions:
    """Those that shape the model itself, which are the ones that `convert` takes."""

    device: str | None = field(
        default=None,
        converter=_device,
        metadata=_about(
            "CPU (the default), GPU, GPU.1 or NPU, which need not be present; or auto, for the best one here.",
            "DEVICE",
            short="-d",
        ),
    )
    profile: str | None = field(
        default=None,
        converter=_profile,
        metadata=_about(
            f"How to store the weights: {', '.join(profile_names())}, or a TOML file. The gguf2ir.json of an export "
            "with --max-size repeats its choice. Default: the device's. Without --device, it selects the device.",
            "NAME|FILE",
            short="-p",
        ),
    )
    context_length: int | None = field(
        default=None,
        converter=_context_length,
        metadata=_about("The most tokens that the model takes. Default: its trained context.", "N"),
    )
    quality: Quality | None = field(
        default=None,
        converter=_quality,
        metadata=_about_weights(
            "Calibration: good and best take longer, and lose less at the same size. Default: good for int4 on the "
            "NPU or in cpu-fast, and with --imatrix or --dataset; otherwise fast, which is none.",
            "fast|good|best",
        ),
    )
    imatrix: Path | None = field(
        default=None,
        converter=_path,
        validator=_exists,
        metadata=_about_weights("Calibrate with this importance matrix from llama-imatrix.", "FILE"),
    )
    dataset: Path | None = field(
        default=None,
        converter=_path,
        validator=_exists,
        metadata=_about_weights("Calibrate on this text or JSON Lines file. Default: built-in text.", "FILE"),
    )
    lora: tuple[str, ...] = field(
        default=(),
        converter=_adapters,
        metadata=_about_weights("Merge this LoRA adapter: a GGUF or a PEFT folder. Repeatable.", "FILE[:SCALE]"),
    )
    paged_attention: bool = field(
        default=False, metadata=_about("Allow PagedAttention for a model with recurrent layers, for serving.")
    )
    pooling: PoolingChoice | None = field(
        default=None,
        converter=_pooling,
        metadata=_about("An embedder's pooling, if the file lacks it. With none, it generates.", "mean|cls|last|none"),
    )
    checkpoint: Path | None = field(
        default=None,
        converter=_path,
        validator=_exists,
        metadata=_about_weights("A BERT reranker's model.safetensors, for the pooler that its GGUF lacks.", "FILE"),
    )
    revision: str | None = field(
        default=None, metadata=_about("A branch, tag or commit of a Hugging Face repository.", "REV", is_recorded=False)
    )
    progress: Callable[[Progress], None] | None = None

    def __attrs_post_init__(self) -> None:
        if self.quality == "fast" and self.dataset:
            raise OptionError("--quality fast does not run the model", "choose good or best, or leave out --dataset")

    def settings(self) -> dict[str, Any]:
        """For the manifest: those that differ from their defaults, as JSON, with local files named without folders."""
        chosen = (each for each, about in described(type(self)) if about.is_recorded)
        values = {each.name: value for each in chosen if (value := getattr(self, each.name)) != each.default}
        return {name: _shareable(values[name]) for name in sorted(values)}


@frozen(kw_only=True)
class Options(ModelOptions):
    max_size: int | None = field(
        default=None,
        converter=_size,
        metadata=_about_weights("The largest folder, such as 4.5GB. Mixes int4 and int8 for the least loss.", "SIZE"),
    )
    mmproj: FileOrAuto | None = field(
        default=None,
        converter=_path_or_auto,
        validator=_exists,
        metadata=_about_weights("The projector, to take images. auto finds the one beside SOURCE.", "FILE|auto"),
    )
    draft: FileOrAuto | None = field(
        default=None,
        converter=_path_or_auto,
        validator=_exists,
        metadata=_about_weights(
            "A draft for speculative decoding: a small model, or an MTP or EAGLE-3 head. auto finds SOURCE's head.",
            "FILE|auto",
        ),
    )
    tokenizer: str | None = field(
        default=None, converter=_text, metadata=_about("Use this Hugging Face tokenizer, not the GGUF's.", "DIR|REPO")
    )
    chat_template: Path | None = field(
        default=None,
        converter=_path,
        validator=_exists,
        metadata=_about("Use this chat template: Jinja, or JSON with a chat_template key.", "FILE"),
    )
    tokenizer_only: bool = field(
        default=False,
        metadata=_about("Write only the tokenizer. With --overwrite, replace that of the model in OUTPUT."),
    )
    overwrite: bool = field(
        default=False, metadata=_about("Replace an earlier export in OUTPUT. Your own files stay.", is_recorded=False)
    )
    verify: bool = field(default=True, metadata=_about("Whether to check the result against llama.cpp. Default: yes."))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        given = self.settings().keys() - ({"quality"} if self.quality == "fast" else set())
        useless = [each.name for each, about in described(Options) if about.shapes_weights and each.name in given]
        if self.tokenizer_only and useless:
            raise OptionError("--tokenizer-only writes no weights", f"leave out {', '.join(map(flag_of, useless))}")


@frozen(kw_only=True)
class InspectOptions(Options):
    compare: bool = field(
        default=False, metadata=_about("Show each profile's size, and the memory that it needs at --context-length.")
    )


def described(options: type[ModelOptions]) -> "list[tuple[Attribute[Any], Described]]":
    return [(each, each.metadata[Described]) for each in fields(options) if Described in each.metadata]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _shareable(value: Any) -> Any:
    if isinstance(value, tuple):
        return _shareable(value[0]) if len(value) == 1 else list(map(_shareable, value))
    if isinstance(value, Path):
        return f"./{value.name}" if value.name.lower() == "auto" else value.name
    if isinstance(value, str):
        for name in filter(None, (value, value.rpartition(":")[0])):  # The second is for FILE:SCALE.
            if os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path's form raises on odd names)
                return Path(os.path.normpath(path.absolute())).name + value.removeprefix(name)
    return value
