"""How `chat` shows an answer. Only the answer itself goes to the standard output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_faintly
from gguf2ir.progress import Progress
from gguf2ir.tokenizer.chat.replies import Reasoning, Text


class Transcript:
    def __init__(self) -> None:
        self._waiting = ExitStack()
        self._display: ProgressDisplay | None = None
        self._is_reasoning = False

    def tell(self, sentence: str) -> None:
        self._display.say(sentence) if self._display else echo(sentence, err=True)

    @contextmanager
    def waiting(self, stage: str, is_brief: bool = True) -> Iterator[None]:
        """The stage is shown until the first piece is written; one that `is_brief` as a rule, only if it is not."""
        self._display = self._waiting.enter_context(ProgressDisplay(only_if_slow=is_brief))
        self._display(Progress(stage))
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

    def _stop_waiting(self) -> None:
        self._display = None
        self._waiting.close()
