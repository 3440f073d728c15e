"""How `chat` loads an export on the NPU: sized for its prompt, from a blob that fits or else through a cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai
import platformdirs

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.npu import properties as npu
from gguf2ir.npu.compiling import Blob, listed_blobs, model_digest

Messages = list[dict[str, str]]
_ROOM_FOR_ANSWER = 512  # tokens


@dataclass(frozen=True)
class Loading:
    properties: npu.Properties  # for `LLMPipeline`
    max_prompt: int
    max_total: int  # with the answer
    tokenizer: genai.Tokenizer

    def require_room(self, messages: Messages) -> None:
        if (tokens := _count_tokens(self.tokenizer, messages)) > self.max_prompt:
            raise OptionError(
                f"That makes {tokens:,} tokens, and the NPU was set up for {self.max_prompt:,}; "
                f"start again with --max-prompt {npu.rounded_limit(tokens + _ROOM_FOR_ANSWER)}."
            )


def plan_loading(
    folder: Path,
    manifest: Mapping[str, Any],
    first_messages: Messages,
    max_prompt: int | None,
    max_new_tokens: int | None,
    given: npu.Properties,
    tell: Callable[[str], None],
) -> Loading:
    """The user's own properties, `given`, come before all others."""
    try:
        tokenizer, digest = genai.Tokenizer(folder), model_digest(folder)
    except (RuntimeError, OSError) as error:
        raise OutputError(f"A file of {folder} is missing or damaged; export again.") from error
    context = manifest["context_length"]
    if "MAX_PROMPT_LEN" in given:
        least = limit = npu.checked_limit(given["MAX_PROMPT_LEN"], 2**31)
    elif max_prompt is not None:
        least = limit = npu.checked_limit(max_prompt, context)
    else:
        least = _count_tokens(tokenizer, first_messages)
        with_answer = least + max((max_new_tokens or _ROOM_FOR_ANSWER) - npu.DEFAULT_RESPONSE, 0)
        limit = npu.rounded_limit(max(min(with_answer, context), npu.DEFAULT_PROMPT))

    # A blob has its properties built in, and would ignore the user's.
    if not given.keys() - {"MAX_PROMPT_LEN"} and (blob := _fitting_blob(folder, manifest, digest, least, tell)):
        return Loading(blob.properties(folder), blob.max_prompt, blob.max_prompt + npu.DEFAULT_RESPONSE, tokenizer)
    # Each model has a folder of its own, so that a new export never meets what was compiled from an old one.
    cache = platformdirs.user_cache_path("gguf2ir", appauthor=False) / "npu" / digest[:16]
    properties = npu.needed_by(manifest["backends"]) | {"MAX_PROMPT_LEN": limit, "CACHE_DIR": str(cache)} | given
    return Loading(properties, limit, limit + int(given.get("MIN_RESPONSE_LEN", npu.DEFAULT_RESPONSE)), tokenizer)


def _fitting_blob(
    folder: Path, manifest: Mapping[str, Any], digest: str, tokens: int, tell: Callable[[str], None]
) -> Blob | None:
    """The roomiest of those that may be loaded here."""
    listed = sorted(listed_blobs(manifest), key=lambda blob: -blob.max_prompt)
    platform, objections = npu.present_platform() if listed else None, []
    for blob in listed:
        objection = blob.objection(folder, platform, ov.get_version(), digest)
        if objection is None and blob.max_prompt >= tokens:
            return blob
        objections.append(f"{blob.name} is not used, as {objection or f'it takes only {blob.max_prompt:,} tokens'}")
    for objection in objections:
        tell(f"{objection}; `gguf2ir compile` makes one that fits.")
    return None


def _count_tokens(tokenizer: genai.Tokenizer, messages: Messages) -> int:
    if not tokenizer.chat_template:
        return tokenizer.encode(messages[-1]["content"]).input_ids.size
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    except RuntimeError:  # The pipeline will meet the same error, and explain it.
        return 0
    return tokenizer.encode(text, add_special_tokens=False).input_ids.size
