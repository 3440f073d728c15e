"""How a model marks up its answers, learnt from what its template writes around sample answers.

llama.cpp's server does this too. It lets the markup's control tokens through, and splits each answer into reasoning and
content, which is what a client sends back. GenAI sends the raw text back.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix

from jinja2 import nodes

from gguf2ir.tokenizer.chat.conversations import (
    FED_BACK,
    REASONING_KEYS,
    THINKING,
    TOOLS,
    Conversation,
    Json,
    tool_calls,
)
from gguf2ir.tokenizer.chat.engines import JINJA, Jinja, RenderError

_QUESTION, _REASONING, _CONTENT = "What is ping?", "It wants pong", "Pong it is"
_USER = {"role": "user", "content": _QUESTION}
_ANSWER = {"role": "assistant", "content": _CONTENT}
_REASONING_PART = [{"type": "thinking", "thinking": _REASONING}, {"type": "text", "text": _CONTENT}]
_LONGEST_CALL = 2000
_TAG = r"<[^<>]*>|\[[^\[\]]*\]"
_THINKING_TAG = re.compile(r"(?i)[<\[][/|]*think\w*\|?[>\]]")  # Some templates name theirs only in a system prompt.


@dataclass(frozen=True)
class AnswerFormat:
    """An answer is `content_start` content `content_end`, after any `reasoning_start` reasoning `reasoning_end`."""

    content_start: str = ""
    content_end: str = ""
    reasoning_key: str = ""  # Where the template looks for a message's reasoning, if it does.
    reasoning_start: str = ""
    reasoning_end: str = ""
    prompt_starts_reasoning: bool = False  # So an answer may lack `reasoning_start`.
    requires_reasoning: bool = False  # The template raises an error on an answer without that key.

    def conversations(self) -> Iterator[Conversation]:
        """Second turns, each after an answer as the model would write it."""
        content, key = self.content_start + _CONTENT + self.content_end, self.reasoning_key
        answers = {content: _ANSWER | ({key: ""} if self.requires_reasoning else {})}
        if key:
            for start in {self.reasoning_start, "" if self.prompt_starts_reasoning else self.reasoning_start}:
                answers[start + _REASONING + self.reasoning_end + content] = _ANSWER | {key: _REASONING}
            if self.reasoning_start:  # One that max_new_tokens cut short.
                answers[self.reasoning_start + _REASONING] = _ANSWER | {key: _REASONING, "content": ""}
        for text, parsed in sorted(answers.items()):
            raw = [_USER, _ANSWER | {"content": text}, _USER]
            yield Conversation(FED_BACK, raw, (_QUESTION,), parsed=[_USER, parsed, _USER])


class AnswerSamples:
    """`stops` are the texts of the tokens that end generation."""

    def __init__(self, template: Jinja, stops: Collection[str]) -> None:
        self._template, self._stops = template, stops
        self._prompts = [self._after_question(None, variables) for variables in ({}, *THINKING.values())]
        self._plain = self._after_question(_ANSWER)
        self._reasoned = {key: self._after_question(_ANSWER | {key: _REASONING}) for key in REASONING_KEYS}
        turns = [text for text in (self._plain, *self._reasoned.values()) if _CONTENT in text]
        prompts = list(filter(None, self._prompts[:2]))  # Turning thinking off may change the question itself.
        # What comes between a question and any answer, such as "<|im_end|>\n<|im_start|>assistant\n".
        self._header = common_start([*prompts, *turns]) if turns and prompts else None
        self.format = AnswerFormat() if self._header is None else self._format(turns[0])

    @property
    def calls_need_null(self) -> bool:
        """Whether the template writes tool calls only in a message whose content is null."""
        with_text, with_null = (
            any("get_weather" in self._after_question(call | {"content": content}) for call in tool_calls())
            for content in ("", None)
        )
        return with_null and not with_text

    @property
    def calls_have_one_text(self) -> bool:
        """Whether the template raises an error on tool calls that have both reasoning and content."""
        reasoned = [call | {self.format.reasoning_key: _REASONING} for call in tool_calls()]
        with_one, with_both = (any(self._after_question(x | {"content": c}) for x in reasoned) for c in ("", _CONTENT))
        return with_one and not with_both

    @property
    def ending(self) -> str:
        """What follows the text of an answer, unless that is wrapped in markup."""
        return "" if self.format.content_start.strip() else self._plain.partition(_CONTENT)[2]

    def tool_call(self) -> str:
        """An answer that calls a tool; empty if the template writes none."""
        calls = (call | {"content": content} for call in tool_calls() for content in ("", None))
        answers = (self._answer(self._after_question(call)) for call in calls)
        return next((text[:_LONGEST_CALL] for text in answers if "Bern" in text), "")

    def markup(self, source: str) -> str:
        """Text that holds every tag which the template writes inside an answer, or looks for in one."""
        if self._header is None:
            return ""
        answers: list[Json] = [_ANSWER | {"content": _REASONING_PART}]
        for extras in (dict.fromkeys(REASONING_KEYS, _REASONING), {"content": None}):
            answers += [call | extras for call in tool_calls()]
        ending = self._plain.partition(_CONTENT)[2]
        texts = [
            *(text for text in self._prompts if text.startswith(self._header)),
            *self._reasoned.values(),
            *map(self._after_question, answers),
        ]
        texts = [self._until_stop(self._answer(text).removesuffix(ending)) for text in texts]
        wrapping = [self.format.content_start, self.format.content_end] if self.format.content_start.strip() else []
        return "\n".join((*texts, *wrapping, *_separators(source), *_THINKING_TAG.findall(source)))

    def _format(self, turn: str) -> AnswerFormat:
        before, _, after = self._answer(turn).partition(_CONTENT)
        end = self._until_stop(after)
        plain = AnswerFormat(before, end.strip() if before.strip() or end != after else "")
        key, start, between = next(self._reasoning_markers(), ("", "", ""))
        if not between.strip():
            return plain
        if between.strip() in before:  # The template gives a plain answer an empty reasoning.
            before = ""
        if not start.strip() and (self._header or "").rstrip().endswith(opening := between.strip().replace("/", "", 1)):
            start = opening  # The prompt always writes it, but an application's own history may have it too.
        return replace(
            plain,
            content_start=before,
            reasoning_key=key,
            reasoning_start=start if start.strip() else "",
            reasoning_end=between.removesuffix(before),
            prompt_starts_reasoning=any(start.strip() in prompt for prompt in self._prompts),
            requires_reasoning=not self._plain,
        )

    def _reasoning_markers(self) -> Iterator[tuple[str, str, str]]:
        """A key, and the text before and after the reasoning."""
        for key, text in self._reasoned.items():
            if found := re.match(f"(?s)(.*){_REASONING}(.*){_CONTENT}", self._answer(text)):
                yield key, found[1], found[2]
        for key in REASONING_KEYS:  # Some templates keep only the reasoning that leads to a tool call.
            for call in tool_calls():
                text = self._answer(self._after_question(call | {key: _REASONING}))
                if found := re.match(rf"(?s)(.*){_REASONING}(\s*(?:{_TAG}))", text):
                    yield key, found[1], found[2]

    def _after_question(self, answer: Json | None, variables: Json = THINKING["on"]) -> str:
        """With no answer, the generation prompt. Empty if the template raises an error."""
        messages, tools = [_USER, answer] if answer else [_USER], TOOLS if "tool_calls" in (answer or ()) else None
        try:
            text = self._template.render(Conversation("", messages, (), tools, variables, not answer))
        except RenderError:
            return ""
        return text.rpartition(_QUESTION)[2] if _QUESTION in text else ""

    def _answer(self, text: str) -> str:
        """What follows the header. A tool call's may differ from it."""
        return text.removeprefix(common_start([self._header or "", text]))

    def _until_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]


def common_start(texts: list[str]) -> str:
    """It ends between tags or words."""
    return "".join(commonprefix([re.findall(rf"(?s){_TAG}|\w+|.", text) for text in texts]))  # noqa: RUF071 (no paths)


def _separators(source: str) -> Iterator[str]:
    """As in `content.split('</think>')`."""
    for call in JINJA.parse(source).find_all(nodes.Call):
        match call:
            case nodes.Call(node=nodes.Getattr(attr="split" | "rsplit"), args=[nodes.Const(value=str(text)), *_]):
                yield text
