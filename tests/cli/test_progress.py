"""The progress line on a terminal."""

from gguf2ir import Progress
from gguf2ir.cli.terminal import ProgressDisplay


def test_a_sentence_stays_and_a_stage_is_overwritten(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with ProgressDisplay() as display:
        for stage in ("Loading", "This will take long.", "Working"):
            display(Progress(stage))
    lines = capsys.readouterr().err.split("\n")
    assert [line.rstrip("\r").rpartition("\r")[2].strip() for line in lines] == ["This will take long.", ""]
