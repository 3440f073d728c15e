"""Why llama.cpp stopped: the model, the way that it was compiled, or the machine's memory."""

import re
import signal
from collections.abc import Iterable

from gguf2ir.errors import Gguf2irError, InstallationError, SourceError

_KILLED = -9  # How Linux ends a process when memory runs out.
_WINDOWS_ILLEGAL_INSTRUCTION = 0xC000001D
_BUILT_FOR_ANOTHER_PROCESSOR = (
    "llama.cpp met an instruction that this processor lacks, so llama-cpp-python was compiled for another; "
    "uninstall it, then install gguf2ir again with pip's `--no-cache-dir --no-binary llama-cpp-python`."
)


def cause_of_death(status: int, last_words: Iterable[bytes]) -> Gguf2irError:
    if status in (-signal.SIGILL, _WINDOWS_ILLEGAL_INSTRUCTION):
        return InstallationError(_BUILT_FOR_ANOTHER_PROCESSOR)
    if status == _KILLED:
        return Gguf2irError(
            "llama.cpp was killed, most likely for lack of memory; close other programs, or take a smaller model."
        )
    lines = [line.decode(errors="replace").strip() for line in last_words if line.strip()]
    cause = re.sub(r"^\S*[/\\](?=[\w.-]+:\d+:)", "", lines[-1]) if lines else f"exit status {status}"
    return SourceError(
        f"llama.cpp stopped on this model ({cause}); its metadata may contradict its tensors, "
        "so download or convert it again."
    )


def trapped_illegal_instruction(error: Exception) -> InstallationError | None:
    """On Windows the process survives one: ctypes raises an OSError, with the status as a signed number."""
    if getattr(error, "winerror", None) == _WINDOWS_ILLEGAL_INSTRUCTION - 2**32:
        return InstallationError(_BUILT_FOR_ANOTHER_PROCESSOR)
    return None
