"""Unpack GGUF tensors, requantize them as a profile says, and stream them into the IR."""

from gguf2ir.weights.layout import Layout
from gguf2ir.weights.lora import Adapter, merge_adapters, parse_adapter
from gguf2ir.weights.plan import Plan, TensorPlan
from gguf2ir.weights.profile import Profile, Role, load_profile, profile_for_device, profile_names
from gguf2ir.weights.quantize import Quantized, quantize, reciprocal, storable
from gguf2ir.weights.quirks import Quirk
from gguf2ir.weights.rows import Matrix, Rows
from gguf2ir.weights.store import Calibration, Job, WeightStore
from gguf2ir.weights.writer import in_f32

__all__ = [
    "Adapter",
    "Calibration",
    "Job",
    "Layout",
    "Matrix",
    "Plan",
    "Profile",
    "Quantized",
    "Quirk",
    "Role",
    "Rows",
    "TensorPlan",
    "WeightStore",
    "in_f32",
    "load_profile",
    "merge_adapters",
    "parse_adapter",
    "profile_for_device",
    "profile_names",
    "quantize",
    "reciprocal",
    "storable",
]
