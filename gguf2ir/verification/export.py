"""What the manifest says of the folder that is to be verified."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gguf2ir.folder.manifest import MODEL_NAME
from gguf2ir.reference.rounding import F16_BITS, Rounding


@dataclass(frozen=True)
class Export:
    folder: Path
    task: str
    pooling: str | None
    context_length: int
    device: str
    profile: str
    backends: tuple[str, ...]  # those that are said to run it
    tensors: list[dict[str, Any]]
    roundings: dict[str, Rounding]  # of the tensors that do not hold the source's values
    has_adapters: bool
    activation_divisors: dict[str, float]  # by place, where the graph is scaled into the range of f16

    @classmethod
    def described_by(cls, manifest: Mapping[str, Any], folder: Path) -> Self:
        rounded = (tensor for tensor in manifest["tensors"] if not tensor["exact"])
        return cls(
            folder,
            manifest["task"],
            manifest["pooling"],
            int(manifest["context_length"]),
            manifest["device"],
            manifest["profile"],
            tuple(name for name, backend in manifest["backends"].items() if backend["supported"]),
            manifest["tensors"],
            {origin["tensor"]: _rounding(each["layout"]) for each in rounded for origin in each["made_of"]},
            bool(manifest["adapters"]),
            {place: float(divisor) for place, divisor in dict(manifest.get("activation_divisors", {})).items()},
        )

    @property
    def layouts(self) -> dict[str, Rounding]:
        """By the source's tensor, whether or not it has lost anything."""
        return {origin["tensor"]: _rounding(each["layout"]) for each in self.tensors for origin in each["made_of"]}

    @property
    def integer_weights(self) -> frozenset[str]:
        return frozenset(tensor for tensor, layout in self.layouts.items() if layout.bits < F16_BITS)

    @property
    def model_path(self) -> Path:
        return self.folder / MODEL_NAME

    @property
    def generates(self) -> bool:
        return self.task == "text-generation"

    @property
    def weight_bytes(self) -> int:
        return self.model_path.with_suffix(".bin").stat().st_size


def _rounding(layout: str) -> Rounding:
    bits, group = re.match(r"[iu](\d+)", layout), re.search(r"groups of (\d+)", layout)
    return Rounding(int(bits[1]) if bits else F16_BITS, int(group[1]) if group else 0)
