"""Tokens as text, as soon as it is certain.

GenAI's streamer lags three tokens behind and decodes the whole line for each, and its stop strings keep whole tokens.
"""

import functools
from collections.abc import Callable, Sequence

import openvino_genai as genai

Spell = Callable[[tuple[int, ...]], str]
_BYTES_OF_A_CHARACTER = 4


def speller(tokenizer: genai.Tokenizer) -> Spell:
    """Decodes after another token, as a tokenizer from --tokenizer may drop a space that begins the text."""
    before = tokenizer.encode("a", add_special_tokens=False).input_ids.data[0].tolist()
    skipped = len(tokenizer.decode(before))
    return functools.lru_cache(2**16)(lambda tokens: tokenizer.decode([*before, *tokens])[skipped:])


class Decoder:
    def __init__(self, spell: Spell, stop_strings: Sequence[str]) -> None:
        self._spell, self._stops = spell, stop_strings
        self._tokens: tuple[int, ...] = ()  # They end in the middle of a character.
        self._given = 0  # characters of those tokens
        self._held = ""  # It may begin a stop string.
        self.stop_string: str | None = None

    def add(self, token: int) -> str:
        self._tokens += (token,)
        text = self._spell(self._tokens)
        whole = max(len(text.rstrip("\ufffd")), len(text) - _BYTES_OF_A_CHARACTER, self._given)
        new, self._given = text[self._given : whole], whole
        if whole == len(text):
            self._tokens, self._given = (), 0
        return self._until_stop(self._held + new)

    def rest(self) -> str:
        return "" if self.stop_string else self._held + self._spell(self._tokens)[self._given :]

    def _until_stop(self, text: str) -> str:
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            place, self.stop_string = min(found)
            return text[:place]
        places = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        place = next(places, len(text))
        self._held = text[place:]
        return text[:place]
