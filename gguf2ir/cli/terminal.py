"""Write to a terminal, which must never take a model's text for its own commands."""

import errno
import io
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Container
from contextlib import suppress
from typing import Any, Self

import click

from gguf2ir.errors import OutputError
from gguf2ir.progress import Progress

# Control characters other than tab and line feed, and the marks that reverse the direction of text.
_COMMANDING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LABEL_WIDTH = 10
_SECONDS_BETWEEN_LOG_LINES = 15
_SECONDS_BEFORE_ESTIMATE = 2


def use_utf8_for_pipes() -> None:
    """On Windows, Python gives pipes and files a code page, which lacks most of Unicode and misreads UTF-8."""
    for stream, errors in ((sys.stdin, "strict"), (sys.stdout, "backslashreplace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty() and not os.environ.get("PYTHONIOENCODING"):
                with suppress(io.UnsupportedOperation):  # The program that calls this has read from it.
                    stream.reconfigure(encoding="utf-8", errors=errors)
            elif stream is not sys.stdin:
                stream.reconfigure(errors=errors)


def as_text(text: str) -> str:
    return _COMMANDING.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def echo(text: str = "", *, err: bool = False, newline: bool = True) -> None:
    _write(as_text(text) + "\n" * newline, err)


def echo_faintly(text: str) -> None:
    """To the standard error, and without a line's end. click leaves the style out where that is no terminal."""
    _write(click.style(as_text(text), dim=True), err=True)


def _write(text: str, err: bool = False) -> None:
    """A reader that has gone, as `more` may, ends the command quietly. click does that only for EPIPE."""
    try:
        click.echo(text, err=err, nl=False)
    except OSError as error:
        if error.errno == errno.EPIPE:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())  # for the last flush
        if error.errno == errno.EINVAL:  # Windows' word for it
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise OutputError(f"Cannot write the output: {error.strerror}.") from error


def echo_row(label: str, text: str) -> None:
    """One line of a summary, whatever `text` holds."""
    echo(f"  {label:{_LABEL_WIDTH}} {' '.join(text.splitlines())}")


def echo_table(rows: list[list[str]], left: Container[int] = (0,)) -> None:
    """The columns in `left` are aligned on the left, and the others on the right."""
    rows = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[n]) if n in left else cell.rjust(widths[n]) for n, cell in enumerate(row))
        echo("  ".join(cells).rstrip())
    echo()


def echo_json(content: dict[str, Any]) -> None:
    _write(json.dumps(content, indent=2) + "\n")


class ProgressDisplay:
    """A progress callback: one changing line on a terminal, and a line for each stage in a log.

    A sentence, such as an estimate of the time, stays to be read. A stage that reports nothing shows its seconds.
    """

    def __init__(self, only_if_slow: bool = False) -> None:
        self._is_terminal, self._only_if_slow = sys.stderr.isatty(), only_if_slow
        self._starts: dict[str, tuple[float, int]] = {}
        self._current: Progress | None = None
        self._last_shown = time.monotonic()
        self._width = 0
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __call__(self, progress: Progress) -> None:
        with self._lock:
            is_new, start = progress.stage not in self._starts, (time.monotonic(), progress.done)
            if progress.stage.endswith("."):
                if is_new:
                    self._starts[progress.stage] = start
                    self.say(" ".join(progress.stage.split()))
                return
            if is_new or not (progress.total or progress == self._current):  # A stage may come round again.
                self._starts[progress.stage] = start
            self._current = progress
            self._show(progress, is_new)

    def say(self, sentence: str) -> None:
        with self._lock:
            if self._width:
                self._redraw("")
            echo(sentence, err=True)

    def __enter__(self) -> Self:
        self._clock.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._clock.join()
        if self._width:
            self._redraw("")

    def _tick(self) -> None:
        while not self._ended.wait(0.5):
            with self._lock, suppress(OSError):  # The terminal may be gone.
                if self._current:
                    self._show(self._current, is_new=False)

    def _show(self, progress: Progress, is_new: bool) -> None:
        now, (started, done_at_start) = time.monotonic(), self._starts[progress.stage]
        if not is_new and now - self._last_shown < (0.1 if self._is_terminal else _SECONDS_BETWEEN_LOG_LINES):
            return
        is_slow = now - started > _SECONDS_BEFORE_ESTIMATE
        if self._only_if_slow and not is_slow:
            return
        self._last_shown = now
        line = " ".join(as_text(progress.stage).split())
        if progress.total and not is_new:
            line += f" {progress.done / progress.total:.0%}"
        if is_slow and progress.total and done_at_start < progress.done < progress.total:
            left = (now - started) * (progress.total - progress.done) / (progress.done - done_at_start)
            line += f", {left / 60:.0f} min left" if left > 100 else f", {left:.0f} s left"
        elif is_slow:
            line += f", {now - started:.0f} s so far"
        if self._is_terminal:
            self._redraw(line[1 - shutil.get_terminal_size().columns :])
        else:
            click.echo(line, err=True)

    def _redraw(self, line: str) -> None:
        click.echo(f"\r{line:{self._width}}\r", err=True, nl=False)
        self._width = len(line)
