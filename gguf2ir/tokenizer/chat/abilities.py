"""Which shapes of message a template can read, and what llama.cpp's server therefore hands to it."""

from dataclasses import dataclass, replace

from jinja2 import nodes

from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.conversations import TOOLS, Conversation, Json, tool_turns
from gguf2ir.tokenizer.chat.engines import JINJA, Jinja, RenderError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FIRST, _SECOND = "Alfa one", "Bravo two"
_USER = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Abilities:
    system_role: bool
    developer_role: bool
    part_roles: tuple[str, ...]  # Their content may be a list of parts.
    needs_parts: bool  # And then it must be.
    object_arguments: bool
    text_arguments: bool
    tool_results: bool

    @property
    def tool_calls(self) -> bool:
        return self.object_arguments or self.text_arguments


def abilities_of(template: Jinja, source: str) -> Abilities:
    def rendered(messages: list[Json], tools: list[Json] | None = None) -> str:
        for absent in ({}, {"tools": None, "documents": None}):
            try:
                return template.render(Conversation("", messages, (), tools), **absent)
            except RenderError:
                continue
        return ""

    needs_parts = _FIRST not in rendered([_USER | {"content": _FIRST}])
    needs_parts &= _FIRST in rendered([_USER | {"content": _parts(_FIRST)}])
    user: Json = _USER | {"content": _parts("Hello")} if needs_parts else _USER

    def as_role(role: str, content: str | list[Json]) -> str:
        message: Json = {"role": role, "content": content}
        if role == "tool":
            _, call, result = tool_turns(as_text=False)
            return rendered([user, call, result | message], TOOLS)
        return rendered({"user": [message], "assistant": [user, message, user]}.get(role, [message, user]))

    def reads_parts(role: str) -> bool:
        one, two = as_role(role, _parts(_FIRST)), as_role(role, _parts(_FIRST, _SECOND))
        if needs_parts:
            return _FIRST in one and _FIRST not in as_role(role, _FIRST)
        return one == as_role(role, _FIRST) and _FIRST in two and _SECOND in two

    part_roles = tuple(filter(reads_parts, _ROLES))

    def has_role(role: str) -> bool:
        return role in part_roles or _FIRST in as_role(role, _FIRST)

    def called(as_text: bool) -> str:
        _, call, result = tool_turns(as_text)
        chats = ([user, call | {"content": content}, result] for content in ("", None))
        return "".join(rendered(messages, tools) for messages in chats for tools in (None, TOOLS))

    with_object, with_text = called(as_text=False), called(as_text=True)
    prints_python = "{'city'" in with_object and '{"city"' in with_text  # It writes whatever it is given.
    names_developer = any(constant.value == "developer" for constant in JINJA.parse(source).find_all(nodes.Const))
    return Abilities(
        system_role=has_role("system"),
        developer_role=names_developer and has_role("developer"),
        part_roles=part_roles,
        needs_parts=needs_parts,
        object_arguments="Bern" in with_object and not prints_python,
        text_arguments='"Bern"' in with_text,
        tool_results="18 °C" in with_object + with_text,
    )


def served(conversation: Conversation, abilities: Abilities, chat: ChatSettings) -> Conversation:
    """The reference for the preamble, which does this in Jinja."""
    messages = conversation.parsed or conversation.messages
    own = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    default = [{"role": "system", "content": chat.system_prompt}] if chat.system_prompt else []
    tidied: list[Json] = []
    waiting = ""
    for given in (*(own or default), *chat.examples, *messages[len(own) :]):
        message = {key: value for key, value in given.items() if value not in (None, [])}
        role = "system" if given["role"] == "developer" and not abilities.developer_role else given["role"]
        content = message.get("content", "")
        is_joined = role == "system" and not abilities.system_role
        if isinstance(content, list) and (role not in abilities.part_roles or len(content) == 1):
            content = "\n".join(part["text"] for part in content)
        if is_joined:
            waiting += content + "\n"
            continue
        if waiting:
            content, waiting = waiting + content if isinstance(content, str) else _parts(waiting) + content, ""
        if abilities.needs_parts and role in abilities.part_roles and isinstance(content, str):
            content = _parts(content)
        tidied.append(message | {"role": role, "content": content})
    return replace(conversation, messages=tidied, tools=conversation.tools and list(map(_tidy, conversation.tools)))


def _tidy(tool: Json) -> Json:
    function = {key: tool["function"][key] for key in ("name", "description", "parameters")}
    return {"type": "function", "function": function}


def _parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
