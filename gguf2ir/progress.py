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
        self.codes: dict[str, str] = {}  # of the notices, by their text
        self._on_progress = on_progress
        self._lock = threading.Lock()

    @property
    def notices(self) -> list[str]:
        return list(self.codes)

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._on_progress is not None:
            with self._lock:
                self._on_progress(Progress(stage, done, total))

    def notice(self, *texts: str, code: str) -> None:
        """A text may be reworded at any time, so programs go by the `code`."""
        with self._lock:
            self.codes.update(dict.fromkeys(texts, code))


class PartReporter(Reporter):
    """Passes everything on, with the part's name before each code, and with a `label` for the user if it has one."""

    def __init__(self, outer: Reporter, part: str, label: str = "") -> None:
        super().__init__()
        self._outer, self._part, self._label = outer, part, label

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self._outer.progress(f"{stage} ({self._label.lower()})" if self._label else stage, done, total)

    def notice(self, *texts: str, code: str) -> None:
        if code not in self._outer.codes.values() or not self._label:  # It has been said of the model already.
            labelled = (f"{self._label}: {text}" if self._label else text for text in texts)
            self._outer.notice(*labelled, code=f"{self._part}.{code}")
