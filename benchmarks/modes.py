"""The two ways in which the CPU plugin computes. oneDNN reads its instruction set once, so each has a process."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# An Intel laptop has these instructions, and computes in f32 with 8-bit activations. llama.cpp does not heed this.
MODES = {"laptop": "AVX2_VNNI", "native": "ALL"}
_VARIABLE = "ONEDNN_MAX_CPU_ISA"


def in_mode(mode: str, function: Callable[..., Result], *arguments: Any) -> Result:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _limit_instructions, (MODES[mode],)) as process:
        return process.submit(function, *arguments).result()


def plugin_properties() -> dict[str, Any]:
    """For the mode of this process. The plugin would choose bf16 by the processor, even if oneDNN may not use it."""
    return {"INFERENCE_PRECISION_HINT": "f32"} if os.environ.get(_VARIABLE) == MODES["laptop"] else {}


def _limit_instructions(instruction_set: str) -> None:
    os.environ[_VARIABLE] = instruction_set
