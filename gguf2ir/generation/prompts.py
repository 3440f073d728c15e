"""Messages as the text and the tokens that the model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino_genai as genai

from gguf2ir.generation.jobs import IMAGE_TAG, Chat, Continuation, Failed, RefusalError
from gguf2ir.runtime.export import Export


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: np.ndarray  # without the images
    images: Sequence[np.ndarray]
    tokens: int  # An image counts with the fewest that it can take.
    is_chat: bool  # Then `text` encodes to `ids` with no special token added.


class Prompts:
    def __init__(self, export: Export, tokenizer: genai.Tokenizer) -> None:
        self._export, self._tokenizer, self._template = export, tokenizer, tokenizer.chat_template
        self._adds_bos = tokenizer.get_bos_token_id() in tokenizer.encode("").input_ids.data
        # A pipeline that takes only text or a history is then given the finished prompt.
        tokenizer.set_chat_template("{{ prompt if prompt is defined else messages[0].content }}")

    def of(self, given: Chat | Continuation) -> Prompt:
        if isinstance(given, Chat):
            text = self._rendered(given)
        elif isinstance(given.start, str):
            text = given.start
        else:
            return self._of_ids(given.start)
        if given.images and not self._export.takes_images:
            raise _refusal("this export takes text only; for images, export the model with --mmproj auto")
        if self._export.is_split and len(IMAGE_TAG.findall(text)) != len(given.images):
            raise _refusal("the text holds a tag like <ov_genai_image_0>, or the template left a message's image out")
        is_chat, words = isinstance(given, Chat), IMAGE_TAG.sub("", text) if given.images else text
        ids = self._tokenizer.encode(words, add_special_tokens=not is_chat).input_ids.data[0].copy()
        tokens = len(ids) + sum(self._export.manifest["projector"]["tokens"][0] for _ in given.images)
        if self._export.is_split and self._adds_bos and not is_chat:
            text = self._tokenizer.get_bos_token() + text
        return Prompt(text, ids, given.images, tokens, is_chat)

    def _rendered(self, chat: Chat) -> str:
        """A last message by the assistant is continued."""
        if not self._template:
            raise _refusal("this model has no chat template, so it can only continue a text")
        *earlier, last = chat.messages
        is_begun = last["role"] == "assistant" and not last.get("tool_calls")
        begun = (last.get("content") or "") if is_begun else ""
        text = self._tokenizer.apply_chat_template(
            list(earlier if is_begun and not begun.strip() else chat.messages),
            add_generation_prompt=not begun.strip(),
            chat_template=self._template,
            tools=list(chat.tools),
            extra_context=dict(chat.variables),
        )
        if not (words := begun.strip()):
            return text
        if words not in text:
            raise _refusal("the chat template changes the assistant's last message, so it cannot be continued")
        return text[: text.rindex(words)] + begun.lstrip()

    def _of_ids(self, ids: Sequence[int]) -> Prompt:
        if self._export.is_split:
            raise _refusal("this export takes text, and no token ids")
        size = self._export.json("config.json")["vocab_size"]
        if not all(0 <= token < size for token in ids):
            raise _refusal(f"a token id is not from 0 to {size - 1}")
        return Prompt("", np.array(ids, np.int64), (), len(ids), is_chat=False)


def _refusal(cause: str) -> RefusalError:
    return RefusalError(Failed(cause))
