"""The ways in which an export is run: a backend of GenAI's, on a device, at some precision."""

import platform
import sys
from dataclasses import dataclass
from typing import Any, Self

from gguf2ir.npu.properties import ON_THE_CPU, SIZE_STEP
from gguf2ir.verification.export import Export

_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_BACKEND_NAMES = {
    "sdpa": "SDPA",
    "pa": "PagedAttention",
    "npu": "NPU pipeline",
    "model": "model alone",
    "pipeline": "pipeline",
}
HAS_NPU_PLUGIN = sys.platform != "darwin" and platform.machine().lower() in ("x86_64", "amd64")


@dataclass(frozen=True)
class Setup:
    """`is_precise`: in f32 throughout, to show the export itself. Else with the device's defaults, as users run it."""

    backend: str  # "sdpa", "pa" or "npu"; or, if the model does not generate, "model" or "pipeline"
    device: str = "CPU"
    is_precise: bool = True

    @classmethod
    def plain(cls, export: Export) -> Self:
        """With the least between the IR and its outputs."""
        return cls("sdpa" if export.generates else "model")

    @property
    def plugin(self) -> str:
        return "NPU" if self._is_emulated else self.device

    @property
    def _is_emulated(self) -> bool:
        """The NPU pipeline can hand what it has rewritten to the CPU."""
        return self.backend == "npu" and self.device == "CPU"

    @property
    def shows_outputs(self) -> bool:
        """On a GPU the paged cache lies in device memory, which is left to GenAI. That shows only tokens."""
        return self.backend != "pa" or self.device == "CPU"

    @property
    def properties(self) -> dict[str, Any]:
        if self._is_emulated:
            return dict(ON_THE_CPU)
        return dict(_FULL_PRECISION) if self.is_precise else {}

    def limits(self, prompt_length: int) -> dict[str, int]:
        """The NPU pipeline's static sizes."""
        padded = -(-prompt_length // SIZE_STEP) * SIZE_STEP
        return {"MAX_PROMPT_LEN": padded, "MIN_RESPONSE_LEN": SIZE_STEP} if self.backend == "npu" else {}

    def __str__(self) -> str:
        return f"{_BACKEND_NAMES[self.backend]}, {self.device}, {'f32' if self.is_precise else 'default precision'}"


def setups_for(export: Export, device: str, is_present: bool) -> list[Setup]:
    """Those after the plain one. Where the device is absent, the CPU does what it can in its place."""
    is_npu = device.startswith("NPU")
    if not export.generates:
        return [Setup("pipeline", device if is_present and not (is_npu and export.task == "rerank") else "CPU", False)]
    has_paging = "pa" in export.backends
    setups = [Setup("pa")] if has_paging else []
    if is_npu and "npu" in export.backends and HAS_NPU_PLUGIN:
        return [*setups, Setup("npu", device, False) if is_present else Setup("npu")]
    if device.startswith("GPU") and is_present:
        return setups + [Setup(backend, device, False) for backend in ("sdpa", "pa") if backend in export.backends]
    return [*setups, Setup("pa" if has_paging else "sdpa", "CPU", False)]  # as GenAI would choose
