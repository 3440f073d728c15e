"""What each plugin rounds when it is left to its defaults. This runs in the worker."""

import openvino as ov

from gguf2ir.reference.rounding import BF16_BITS, F16_BITS, F32_BITS, Arithmetic, Rounding
from gguf2ir.verification.export import Export
from gguf2ir.verification.setups import Setup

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


def arithmetic_of(export: Export, setup: Setup) -> Arithmetic:
    if setup.device.startswith("NPU"):  # Its compiler may round inputs, and does not tell.
        return Arithmetic(F16_BITS - 1, None, Rounding(8, _WHOLE_ROW), export.integer_weights)
    if setup.backend == "npu":  # On the CPU too, this pipeline keeps its cache and the values between parts in f16.
        return Arithmetic(F16_BITS)
    core = ov.Core()
    model = core.read_model(export.model_path)
    cache, group = _option(model, "KV_CACHE_PRECISION"), _option(model, "DYNAMIC_QUANTIZATION_GROUP_SIZE")
    float_bits = _FLOAT_BITS.get(core.get_property(setup.plugin, "INFERENCE_PRECISION_HINT").get_type_name(), F16_BITS)
    if setup.plugin == "CPU":
        inputs = None if group == "0" else Rounding(8, int(group or _SHORT_GROUP))
        return Arithmetic(float_bits, _CACHES[cache or "u8"], inputs, export.integer_weights)
    has_matrix_engine = "GPU_HW_MATMUL" in core.get_property(setup.plugin, "OPTIMIZATION_CAPABILITIES")
    has_4_bits = any(layout.bits == 4 for layout in export.layouts.values())
    return Arithmetic(
        float_bits - 1,  # Its kernels stray twice as far as one rounding for each node would.
        _CACHES[cache or ("u4" if setup.backend == "pa" and has_4_bits else "i8")],
        Rounding(8, int(group or 0) or (_WHOLE_ROW if has_matrix_engine else _SHORT_GROUP)),  # A GPU ignores a 0.
        export.integer_weights,
        least_tokens=0 if has_matrix_engine else _LONG_PROMPT,
    )


def _option(model: ov.Model, name: str) -> str | None:
    path = ["runtime_options", name]
    return model.get_rt_info(path).astype(str) if model.has_rt_info(path) else None
