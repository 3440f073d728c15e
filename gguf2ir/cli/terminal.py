"""Write to a terminal, which must never take a model's text for its own commands."""

import errno
import io
import json
import os
import re
import shutil
import sys
import time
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


def echo_table(rows: list[list[str]]) -> None:
    """The first column is aligned on the left, and the others on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        echo("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
    echo()


def echo_json(content: dict[str, Any]) -> None:
    _write(json.dumps(content, indent=2) + "\n")


class ProgressDisplay:
    """A progress callback: one changing line on a terminal, and a line for each stage in a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._starts: dict[str, tuple[float, int]] = {}
        self._last_shown = 0.0
        self._width = 0

    def __call__(self, progress: Progress) -> None:
        now, is_new = time.monotonic(), progress.stage not in self._starts
        started, done_at_start = self._starts.setdefault(progress.stage, (now, progress.done))
        if not is_new and now - self._last_shown < (0.1 if self._is_terminal else _SECONDS_BETWEEN_LOG_LINES):
            return
        self._last_shown = now
        line = " ".join(as_text(progress.stage).split())
        if progress.total and not is_new:
            line += f" {progress.done / progress.total:.0%}"
            if now - started > _SECONDS_BEFORE_ESTIMATE and progress.done > done_at_start:
                left = (now - started) * (progress.total - progress.done) / (progress.done - done_at_start)
                line += f", {left / 60:.0f} min left" if left > 100 else f", {left:.0f} s left"
        elif now - started > _SECONDS_BEFORE_ESTIMATE:
            line += f", {now - started:.0f} s so far"
        if not self._is_terminal:
            click.echo(line, err=True)
        elif progress.stage.endswith("."):  # A sentence, such as an estimate of the time, stays to be read.
            self._redraw("")
            click.echo(line, err=True)
        else:
            self._redraw(line[1 - shutil.get_terminal_size().columns :])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._redraw("")

    def _redraw(self, line: str) -> None:
        click.echo(f"\r{line:{self._width}}\r", err=True, nl=False)
        self._width = len(line)
