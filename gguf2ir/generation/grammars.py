"""The grammar that a job asks for, and its trial.

GenAI first compiles a grammar in the middle of a step, where a bad one would fail, hang or crash every answer. So each
new grammar is first tried in another process, with the real vocabulary and a model that computes nothing.
"""

import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import openvino_genai as genai

from gguf2ir.generation.jobs import Chat, Failed, Generate, Json, RefusalError
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.pipelines import cause_of
from gguf2ir.system.child import Child, ChildDiedError
from gguf2ir.system.resources import private_memory
from gguf2ir.tokenizer.chat.replies import ReplyFormat

TRIAL_SECONDS = 30
_TRIAL_BYTES = 2**31
_LARGEST_VOCABULARY = 2**21
_PLACE_IN_SOURCE = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .* is false: )?")
# xgrammar accepts these and does not enforce them.
_IGNORED = {"not", "if", "dependentRequired", "dependentSchemas", "multipleOf", "uniqueItems", "contains"}
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def grammar_for(job: Generate, prompt: str, replies: ReplyFormat) -> Json | None:
    """With tools and a schema, the answer is a call or follows the schema."""
    tools = job.prompt.tools if isinstance(job.prompt, Chat) else ()
    if job.required_tools:
        if not (calls := replies.grammar(prompt, job.required_tools, required=True, parallel=job.parallel_calls)):
            raise RefusalError(Failed("this model cannot be made to call a tool; let it choose"))
        return json.loads(calls)
    if job.schema is None:
        if not (isinstance(job.prompt, Chat) and job.prompt.is_strict):
            return None
        if not (calls := replies.grammar(prompt, tools, required=False, parallel=job.parallel_calls)):
            raise RefusalError(
                Failed("this model's calls cannot be held to a schema unless required; leave strict out")
            )
        return json.loads(calls)
    if keyword := next(_ignored_keywords(job.schema), None):
        raise RefusalError(Failed(f"the JSON schema cannot be used: {keyword} would not be enforced"))
    tag = json.loads(replies.json_grammar(prompt, job.schema))
    if tools and (calls := replies.grammar(prompt, tools, required=True, parallel=job.parallel_calls)):
        tag["format"] = {"type": "or", "elements": [tag["format"], json.loads(calls)["format"]]}
    return tag


def _ignored_keywords(schema: object) -> Iterator[str]:
    if isinstance(schema, list):
        yield from (keyword for each in schema for keyword in _ignored_keywords(each))
    elif isinstance(schema, dict):
        yield from (keyword for keyword in schema if keyword in _IGNORED and schema[keyword] is not False)
        if isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
            yield "allOf"
        named = (list(each.values()) for each in map(schema.get, _NAMED_SCHEMAS) if isinstance(each, dict))
        yield from _ignored_keywords([*map(schema.get, _SCHEMAS), *named])


def constrain(config: genai.GenerationConfig, grammar: str) -> None:
    config.structured_output_config = genai.StructuredOutputConfig(structural_tags_config=grammar)


class GrammarTrials:
    def __init__(self, export: Export) -> None:
        self._folder, self._thread = export.folder, ThreadPoolExecutor(1)
        self._child: Child | None = None
        self._failure = functools.lru_cache(256)(self._try)

    def start(self, grammar: str, report: Callable[[Failed | None], None]) -> None:
        self._thread.submit(lambda: report(self._failure(grammar)))

    def _try(self, grammar: str) -> Failed | None:
        try:
            if self._child is None:
                self._child = Child(limit=lambda child: MemoryError() if private_memory(child) > _TRIAL_BYTES else None)
                self._child.call(_load, self._folder)
            cause = self._child.start(_cause_of_failure, self._folder, grammar).result(TRIAL_SECONDS)
        except Exception as error:
            if self._child:
                self._child.close()
            self._child = None
            causes = {TimeoutError: f"it takes over {TRIAL_SECONDS} s to compile", MemoryError: "it is too large"}
            cause = (
                "it crashes the compiler" if isinstance(error, ChildDiedError) else causes.get(type(error), str(error))
            )
        return Failed(f"the JSON schema cannot be used: {cause}") if cause else None


def _load(folder: Path) -> None:
    _stand_in(folder)


def _cause_of_failure(folder: Path, grammar: str) -> str | None:
    config = genai.GenerationConfig(max_new_tokens=1, eos_token_id=0, stop_token_ids={0})
    try:
        constrain(config, grammar)
        _stand_in(folder).generate(ov.Tensor(np.zeros((1, 1), np.int64)), config)
    except RuntimeError as error:
        return _PLACE_IN_SOURCE.sub("", cause_of(error))
    return None


@functools.cache
def _stand_in(folder: Path) -> Any:
    tokenizer = genai.Tokenizer(folder)
    ids, mask = (opset.parameter([-1, -1], ov.Type.i64) for _ in range(2))
    beams = opset.parameter([-1], ov.Type.i32)
    zeros = opset.broadcast(np.float32(0), np.array([1, 1, _LARGEST_VOCABULARY]))
    logits = opset.multiply(opset.unsqueeze(opset.convert(ids, ov.Type.f32), 2), zeros)
    for name, node in {"input_ids": ids, "attention_mask": mask, "beam_idx": beams, "logits": logits}.items():
        node.output(0).set_names({name})
    with tempfile.TemporaryDirectory() as scratch:
        ov.save_model(ov.Model([logits], [ids, mask, beams]), path := Path(scratch, "model.xml"), False)
        text, weights = path.read_text("utf-8"), ov.Tensor(np.fromfile(path.with_suffix(".bin"), np.uint8))
    return genai.LLMPipeline(text, weights, tokenizer, "CPU", ATTENTION_BACKEND="SDPA")
