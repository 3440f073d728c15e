"""Unpack GGUF tensors, requantize them as a profile says, and stream them into the IR."""

from gguf2ir.weights.calibration import Calibration, Job
from gguf2ir.weights.layout import Layout
from gguf2ir.weights.lora import Adapter, adapter_deltas, parse_adapter
from gguf2ir.weights.matrix import Matrix, Role
from gguf2ir.weights.plan import Plan, TensorPlan
from gguf2ir.weights.profile import Profile, load_profile, profile_for_device, profile_names
from gguf2ir.weights.quantize import Quantized, quantize, storable
from gguf2ir.weights.rows import Rows
from gguf2ir.weights.store import WeightStore

__all__ = [
    "Adapter",
    "Calibration",
    "Job",
    "Layout",
    "Matrix",
    "Plan",
    "Profile",
    "Quantized",
    "Role",
    "Rows",
    "TensorPlan",
    "WeightStore",
    "adapter_deltas",
    "load_profile",
    "parse_adapter",
    "profile_for_device",
    "profile_names",
    "quantize",
    "storable",
]
