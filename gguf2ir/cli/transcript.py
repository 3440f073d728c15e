"""How `chat` shows an answer. Only the answer itself goes to the standard output."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_faintly
from gguf2ir.progress import Progress
from gguf2ir.tokenizer.chat.replies import Reasoning, Text


class Transcript:
    def __init__(self) -> None:
        self._waiting, self._stage = ExitStack(), ""
        self._is_reasoning = False

    def tell(self, sentence: str) -> None:
        stage = self._stage
        self._stop_waiting()
        echo(sentence, err=True)
        if stage:
            self._wait(stage)

    @contextmanager
    def waiting(self, stage: str) -> Iterator[None]:
        """The stage is shown if it takes long, until the first piece is written."""
        self._wait(stage)
        try:
            yield
        finally:
            self._stop_waiting()
            self._is_reasoning = False

    def write(self, piece: Text | Reasoning) -> None:
        self._stop_waiting()
        text = piece.text.replace("\r", "")
        if isinstance(piece, Reasoning):
            echo_faintly(text if self._is_reasoning else f"[reasoning]\n{text}")
        else:
            if self._is_reasoning:
                echo_faintly("\n[end of reasoning]\n\n")
            echo(text, newline=False)
        self._is_reasoning = isinstance(piece, Reasoning)

    def _wait(self, stage: str) -> None:
        if sys.stderr.isatty():
            self._stage = stage
            self._waiting.enter_context(ProgressDisplay(only_if_slow=True))(Progress(stage))

    def _stop_waiting(self) -> None:
        self._stage = ""
        self._waiting.close()
