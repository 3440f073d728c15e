"""The progress line on a terminal."""

import time

from gguf2ir import Progress
from gguf2ir.cli.terminal import ProgressDisplay


def test_a_sentence_stays_and_a_stage_is_overwritten(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with ProgressDisplay() as display:
        for stage in ("Loading", "This will take long.", "Working"):
            display(Progress(stage))
    lines = capsys.readouterr().err.split("\n")
    assert [line.rstrip("\r").rpartition("\r")[2].strip() for line in lines] == ["This will take long.", ""]


def test_a_stage_that_reports_nothing_shows_its_seconds(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("gguf2ir.cli.terminal._SECONDS_BEFORE_ESTIMATE", 0.2)
    with ProgressDisplay() as display:
        display(Progress("Compiling"))
        deadline = time.monotonic() + 60
        while "s so far" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.05)
