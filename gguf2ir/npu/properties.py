"""The generations of Intel's NPU, and the properties that GenAI and the plugin choose for them."""

import re
from collections.abc import Mapping
from typing import Any

from gguf2ir import late
from gguf2ir.errors import OptionError

Properties = dict[str, Any]

DEFAULT_PROMPT, DEFAULT_RESPONSE = 1024, 128  # GenAI's MAX_PROMPT_LEN and MIN_RESPONSE_LEN
ON_THE_CPU: Properties = {"NPUW_DEVICES": "CPU", "INFERENCE_PRECISION_HINT": "f32"}
# With a compiler that takes compressed weights. With an older one, the pipeline unpacks them itself.
COMPRESSED_WEIGHTS: Properties = {
    "NPUW_DQ": "YES",
    "NPUW_DQ_FULL": "NO",
    "NPUW_DCOFF_TYPE": "",
    "NPUW_DCOFF_SCALE": "NO",
}
_PRECISE_NORMS = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
# The compiler's defaults. Unless told, the plugin would pass the count of whatever NPU this machine has.
_TILES = {"3720": 2, "4000": 4, "5010": 3}
SIZE_STEP, _CHUNK = 64, 1024
FAMILIES = {"3720": ("Meteor Lake", "Arrow Lake"), "4000": ("Lunar Lake",), "5010": ("Panther Lake",)}
# By the number of a Core Ultra processor, such as 155H or 258V.
_PROCESSORS = {r"2\d\dV": "4000", r"[12]\d\d[A-Z]*": "3720", r"3\d\d[A-Z]*": "5010"}


def parse_platform(text: str) -> str:
    """The compiler's number for "4000", "NPU4000", "Lunar Lake" or "Intel(R) Core(TM) Ultra 7 258V"."""
    letters = re.sub(r"[\W_]", "", text).upper().removeprefix("NPU")
    for platform, names in FAMILIES.items():
        if letters in (platform, *(name.replace(" ", "").upper() for name in names)):
            return platform
    if processor := re.search(r"(?:^|ULTRA[ _-]*X?[579][ _-]*(?:PROCESSOR )?)(\d{3}[A-Z]*)\b", text.strip().upper()):
        for pattern, platform in _PROCESSORS.items():
            if re.fullmatch(pattern, processor[1]):
                return platform
    known = ", ".join(map(describe_platform, FAMILIES))
    raise OptionError(f"There is no NPU platform {text!r}; choose {known}, or name a processor: Core Ultra 7 258V.")


def describe_platform(platform: str) -> str:
    return f"{platform} ({' and '.join(FAMILIES[platform])})" if platform in FAMILIES else platform


def present_platform() -> str | None:
    """That of this machine's NPU, if it has one with a driver."""
    core = late.ov.Core()
    has_npu = any(device.startswith("NPU") for device in core.available_devices)
    return str(core.get_property("NPU", "DEVICE_ARCHITECTURE")) if has_npu else None


def pipeline(prompt: int, response: int = DEFAULT_RESPONSE) -> Properties:
    """What `LLMPipeline` gives to `compile_model`."""
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": 0,
        "NPUW_LLM_SEQ_LEN_DIM": 2,
        "NPUW_LLM_MAX_PROMPT_LEN": prompt,
        "NPUW_LLM_MIN_RESPONSE_LEN": response,
    }


def for_absent_npu(platform: str, compressed_weights: bool = True) -> Properties:
    """What the plugin would choose on seeing that NPU."""
    properties: Properties = {
        "NPU_PLATFORM": platform,
        "NPU_COMPILER_TYPE": "PLUGIN",
        "NPU_TILES": _TILES[platform],
        "NPU_COMPILATION_MODE_PARAMS": _PRECISE_NORMS + (" optimization-level=3" if platform == "4000" else ""),
    }
    if compressed_weights:
        properties |= COMPRESSED_WEIGHTS | {"NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES"}
    return properties


def for_vlm(device: str, properties: Properties, others: Properties | None = None) -> Properties:
    """`VLMPipeline` runs only its language model on the NPU, and the other models would refuse the NPU's properties."""
    by_device = {name: each for name, each in ((device, properties), ("AUTO", others)) if each}
    return {"DEVICE_PROPERTIES": by_device} if device == "NPU" and by_device else properties


def needed_by(backends: Mapping[str, Any]) -> Properties:
    """Those without which this export does not load. `backends` is the manifest's."""
    return dict(backends["npu"]["properties"]) if "npu" in backends else {}


def npu_obstacle(task: str, backends: Mapping[str, Any]) -> str | None:
    """Why an export does not run on the NPU."""
    if task == "rerank":
        return "GenAI runs no reranker there"
    return backends["npu"]["note"] if "npu" in backends and not backends["npu"]["supported"] else None


def response_room(manifest: Mapping[str, Any]) -> int:
    most = manifest["backends"].get("npu", {}).get("most_tokens")
    return SIZE_STEP if most and most <= DEFAULT_RESPONSE else DEFAULT_RESPONSE


def longest_prompt(manifest: Mapping[str, Any]) -> int:
    """That the pipeline may be built for. A graph that would be wrong beyond its context refuses to load for more."""
    context = manifest["context_length"]
    most = manifest["backends"]["npu"]["most_tokens"] if "npu" in manifest["backends"] else context + DEFAULT_RESPONSE
    if not most:
        return max(context, DEFAULT_PROMPT)
    step = SIZE_STEP if (room := most - response_room(manifest)) <= _CHUNK else _CHUNK
    return max(room // step * step, SIZE_STEP)


def checked_limit(tokens: object, most: int) -> int:
    """The value of --max-prompt, as the pipeline will round it."""
    if not (isinstance(tokens, int) and 0 < tokens <= most):
        raise OptionError(f"The longest prompt cannot be {tokens!r}; this export takes from 1 to {most:,} tokens.")
    return rounded_limit(tokens)


def rounded_limit(tokens: int) -> int:
    """The limit that the pipeline builds when it is asked for `tokens`."""
    step = SIZE_STEP if tokens <= _CHUNK else _CHUNK
    return -(-tokens // step) * step
