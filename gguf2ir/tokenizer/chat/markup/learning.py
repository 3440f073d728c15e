"""Learns a model's syntax by comparing what its template writes for sample answers. This runs in the sandbox."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from gguf2ir.tokenizer.chat.markup.known import known_format
from gguf2ir.tokenizer.chat.markup.samples import CONTENT, IDS, KEYS, NAMES, REASONING, TOOLS, Calls, Samples
from gguf2ir.tokenizer.chat.markup.syntax import ID, INDEX, KEY, NAME, TAG, Argument, Around, CallSyntax, Syntax
from gguf2ir.tokenizer.chat.replies import Call, ReplyFormat

_THINK = Around("<think>", "</think>")
_CLOSING_THOUGHT = re.compile(r"(?i)</(?:\w+[:|])?think(?:ing)?(?::\w+)?>|\[/think\]")
_LONGEST_MARKUP = 400
_VALUE = "Quebec"
# A value of each type, and a pattern for all the ways to write it. Some templates wrap a string of several lines.
_VALUES: tuple[tuple[str, Any, str], ...] = (
    ("string", _VALUE, _VALUE),
    ("string", f"{_VALUE}\n<{_VALUE}", rf"{_VALUE}\s<{_VALUE}"),
    ("integer", 73519, "73519"),
    ("number", 73519.5, r"73519\.50*"),
    ("boolean", True, '[Tt]rue(?!")'),
    ("array", [73519], r"\[\s*73519\s*\]"),
    ("object", {"inner": 73519}, r"\{\W*inner\W*73519\s*\}"),
    ("null", None, 'null(?!")|None'),
)
_NO_ARGUMENTS: Calls = {NAMES[0]: {}}
_TRIALS: tuple[Calls, ...] = (
    {NAMES[0]: {KEYS[0]: "two words,\n  and é", KEYS[1]: "12", "count": -3, "share": 0.25, "flag": False}},
    {NAMES[0]: {"items": ["a b", 1, {"c": True}], "table": {"d": ["e"], "f": {}}}},
    _NO_ARGUMENTS,
)
_TWO_CALLS: Calls = {NAMES[0]: {"count": 1}, NAMES[1]: {KEYS[0]: _VALUE}}


def learn_syntax(samples: Samples, source: str) -> Syntax:
    """Calls are left out unless samples of them are read back rightly."""
    known = known_format(samples.whole_chat())
    if known and known.is_whole:
        return known.syntax.rewritten(samples.decoded)
    syntax = _without_calls(samples, source)
    for calls in _call_syntaxes(samples, syntax):
        if not calls.head.strip():  # Nothing would mark a call.
            continue
        if _reads_back(samples, tried := _with_text_before(samples, replace(syntax, calls=(calls,)))):
            syntax = tried
            break
    if known and all(each.is_bare for each in syntax.calls):  # Those may be GenAI's own invention.
        syntax = replace(syntax, calls=known.syntax.rewritten(samples.decoded).calls + syntax.calls)
    return syntax


def _without_calls(samples: Samples, source: str) -> Syntax:
    """Many templates drop reasoning, and show its tags only in the prompt or where they look for them."""
    shown = _shown_reasoning(samples)
    named = (Around(end.replace("/", "", 1), end) for end in _CLOSING_THOUGHT.findall(source + samples.prompt))
    by_start = {each.start.strip(): each for each in reversed((*shown, *named))}
    reasoning = [each for each in reversed(by_start.values()) if samples.decoded(each.end).strip()][:4]
    before, has_content, after = samples.answer({}, CONTENT, REASONING).partition(CONTENT)
    start = _after_reasoning(before, reasoning) if has_content else ""
    starts, ends = ((text,) if text.strip() and len(text) < _LONGEST_MARKUP else () for text in (start, after))
    return Syntax(
        reasoning=(*reasoning, *([] if _THINK.start in by_start else [_THINK])),
        text_starts=starts,
        text_end="".join(ends).rstrip(),
        breaks=tuple(dict.fromkeys((*ends, *(each.end for each in shown if starts)))),
        reasons=bool(reasoning),
    )


def _shown_reasoning(samples: Samples) -> tuple[Around, ...]:
    """Its end is what follows it, less what comes before an answer without it."""
    for calls, content, marker in (({}, CONTENT, CONTENT), (_NO_ARGUMENTS, "", NAMES[0])):
        start, is_shown, rest = samples.answer(calls, content, REASONING).partition(REASONING)
        between, is_followed, _ = rest.partition(marker)
        if not (is_shown and is_followed and between.strip()):
            continue
        plain = samples.answer(calls, content).partition(marker)[0]
        end = between.removesuffix(_common_end(between, plain))
        if not end.strip():  # The template gives a plain answer an empty reasoning.
            end = _closer(start or samples.prompt, between)
        start = start if start.strip() else _opener(samples.prompt, end)
        if start.strip() and end.strip() and len(start + end) < _LONGEST_MARKUP:
            return (Around(start, end),)
    return ()


def _closer(opened: str, text: str) -> str:
    """The first tag of the text, or as far as it repeats the end of what was `opened`, as in "close think sep"."""
    repeated = "".join(_words(opened.rstrip())[-2:])
    if repeated in text:
        return text[: text.index(repeated) + len(repeated)]
    return found[0] if (found := re.match(rf"\s*(?:{TAG})", text)) else text


def _opener(prompt: str, end: str) -> str:
    """The part of the prompt that begins the reasoning: the last tag, with any words after it or before it."""
    words = _words(prompt.rstrip())
    tags = [at for at, word in enumerate(words) if re.fullmatch(TAG, word)]
    if (opening := end.strip().replace("/", "", 1)) in prompt:
        return opening
    return "".join(words[tags[-len(re.findall(TAG, end)) or -1 :][0] :] if tags else words)


def _after_reasoning(text: str, reasoning: Sequence[Around]) -> str:
    """Some templates write an empty one where there is none."""
    lead = re.split(f"{CONTENT}|{re.escape(NAME)}|{_VALUE}", text)[0]
    rest = text.removeprefix(lead)
    for marks in reasoning:
        lead = lead.rpartition(marks.end.strip())[2].removeprefix(marks.start)
    return lead.rpartition(REASONING)[2] + rest


def _call_syntaxes(samples: Samples, syntax: Syntax) -> Iterator[CallSyntax]:
    one = _after_reasoning(_marked(samples.answer({NAMES[0]: {KEYS[0]: _VALUE}})), syntax.reasoning)
    two = _marked(samples.answer({name: {KEYS[0]: _VALUE} for name in NAMES}))
    if NAME not in one or _VALUE not in one or len(one) > 2 * _LONGEST_MARKUP:
        return
    as_json = rf'\{{\s*"{re.escape(KEY)}":\s*"{_VALUE}"\s*\}}'
    with suppress(ValueError):
        yield _around_arguments(CallSyntax(""), as_json, one, two)
    with suppress(ValueError):
        yield _around_arguments(*_separate_arguments(samples, one), one, two)


def _around_arguments(syntax: CallSyntax, arguments: str, one: str, two: str) -> CallSyntax:
    """`arguments` is a pattern. Raises ValueError unless it fits the text of one call once."""
    before, after = re.split(arguments, one)
    if len(parts := re.split(arguments, two)) != 3:
        return replace(syntax, head=before.lstrip("\n"), tail=after.rstrip())
    tail = _common_start(parts[1], after := parts[2])
    head = _common_end(between := parts[1].removeprefix(tail), before)
    opening, closing = before.removesuffix(head), after.removeprefix(tail)
    if not closing.strip():
        between, tail, closing = tail[len(tail.rstrip()) :] + between, tail.rstrip(), ""
    if not opening.strip():
        opening, head = "", head.lstrip("\n")
    return replace(
        syntax,
        opening=opening.lstrip("\n"),
        head=head,
        tail=tail,
        separator=between.removesuffix(head),
        closing=closing.rstrip(),
    )


def _separate_arguments(samples: Samples, one: str) -> tuple[CallSyntax, str]:
    """How each argument is written, and a pattern for the one in `one`. Raises ValueError if that is not clear."""
    before, after = one.split(_VALUE)
    pair = samples.answer({NAMES[0]: dict.fromkeys(KEYS, _VALUE)})
    _, between, _ = _marked(pair).split(_VALUE)
    end = _common_start(between, after)
    start = _common_end(between.removeprefix(end), before)
    if KEY not in start:
        raise ValueError
    head, tail = before.removesuffix(start), after.removeprefix(end)
    forms, true = [], "true"
    for kind, value, pattern in _VALUES:
        text = _marked(samples.answer({NAMES[0]: {KEYS[0]: value}}))
        around = rf"(?s){re.escape(head.lstrip())}(.*{re.escape(KEY)}.*?)({pattern})(.*){re.escape(tail)}"
        if found := re.search(around, text):
            forms.append(Argument(kind, found[1], found[3]))
            true = found[2] if kind == "boolean" else true
    syntax = CallSyntax(
        "",
        style="tags",
        arguments=tuple(dict.fromkeys(forms)),
        comma=between.removeprefix(end).removesuffix(start),
        true=true,
        sorts_keys=pair.find(KEYS[1]) < pair.find(KEYS[0]),
    )
    bare = next((form for form in forms if form.type == "integer" and not form.end.strip()), None)
    if bare:  # Nothing ends a number, so the ends of a string are its quotation marks.
        quote = "" if end in "\"'" else end
        syntax = replace(syntax, style="literals", arguments=(replace(bare, type="string"),), quote=quote)
    return syntax, re.escape(start + _VALUE + end)


def _with_text_before(samples: Samples, syntax: Syntax) -> Syntax:
    """Text beside calls may have other markup than text alone, and the calls may then open otherwise."""
    (calls,) = syntax.calls
    text = _after_reasoning(_marked(samples.answer({NAMES[0]: {KEYS[0]: _VALUE}}, CONTENT)), syntax.reasoning)
    start, _, rest = text.partition(CONTENT)
    opening, is_before, _ = rest.partition(calls.head)
    if not is_before or len(start + opening) > _LONGEST_MARKUP:
        return syntax
    if start.strip() and start not in syntax.text_starts:
        syntax = replace(syntax, text_starts=(*syntax.text_starts, start))
    if opening.strip() and opening.strip() != calls.opening.strip():
        syntax = replace(syntax, calls=(calls, replace(calls, opening=opening.lstrip("\n"))))
    return syntax


def _reads_back(samples: Samples, syntax: Syntax) -> bool:
    for calls in _TRIALS if syntax.calls[0].separator is None else (*_TRIALS, _TWO_CALLS):
        reader = ReplyFormat(syntax).reader("", TOOLS)
        pieces = reader.feed(samples.answer(calls)) + reader.finish(cut_off=False)
        if pieces != [Call(name, dict(arguments)) for name, arguments in calls.items()]:
            return False
    return True


def _marked(text: str) -> str:
    """With placeholders. A call's number stands after a colon or in quotation marks."""
    for words, placeholder in ((NAMES, NAME), (KEYS, KEY), (IDS, ID)):
        text = re.sub("|".join(words), placeholder, text)
    return re.sub(rf'(?<=")\d(?=")|(?<={re.escape(NAME)}:)\d', INDEX, text)


def _words(text: str) -> list[str]:
    """A tag is one, even where the text ends inside it."""
    return re.findall(r"(?s)<[^<>]*>?|\[/?[A-Z_ ]+\]|\$?\w+|.", text)


def _common_start(first: str, second: str) -> str:
    return "".join(commonprefix([_words(first), _words(second)]))  # noqa: RUF071 (these are not paths)


def _common_end(first: str, second: str) -> str:
    return "".join(reversed(commonprefix([_words(first)[::-1], _words(second)[::-1]])))  # noqa: RUF071
