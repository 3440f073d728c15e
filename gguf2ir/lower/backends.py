"""Which of GenAI's ways to run a model suit this one."""

from dataclasses import dataclass, field
from typing import Literal

Backend = Literal["sdpa", "pa", "npu"]


@dataclass(frozen=True)
class Support:
    supported: bool = True
    note: str = ""  # why not, or else a limit


@dataclass
class Backends:
    support: dict[Backend, Support] = field(
        default_factory=lambda: {"sdpa": Support(), "pa": Support(), "npu": Support()}
    )

    def exclude(self, backend: Backend, reason: str) -> None:
        if self.support[backend].supported:
            self.support[backend] = Support(False, reason)

    def limit(self, backend: Backend, note: str) -> None:
        current = self.support[backend]
        if current.supported and note not in current.note:
            self.support[backend] = Support(True, f"{current.note}; {note}".removeprefix("; "))
