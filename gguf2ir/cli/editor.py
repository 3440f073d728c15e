"""The line that a person types into. Its history is never written to the disk."""

from collections.abc import Iterable
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle


class Editor:
    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()
        keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        keys.add("c-c")(_clear_or_interrupt)
        self._session: PromptSession[Any] = PromptSession(
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            completer=_Commands(list(commands)),
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C on an empty line."""
        return self._session.prompt()


def _clear_or_interrupt(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset(append_to_history=True)
    else:
        event.app.exit(exception=KeyboardInterrupt)


class _Commands(Completer):
    def __init__(self, names: list[str]) -> None:
        self._names, self._paths = names, PathCompleter(expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        text = document.text_before_cursor
        if text.startswith("/image "):
            return self._paths.get_completions(Document(text.removeprefix("/image ")), complete_event)
        return [Completion(name, -len(text)) for name in self._names if text and name.startswith(text)]
