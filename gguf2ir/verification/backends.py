"""Where an export is run: one of GenAI's backends, on a device, at a precision; and what that precision rounds."""

import math
import platform
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import openvino as ov

from gguf2ir.npu.properties import ON_THE_CPU, SIZE_STEP, rounded_limit
from gguf2ir.reference.rounding import BF16_BITS, F16_BITS, F32_BITS, Arithmetic, Rounding
from gguf2ir.results import TensorRecord
from gguf2ir.runtime.drafting import GREEDY, Drafting
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.source.layers import layer_of

HAS_NPU_PLUGIN = sys.platform != "darwin" and platform.machine().lower() in ("x86_64", "amd64")
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_LABELS = {"sdpa": "SDPA", "pa": "PagedAttention", "npu": "NPU pipeline", "model": "model alone"}
_FLOAT_BITS = {"f32": F32_BITS, "f16": F16_BITS, "bf16": BF16_BITS}
_WHOLE_ROW, _SHORT_GROUP, _HEAD = 0, 32, 128
_LONG_PROMPT = 241  # tokens, from which a GPU without a matrix engine takes its int8 kernel
_CACHES = {
    "f32": None,
    "f16": Rounding(F16_BITS, _SHORT_GROUP),
    "bf16": Rounding(BF16_BITS, _SHORT_GROUP),
    "u8": Rounding(8, _HEAD),
    "i8": Rounding(8, _HEAD),
    "u4": Rounding(4, _SHORT_GROUP),
}


@dataclass(frozen=True)
class Backend:
    name: str  # "sdpa", "pa" or "npu"; or, if the model does not generate, "model" or "pipeline"
    device: str = "CPU"
    is_f32: bool = True  # throughout, to show the export itself; or else the device's defaults, as users run it

    @classmethod
    def plain(cls, export: Export) -> Self:
        """The one that changes the IR least."""
        return cls("sdpa" if export.generates else "model")

    @property
    def plugin(self) -> str:
        return "NPU" if self.name == "npu" and self.device == "CPU" else self.device

    def recipe(self, export: Export, prompt_length: int, drafting: Drafting | None = None) -> LoadRecipe:
        """How users load it, but on this backend and at this precision. The folder's sampling is switched off."""
        if self.name == "npu":
            own: dict[str, Any] = {"MAX_PROMPT_LEN": rounded_limit(prompt_length), "MIN_RESPONSE_LEN": SIZE_STEP}
        else:  # Left to itself, GenAI falls back to SDPA without a word.
            own = {"ATTENTION_BACKEND": self.name.upper()}
        recipe = LoadRecipe.of(export, self.plugin, self.properties | own, drafting=drafting, generation=GREEDY)
        # Beside the NPU pipeline, an image encoder runs on AUTO, which might choose bf16.
        return replace(recipe, encoder_properties={"EXECUTION_MODE_HINT": "ACCURACY"}) if self.is_f32 else recipe

    @property
    def shows_outputs(self) -> bool:
        """On a GPU the paged cache lies in device memory, so GenAI must run it, and GenAI shows only tokens."""
        return self.name != "pa" or self.device == "CPU"

    @property
    def properties(self) -> dict[str, Any]:
        if self.name == "npu" and self.device == "CPU":  # The NPU pipeline can run its rewritten model on the CPU.
            return dict(ON_THE_CPU)
        return dict(_FULL_PRECISION) if self.is_f32 else {}

    def __str__(self) -> str:
        return f"{_LABELS.get(self.name, self.name)}, {self.device}, {'f32' if self.is_f32 else 'default precision'}"


def available_devices() -> list[str]:
    return ov.Core().available_devices


def backends_for(export: Export, device: str, is_present: bool) -> list[Backend]:
    """Those to run after the plain one. If the device is absent, the CPU takes its place."""
    is_npu = device == "NPU"
    if not export.generates:
        runs_there = is_present and not (is_npu and export.task == "rerank")
        return [Backend("pipeline", device if runs_there else "CPU", False)]
    has_paging = "pa" in export.backends
    backends = [Backend("pa")] if has_paging else []
    if is_npu and "npu" in export.backends and HAS_NPU_PLUGIN:
        return [*backends, Backend("npu", device, False) if is_present else Backend("npu")]
    if device.startswith("GPU") and is_present:
        return backends + [Backend(name, device, False) for name in ("sdpa", "pa") if name in export.backends]
    return [*backends, Backend("pa" if has_paging else "sdpa", "CPU", False)]  # as GenAI would choose


def npu_pipeline_memory(tensors: Sequence[TensorRecord]) -> int:
    """On the CPU, as measured. It has the weights several times, and one matrix and a few layers' experts as floats."""
    experts = Counter[int | None]()
    for each in tensors:
        experts[layer_of(each["name"])] += math.prod(each["shape"]) * ("expert" in each["roles"])
    expanded = 6 * max(math.prod(each["shape"]) for each in tensors) + 8 * sum(n for _, n in experts.most_common(4))
    return 3 * sum(each["bytes"] for each in tensors) + expanded


def arithmetic_of(export: Export, backend: Backend) -> Arithmetic:
    """What the plugin rounds when it is left to its defaults. This runs in the worker."""
    integer_weights = frozenset(tensor for tensor, layout in export.layouts.items() if layout.bits < F16_BITS)
    if backend.device == "NPU":  # Its compiler may round inputs, and does not report it.
        return Arithmetic(F16_BITS - 1, None, Rounding(8, _WHOLE_ROW), integer_weights)
    if backend.name == "npu":  # On the CPU too, this pipeline keeps its cache and the values between parts in f16.
        return Arithmetic(F16_BITS)
    core = ov.Core()
    model = core.read_model(export.model_path)
    cache, group = _option(model, "KV_CACHE_PRECISION"), _option(model, "DYNAMIC_QUANTIZATION_GROUP_SIZE")
    float_bits = _FLOAT_BITS.get(
        core.get_property(backend.plugin, "INFERENCE_PRECISION_HINT").get_type_name(), F16_BITS
    )
    if backend.plugin == "CPU":
        inputs = None if group == "0" else Rounding(8, int(group or _SHORT_GROUP))
        return Arithmetic(float_bits, _CACHES[cache or "u8"], inputs, integer_weights)
    has_matrix_engine = "GPU_HW_MATMUL" in core.get_property(backend.plugin, "OPTIMIZATION_CAPABILITIES")
    has_4_bits = any(layout.bits == 4 for layout in export.layouts.values())
    return Arithmetic(
        float_bits - 1,  # Its kernels lose twice as much as one rounding for each node.
        _CACHES[cache or ("u4" if backend.name == "pa" and has_4_bits else "i8")],
        Rounding(8, int(group or 0) or (_WHOLE_ROW if has_matrix_engine else _SHORT_GROUP)),  # A GPU ignores a 0.
        integer_weights,
        least_tokens=0 if has_matrix_engine else _LONG_PROMPT,
    )


def _option(model: ov.Model, name: str) -> str | None:
    path = ["runtime_options", name]
    return model.get_rt_info(path).astype(str) if model.has_rt_info(path) else None
