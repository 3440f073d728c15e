"""OpenAI's /v1/responses, without stored state."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from gguf2ir.generation.jobs import Finished, Generate, Json
from gguf2ir.server.dialect import Block, Dialect, sse
from gguf2ir.server.errors import ApiError
from gguf2ir.server.fields import (
    Count,
    Format,
    Function,
    History,
    Sampled,
    Shape,
    earlier_call,
    effort,
    required,
    text_as_part,
)
from gguf2ir.tokenizer.chat.replies import Call, Piece, Reasoning


class _Part(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal", "input_image"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: str = ""


class _Item(Shape):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Annotated[list[_Part], BeforeValidator(text_as_part)] = Field(
        [], validation_alias=AliasChoices("content", "output")
    )
    call_id: str = ""
    name: str = ""
    arguments: str = ""


class _Tool(Function):
    type: str
    name: str = ""


class _Chosen(Shape):
    type: Literal["function"]
    name: str


class _Text(Shape):
    unsupported = {"verbosity": ("medium",)}
    format: Format = Format(type="text")


class _Reasoning(Shape):
    effort: str | None = None


class _Request(Sampled):
    unsupported = {
        **Sampled.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
    }
    input: Annotated[list[_Item], BeforeValidator(lambda x: [{"content": x}] if isinstance(x, str) else x)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Chosen = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()


class Responses(Dialect):
    shape = _Request

    def __init__(self, request: _Request, model: str) -> None:
        super().__init__(request, model)
        self._sequence = itertools.count()

    def job(self, config: Mapping[str, Any]) -> Generate:
        request: _Request = self.request
        history, choice = History(), request.tool_choice
        if request.instructions:
            history.add_instructions(request.instructions)
        for item in request.input:
            _add(history, item)
        tools = [tool for tool in request.tools if tool.type == "function" and choice != "none"]
        return request.generate(
            history.chat(tools, effort(request.reasoning.effort)),
            config,
            max_tokens=request.max_output_tokens,
            schema=request.text.format.wanted,
            required_tools=required(tools, choice == "required", None if isinstance(choice, str) else choice.name),
            parallel_calls=request.parallel_tool_calls and isinstance(choice, str),
        )

    def whole(self, end: Finished) -> Json:
        usage = {
            "input_tokens": end.prompt_tokens,
            "output_tokens": end.new_tokens,
            "total_tokens": end.prompt_tokens + end.new_tokens,
        }
        is_cut = end.reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "output": [_item(block, is_done=True) for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage,
        }

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))

    def delta(self, piece: Piece, is_new_block: bool) -> Iterator[str]:
        index, block = len(self.blocks) - 1, self.blocks[-1]
        if is_new_block:
            yield from self._done(index - 1)
            yield self._event("output_item.added", output_index=index, item=_item(block, is_done=False))
            if not isinstance(piece, Call):
                yield self._event("content_part.added", **self._place(index), part=_part(block, ""))
        text = block.text if isinstance(piece, Call) else piece.text
        yield self._event(f"{_kind(block)}.delta", **self._place(index), delta=text, logprobs=[])

    def closing(self, end: Finished) -> Iterator[str]:
        yield from self._done(len(self.blocks) - 1)
        yield self._event((response := self.whole(end))["status"], response=response)

    def ping(self) -> str:
        """Codex counts only events."""
        return self._event("in_progress", response=self._response("in_progress"))

    def failure(self, error: ApiError) -> str:
        details = {"code": error.code or "server_error", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def _done(self, index: int) -> Iterator[str]:
        if index < 0:
            return
        block, place = self.blocks[index], self._place(index)
        if isinstance(block.first, Call):
            yield self._event(f"{_kind(block)}.done", **place, name=block.first.name, arguments=block.text)
        else:
            yield self._event(f"{_kind(block)}.done", **place, text=block.text, logprobs=[])
            yield self._event("content_part.done", **place, part=_part(block, block.text))
        yield self._event("output_item.done", output_index=index, item=_item(block, is_done=True))

    def _place(self, index: int) -> Json:
        return {"item_id": f"item_{self.blocks[index].id}", "output_index": index, "content_index": 0}

    def _response(self, status: str) -> Json:
        request: _Request = self.request
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            **request.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}),
        }

    def _event(self, kind: str, **fields: Any) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, is_named=True)


def _add(history: History, item: _Item) -> None:
    """Reasoning, text and calls that follow each other are one message of the assistant's."""
    parts = [history.image(part.image_url) if part.type == "input_image" else part.text for part in item.content]
    if item.type == "function_call_output":
        history.add_result(item.call_id, parts)
    elif item.type == "message" and item.role == "user":
        history.add("user", parts)
    elif item.type == "message" and item.role != "assistant":
        history.add_instructions(parts)
    else:
        if not history.messages or history.messages[-1]["role"] != "assistant":
            history.add("assistant", "")
        message = history.messages[-1]
        if item.type == "function_call":
            message.setdefault("tool_calls", []).append(earlier_call(item.call_id, item.name, item.arguments))
        elif parts:
            field = "content" if item.type == "message" else "reasoning_content"
            message[field] = "\n".join(filter(None, (message.get(field), *parts)))


def _kind(block: Block) -> str:
    if isinstance(block.first, Call):
        return "function_call_arguments"
    return "reasoning_text" if isinstance(block.first, Reasoning) else "output_text"


def _part(block: Block, text: str) -> Json:
    return {"type": _kind(block), "text": text} | ({} if isinstance(block.first, Reasoning) else {"annotations": []})


def _item(block: Block, is_done: bool) -> Json:
    item = {"id": f"item_{block.id}", "status": "completed" if is_done else "in_progress"}
    if isinstance(block.first, Call):
        call = {"call_id": block.id, "name": block.first.name, "arguments": block.text * is_done}
        return item | {"type": "function_call"} | call
    kind: Json = {"type": "message", "role": "assistant"}
    if isinstance(block.first, Reasoning):
        kind = {"type": "reasoning", "summary": []}
    return item | kind | {"content": [_part(block, block.text)] * is_done}
