"""What the requests of all the APIs have in common."""

import base64
import binascii
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from gguf2ir.errors import OptionError
from gguf2ir.generation.jobs import IMAGE_TAG, Chat, Continuation, Generate, Json, image_tag, thinking
from gguf2ir.runtime.images import decode_image
from gguf2ir.server.errors import ApiError
from gguf2ir.tokenizer.sampling import at_temperature

MOST_PIXELS = 50_000_000  # of all the images in a request
Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(max_length=1000)]
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


class Shape(BaseModel):
    """Null is the same as absent. Unknown fields are ignored, as clients send many for their own bookkeeping."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Fields that would change the answer, each with the values that do not.
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in (*harmless, "", [], {}):
                raise ApiError(f"This server does not support {name}; leave it out.", param=name)
        return given


class Sampled(Shape):
    """With the further fields of llama.cpp's server, vLLM and Ollama."""

    unsupported = {
        **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z"), (1,)),
        **dict.fromkeys(("mirostat", "xtc_probability", "dry_multiplier", "dynatemp_range", "min_tokens"), (0,)),
        **dict.fromkeys(("top_logprobs", "n_probs", "top_a", "use_beam_search"), (0,)),
        **dict.fromkeys(("logit_bias", "grammar", "json_schema", "chat_template", "samplers", "lora"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
        **dict.fromkeys(("stop_token_ids", "bad_words", "repeat_last_n", "n_predict"), (-1,)),
        "top_n_sigma": (-1, 0),
    }
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    ignore_eos: bool | None = None
    seed: int | None = None

    def generate(self, prompt: Chat | Continuation, config: Mapping[str, Any], **choices: Any) -> Generate:
        """`config` is generation_config.json. A seed of -1 is llama.cpp's word for none."""
        given = self.model_dump(
            include=set(Sampled.model_fields) - {"stream", "temperature", "seed"}, exclude_none=True
        )
        if given.get("top_k", 1) < 1:
            given["top_k"] = 2**64 - 1
        if self.top_p == 0 or self.min_p == 1:  # Those leave the likeliest token, but GenAI refuses them.
            given = {name: value for name, value in given.items() if name not in ("top_p", "min_p")} | {"top_k": 1}
        seed = None if self.seed == -1 else self.seed
        return Generate(prompt, at_temperature(config, self.temperature) | given, seed, **choices)


class Function(Shape):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    @property
    def as_tool(self) -> Json:
        return {"type": "function", "function": self.model_dump(include={"name", "description", "parameters"})}


class _Schema(Shape):
    schema_: Json = Field(default={}, validation_alias="schema")


class Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @property
    def wanted(self) -> Json | None:
        if self.type == "json_schema" and not (self.json_schema or self.schema_):
            raise ApiError("response_format lacks its json_schema.", param="response_format")
        return None if self.type == "text" else (self.json_schema or self).schema_ or {"type": "object"}


class History:
    """Builds a chat in the shape that templates read."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._images: list[np.ndarray] = []

    def image(self, url: str) -> str:
        """Its tag. Nothing but the request's own bytes is ever read."""
        if not (start := re.match(r"data:[^,]*;base64,", url, re.IGNORECASE)):
            raise ApiError("An image must be a data: URL in base64, as this server reads no files and fetches nothing.")
        room = MOST_PIXELS - sum(image.size // 3 for image in self._images)
        try:
            data = base64.b64decode(url[start.end() :])
            self._images.append(decode_image(data, f"number {len(self._images) + 1}", room))
        except (binascii.Error, ValueError) as error:
            raise ApiError(f"Image {len(self._images) + 1} is not valid base64.") from error
        except OptionError as error:
            raise ApiError(re.sub(r"^number", "Image", str(error))) from error
        return image_tag(len(self._images) - 1)

    def add(self, role: str, parts: str | Iterable[str], **fields: Any) -> None:
        """Texts are joined with line ends, and an image follows its neighbour directly, as in llama.cpp."""
        runs = itertools.groupby(_listed(parts), IMAGE_TAG.fullmatch)
        content = "".join("\n".join(run) for _, run in runs)
        self.messages.append({"role": role, "content": content, **{k: v for k, v in fields.items() if v}})

    def add_instructions(self, parts: str | Iterable[str]) -> None:
        """Agents send several, and some late, where most templates allow a system message only first."""
        if len(self.messages) == 1 and self.messages[0]["role"] == "system":
            self.messages[0]["content"] += "\n\n" + "\n".join(_listed(parts))
        else:
            self.add("user" if self.messages else "system", parts)

    def add_result(self, call_id: str, parts: str | Iterable[str]) -> None:
        """Some templates want the function's name too."""
        calls = (call for message in reversed(self.messages) for call in message.get("tool_calls", ()))
        name = next((call["function"]["name"] for call in calls if call["id"] == call_id), None)
        self.add("tool", parts, tool_call_id=call_id, name=name)

    def chat(self, tools: Sequence[Function], variables: Mapping[str, Any]) -> Chat:
        if not self.messages:
            raise ApiError("The request has no message.")
        if reserved := _RESERVED_VARIABLES & variables.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs")
        return Chat(
            self.messages, [tool.as_tool for tool in tools], variables, self._images, any(x.strict for x in tools)
        )


def text_as_part(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _listed(parts: str | Iterable[str]) -> list[str]:
    return [parts] if isinstance(parts, str) else list(parts)


def earlier_call(call_id: str, name: str, arguments: str | Json) -> Json:
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments or "{}", allow_inf_nan=False)
        except ValueError:
            arguments = ""
    if not isinstance(arguments, dict):
        raise ApiError(f"The arguments of the earlier call of {name} are not a JSON object.")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def required(tools: Sequence[Function], is_required: bool, name: str | None) -> list[Json]:
    """Those of which one must be called."""
    chosen = [tool.as_tool for tool in tools if (tool.name == name if name else is_required)]
    if (is_required or name) and not chosen:
        raise ApiError(f"tool_choice asks for {name or 'a function'}, which tools lacks.", param="tool_choice")
    return chosen


def effort(level: str | None) -> Json:
    """The template's variables for a reasoning effort."""
    if level is None:
        return {}
    return thinking(False) if level == "none" else thinking(True) | {"reasoning_effort": level}
