"""How long work tells its caller where it stands."""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of a stage are finished. `total` is None where the length is unknown."""

    stage: str
    done: int = 0
    total: int | None = None


class Reporter:
    """Passes progress on, one call at a time from any thread, and collects the notices for the user."""

    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self.notices: list[str] = []
        self._on_progress = on_progress
        self._lock = threading.Lock()

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._on_progress is not None:
            with self._lock:
                self._on_progress(Progress(stage, done, total))

    def notice(self, *texts: str) -> None:
        with self._lock:
            self.notices += [text for text in dict.fromkeys(texts) if text not in self.notices]
