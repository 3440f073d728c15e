"""Anthropic's /v1/messages."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gguf2ir.generation.jobs import Finished, Generate, Json, thinking
from gguf2ir.server.dialect import Block, Dialect, sse
from gguf2ir.server.errors import ApiError
from gguf2ir.server.fields import Count, Function, History, Sampled, Shape, Stop, earlier_call, required, text_as_part
from gguf2ir.tokenizer.chat.replies import Call, Piece, Reasoning

_BILLING = "x-anthropic-billing-header:"  # Claude Code changes it in each request, which would defeat the cache.


class _Source(Shape):
    type: Literal["base64"]
    data: str


class _Block(Shape):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: _Source = _Source(type="base64", data="")
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Annotated[list["_Block"], BeforeValidator(text_as_part)] = []


_Content = Annotated[list[_Block], BeforeValidator(text_as_part)]


class _Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: _Content


class _Tool(Function):
    type: str = "custom"  # The others run on Anthropic's servers, or have a schema that only its models know.
    name: str = ""


class _Choice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: str


class _Format(Shape):
    schema_: Json = Field(alias="schema")


class _Output(Shape):
    format: _Format | None = None
    effort: str | None = None


class _Request(Sampled):
    unsupported = {**Sampled.unsupported, "mcp_servers": (), "container": (), "output_format": ()}
    messages: list[_Message]
    system: _Content = []
    max_tokens: Count | None = None
    stop_sequences: Annotated[list[Stop], Field(max_length=64)] = []
    tools: list[_Tool] = []
    tool_choice: _Choice = _Choice(type="auto")
    thinking: _Thinking | None = None
    output_config: _Output = _Output()


class Messages(Dialect):
    shape = _Request

    def job(self, config: Mapping[str, Any]) -> Generate:
        request: _Request = self.request
        history, choice, output = History(), request.tool_choice, request.output_config
        if system := [block.text for block in request.system if not block.text.startswith(_BILLING)]:
            history.add_instructions(system)
        for message in request.messages:
            _add(history, message)
        tools = [tool for tool in request.tools if tool.type == "custom" and choice.type != "none"]
        variables = thinking(request.thinking.type != "disabled") if request.thinking else {}
        return request.generate(
            history.chat(tools, variables | ({"reasoning_effort": output.effort} if output.effort else {})),
            config,
            max_tokens=request.max_tokens,
            stop=request.stop_sequences,
            schema=output.format.schema_ if output.format else None,
            required_tools=required(tools, choice.type in ("any", "tool"), choice.name),
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        )

    def whole(self, end: Finished) -> Json:
        content = [_block(block, block.text) for block in self.blocks]
        return self._message(end.prompt_tokens, end.new_tokens) | {"content": content} | self._stop(end)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield _event("message_start", message=self._message(prompt_tokens, 0))

    def delta(self, piece: Piece, is_new_block: bool) -> Iterator[str]:
        index, block = len(self.blocks) - 1, self.blocks[-1]
        if is_new_block:
            yield from [_event("content_block_stop", index=index - 1)] * (index > 0)
            yield _event("content_block_start", index=index, content_block=_block(block, ""))
        if isinstance(piece, Call):
            delta = {"type": "input_json_delta", "partial_json": block.text}
        else:
            kind = "thinking" if isinstance(piece, Reasoning) else "text"
            delta = {"type": f"{kind}_delta", kind: piece.text}
        yield _event("content_block_delta", index=index, delta=delta)

    def closing(self, end: Finished) -> Iterator[str]:
        if self.blocks:
            yield _event("content_block_stop", index=len(self.blocks) - 1)
        usage = {"input_tokens": end.prompt_tokens, "output_tokens": end.new_tokens}
        yield _event("message_delta", delta=self._stop(end), usage=usage)
        yield _event("message_stop")

    def ping(self) -> str:
        return _event("ping")

    def failure(self, error: ApiError) -> str:
        return sse(error.body, is_named=True)

    def _message(self, prompt_tokens: int, new_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": new_tokens},
        }

    def _stop(self, end: Finished) -> Json:
        stopped = "stop_sequence" if end.stop_string else "tool_use" if self.of_kind(Call) else "end_turn"
        return {"stop_reason": "max_tokens" if end.reason == "length" else stopped, "stop_sequence": end.stop_string}


def _add(history: History, message: _Message) -> None:
    def parts(blocks: list[_Block]) -> list[str]:
        shown = (block for block in blocks if block.type in ("text", "image"))
        return [x.text if x.type == "text" else history.image(f"data:;base64,{x.source.data}") for x in shown]

    results = [block for block in message.content if block.type == "tool_result"]
    for block in results:
        history.add_result(block.tool_use_id, parts(block.content))
    said = parts(message.content)
    if message.role == "system":
        history.add_instructions(said)
    elif said or not results:
        calls = [
            earlier_call(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"
        ]
        reasoning = "".join(block.thinking for block in message.content)
        history.add(message.role, said, tool_calls=calls, reasoning_content=reasoning)


def _block(block: Block, text: str) -> Json:
    """Without `text`, as it is when it begins."""
    if isinstance(call := block.first, Call):
        return {"type": "tool_use", "id": block.id, "name": call.name, "input": call.arguments if text else {}}
    if isinstance(block.first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _event(kind: str, **fields: Any) -> str:
    return sse({"type": kind, **fields}, is_named=True)
