"""OpenAI's /v1/chat/completions and /v1/completions."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, field_validator

from gguf2ir.generation.jobs import Continuation, Finished, Generate, Json
from gguf2ir.server.dialect import Block, Dialect, sse
from gguf2ir.server.errors import ApiError
from gguf2ir.server.fields import (
    Count,
    Format,
    Function,
    History,
    Sampled,
    Shape,
    Stop,
    earlier_call,
    effort,
    required,
    text_as_part,
)
from gguf2ir.tokenizer.chat.replies import Call, Piece, Reasoning, Text


class _Url(Shape):
    url: str


class _Part(Shape):
    type: Literal["text", "refusal", "image_url"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: _Url = _Url(url="")


class _Called(Shape):
    name: str
    arguments: str | Json = ""


class _Call(Shape):
    id: str = ""
    function: _Called


class _Message(Shape):
    unsupported = {"function_call": (), "audio": ()}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], BeforeValidator(text_as_part)] = []
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Call] = []
    tool_call_id: str = ""


class _Tool(Shape):
    type: str = "function"
    function: Function | None = None


class _Chosen(Shape):
    type: Literal["function"]
    function: Function


class _StreamOptions(Shape):
    include_usage: bool = False


class _Common(Sampled):
    max_tokens: Count | Literal[-1] = Field(-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = ""
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Format = Format(type="text")

    @property
    def choices(self) -> Json:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return {"max_tokens": max(self.max_tokens, 0) or None, "stop": stop, "schema": self.response_format.wanted}


class _ChatRequest(_Common):
    unsupported = {
        **Sampled.unsupported,
        **dict.fromkeys(("functions", "audio", "web_search_options"), ()),
        "logprobs": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "function_call": ("none",),
        "add_generation_prompt": (True,),
    }
    messages: list[_Message]
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Chosen = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}


class _TextRequest(_Common):
    unsupported = {**Sampled.unsupported, "logprobs": (), "echo": (False,), "suffix": ()}
    prompt: str | list[StrictInt]

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ApiError("This server takes one prompt in a request.", param="prompt")
        return prompt[0]


class Completions(Dialect):
    shape: ClassVar[type[Sampled]] = _TextRequest
    kinds = "text_completion", "text_completion"  # of the whole answer, and of a chunk

    def job(self, config: Mapping[str, Any]) -> Generate:
        request: _TextRequest = self.request
        return request.generate(Continuation(request.prompt), config, **request.choices)

    def whole(self, end: Finished) -> Json:
        return self._object({"text": self.text_of(Text)}, end) | {"usage": _usage(end)}

    def delta(self, piece: Piece, is_new_block: bool) -> Iterator[str]:
        yield sse(self._object({"text": self.blocks[-1].texts[-1]}))

    def closing(self, end: Finished) -> Iterator[str]:
        yield sse(self._object({"delta": {}} if isinstance(self, ChatCompletions) else {"text": ""}, end))
        if self.request.stream_options.include_usage:
            yield sse(self._object({}) | {"choices": [], "usage": _usage(end)})
        yield "data: [DONE]\n\n"

    def _object(self, choice: Json, end: Finished | None = None) -> Json:
        reason = end and ("tool_calls" if end.reason == "stop" and self.of_kind(Call) else end.reason)
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]
        kind = self.kinds[self.request.stream]
        return {
            "id": f"cmpl-{self.id}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


class ChatCompletions(Completions):
    shape = _ChatRequest
    kinds = "chat.completion", "chat.completion.chunk"

    def job(self, config: Mapping[str, Any]) -> Generate:
        request: _ChatRequest = self.request
        history, choice = History(), request.tool_choice
        for message in request.messages:
            parts = [history.image(x.image_url.url) if x.type == "image_url" else x.text for x in message.content]
            calls = [earlier_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
            if message.role == "tool" and not message.name:
                history.add_result(message.tool_call_id, parts)
            else:
                history.add(
                    message.role, parts, **message.model_dump(exclude={"role", "content"}) | {"tool_calls": calls}
                )
        if any(tool.type == "function" and not tool.function for tool in request.tools):
            raise ApiError("A tool of type function lacks its function.", param="tools")
        tools = [tool.function for tool in request.tools if tool.function and choice != "none"]
        return request.generate(
            history.chat(tools, effort(request.reasoning_effort) | request.chat_template_kwargs),
            config,
            required_tools=required(
                tools, choice == "required", None if isinstance(choice, str) else choice.function.name
            ),
            parallel_calls=request.parallel_tool_calls and isinstance(choice, str),
            **request.choices,
        )

    def whole(self, end: Finished) -> Json:
        calls, text = list(map(_call, self.of_kind(Call))), self.text_of(Text)
        extras = {"reasoning_content": self.text_of(Reasoning), "tool_calls": calls}
        message: Json = {"role": "assistant", "content": text or (None if calls else "")}
        message |= {name: value for name, value in extras.items() if value}
        return self._object({"message": message}, end) | {"usage": _usage(end)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield sse(self._object({"delta": {"role": "assistant", "content": ""}}))

    def delta(self, piece: Piece, is_new_block: bool) -> Iterator[str]:
        if isinstance(piece, Call):
            delta: Json = {"tool_calls": [{"index": len(self.of_kind(Call)) - 1, **_call(self.blocks[-1])}]}
        else:
            delta = {"content" if isinstance(piece, Text) else "reasoning_content": piece.text}
        yield sse(self._object({"delta": delta}))


def _call(block: Block) -> Json:
    assert isinstance(block.first, Call)
    return {"id": block.id, "type": "function", "function": {"name": block.first.name, "arguments": block.text}}


def _usage(end: Finished) -> Json:
    total = end.prompt_tokens + end.new_tokens
    return {"prompt_tokens": end.prompt_tokens, "completion_tokens": end.new_tokens, "total_tokens": total}
