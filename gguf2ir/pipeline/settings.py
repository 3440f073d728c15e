"""The choices that shape an export, checked before any long work begins."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, cast, get_args

from gguf2ir.errors import OptionError
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike, existing_file, parse_device

if TYPE_CHECKING:
    from gguf2ir.weights import Adapter, Profile

Quality = Literal["fast", "good", "best"]
Mmproj = Path | Literal["auto"]


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    profile: "Profile | None" = None  # None: the device's own
    context_length: int | None = None
    quality: Quality | None = None  # None: by the profile
    imatrix: Path | None = None
    dataset: Path | None = None
    adapters: "tuple[Adapter, ...]" = ()
    paged_attention: bool = False
    tokenizer: str | None = None
    chat_template: Path | None = None
    mmproj: Mmproj | None = None
    draft: Path | Literal["auto"] | None = None
    max_size: int | None = None  # bytes

    @classmethod
    def checked(
        cls,
        *,
        device: str | None = None,
        profile: PathLike | None = None,
        context_length: int | None = None,
        quality: str | None = None,
        imatrix: PathLike | None = None,
        dataset: PathLike | None = None,
        lora: PathLike | Sequence[PathLike] | None = None,
        paged_attention: bool = False,
        tokenizer: PathLike | None = None,
        chat_template: PathLike | None = None,
        mmproj: PathLike | None = None,
        draft: PathLike | None = None,
        max_size: int | str | None = None,
    ) -> Self:
        """Imports OpenVINO only where a file has to be checked, so that llama.cpp can usually start first."""
        if context_length is not None and not (isinstance(context_length, int) and 0 < context_length < 2**31):
            raise OptionError(f"The context length cannot be {context_length!r}; give a positive number of tokens.")
        return cls(
            None if device is None else parse_device(device),
            None if profile is None else _load_profile(profile),
            context_length,
            _parse_quality(quality, has_dataset=dataset is not None),
            existing_file(imatrix, "--imatrix"),
            existing_file(dataset, "--dataset"),
            parse_adapters(lora) if lora else (),
            paged_attention,
            None if tokenizer is None else os.fspath(tokenizer),
            existing_file(chat_template, "--chat-template"),
            parse_mmproj(mmproj),
            _file_or_auto(draft, "--draft"),
            None if max_size is None else _parse_size(max_size),
        )

    @property
    def asks_for_calibration(self) -> bool:
        return self.quality in ("good", "best") or self.imatrix is not None or self.dataset is not None

    def context_length_for(self, model: GgufModel, reporter: Reporter) -> int | None:
        """The one that was asked for, or else the one that the source sets for the model, if either."""
        if self.context_length is None and (length := model.default_context_length):
            reporter.notice(f"{model.origin} sets a context of {length} tokens; for another, pass --context-length.")
        return self.context_length or model.default_context_length

    def target(self, reporter: Reporter) -> "tuple[str, Profile]":
        """The device and the profile, each following the other where it was not given."""
        from gguf2ir.weights import profile_for_device

        profile = self.profile or profile_for_device(self.device or "CPU")
        device = self.device or profile.device
        if device.partition(".")[0] != profile.device:
            reporter.notice(
                f"The profile {profile.name} is made for the {profile.device}; on the {device} it may be slow, "
                "or fail to load."
            )
        return device, profile


def _parse_quality(text: str | None, has_dataset: bool) -> Quality | None:
    if text is None:
        return None
    quality = text.lower()
    if quality not in get_args(Quality):
        raise OptionError(f"There is no quality {text!r}; choose fast, good or best.")
    if quality == "fast" and has_dataset:
        raise OptionError("--quality fast does not run the model; choose good or best, or leave out --dataset.")
    return cast(Quality, quality)


def _parse_size(size: int | str) -> int:
    """GB and G are decimal, as the Hub shows sizes, and GiB is binary. A number alone is bytes."""
    if match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower()):
        number, prefix, binary = match.groups()
        if count := round(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")):
            return count
    raise OptionError(f"--max-size cannot be {size!r}; give a size such as 4.5GB or 900MB.")


def _load_profile(name: PathLike) -> "Profile":
    from gguf2ir.weights import load_profile

    return load_profile(name)


def parse_mmproj(name: PathLike | None) -> Mmproj | None:
    return _file_or_auto(name, "--mmproj")


def _file_or_auto(name: PathLike | None, option: str) -> Path | Literal["auto"] | None:
    return "auto" if isinstance(name, str) and name.lower() == "auto" else existing_file(name, option)


def parse_adapters(lora: PathLike | Sequence[PathLike]) -> "tuple[Adapter, ...]":
    from gguf2ir.weights import parse_adapter

    return tuple(map(parse_adapter, [lora] if isinstance(lora, str | os.PathLike) else lora))
