"""What `verify` returns. Later releases may add fields and keys, and keep these."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Verification:
    """docs/verification.md lists the keys of each dictionary."""

    passed: bool  # there are no problems
    source: str
    output: Path
    name: str
    task: str
    profile: str
    device: str
    summary: str  # the loss, in plain words
    problems: list[str]
    notices: list[str]
    runs: list[dict[str, Any]]  # one for each backend, device and precision; the first is the CPU in f32
    llama_cpp: dict[str, Any]  # the same figures for llama.cpp as its users run it
    tokenizer: dict[str, Any]
    rules: list[dict[str, Any]]  # the device's rules that the IR breaks
    layers: list[dict[str, Any]]  # empty unless asked for
    first_divergence: str | None

    def to_dict(self) -> dict[str, Any]:
        """As `gguf2ir verify --json` prints it."""
        return asdict(self) | {"output": str(self.output)}
