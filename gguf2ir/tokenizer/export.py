"""Write every tokenizer file of an export, and check the result."""

import json
from dataclasses import dataclass
from pathlib import Path

from gguf2ir.folder.manifest import write_json
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import token_roles
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.check import compare
from gguf2ir.tokenizer.framing import GENERATION, framing_for
from gguf2ir.tokenizer.generation import generation_config
from gguf2ir.tokenizer.huggingface import tokenizer_config, tokenizer_json
from gguf2ir.tokenizer.ir.graphs import detokenizer_model, save, tokenizer_model
from gguf2ir.tokenizer.recipe import recipe_for
from gguf2ir.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenizerReport:
    """What the manifest records about the tokenizer."""

    kind: str
    pre_tokenizer: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int


def write_tokenizer(
    model: GgufModel,
    folder: Path,
    llama: LlamaProcess,
    reporter: Reporter,
    *,
    task: str = GENERATION,
    context_length: int | None = None,
    tokenizer: str | None = None,
    chat_template: Path | None = None,
) -> TokenizerReport:
    vocabulary = Vocabulary(model.metadata, llama.call(token_roles))
    context_length = context_length or model.integer(f"{model.architecture}.context_length")
    recipe, framing = recipe_for(vocabulary), framing_for(vocabulary, task, context_length)
    roles = vocabulary.roles
    ids = {"bos_token_id": roles.bos, "eos_token_id": roles.eos, "pad_token_id": vocabulary.pad}
    save(tokenizer_model(vocabulary, recipe, framing), folder / "openvino_tokenizer.xml", ids)
    save(detokenizer_model(vocabulary, recipe), folder / "openvino_detokenizer.xml", ids)
    (folder / "tokenizer.json").write_bytes(
        json.dumps(tokenizer_json(vocabulary, recipe, framing), ensure_ascii=False).encode()
    )
    write_json(folder / "tokenizer_config.json", tokenizer_config(vocabulary, framing))
    if task == GENERATION:
        config = generation_config(vocabulary, context_length, model.generation_overrides, reporter)
        write_json(folder / "generation_config.json", config)
        if template := chat_template.read_bytes() if chat_template else model.text("tokenizer.chat_template").encode():
            (folder / "chat_template.jinja").write_bytes(template)
    found = compare(folder, llama, vocabulary, framing, recipe.strips_first_space)
    for difference in (*found.encoding[:1], *found.decoding[:1], *found.tokenizer_json[:1]):
        reporter.notice(f"The tokenizer differs from llama.cpp: {difference}.")
    return TokenizerReport(recipe.kind.value, recipe.pre_tokenizer, roles.bos, roles.eos, vocabulary.pad)
