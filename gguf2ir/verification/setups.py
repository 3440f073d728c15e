"""The ways in which an export is run: a backend of GenAI's, on a device, at some precision."""

from dataclasses import dataclass
from typing import Any

_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_BACKEND_NAMES = {"sdpa": "stateful SDPA", "pa": "PagedAttention", "npu": "NPU pipeline", None: "the model"}
_NPU_SIZE_STEP = 64


@dataclass(frozen=True)
class Setup:
    """`is_precise`: in f32 throughout, to show the export itself. Else with the device's defaults, as users run it."""

    backend: str | None  # None for a model that does not generate
    device: str = "CPU"
    is_precise: bool = True

    @property
    def plugin(self) -> str:
        return "NPU" if self.backend == "npu" and self.device == "CPU" else self.device

    @property
    def properties(self) -> dict[str, Any]:
        if self.plugin != self.device:  # The NPU pipeline hands what it has rewritten to another device.
            return {"NPUW_DEVICES": self.device, "INFERENCE_PRECISION_HINT": "f32"}
        return dict(_FULL_PRECISION) if self.is_precise else {}

    def limits(self, prompt_length: int) -> dict[str, int]:
        """The NPU pipeline's static sizes."""
        padded = -(-prompt_length // _NPU_SIZE_STEP) * _NPU_SIZE_STEP
        return {"MAX_PROMPT_LEN": padded, "MIN_RESPONSE_LEN": _NPU_SIZE_STEP} if self.backend == "npu" else {}

    def __str__(self) -> str:
        return f"{_BACKEND_NAMES[self.backend]} on the {self.device}{' in f32' * self.is_precise}"
