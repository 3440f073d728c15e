"""What a model is for. A GGUF does not say, and llama.cpp's users choose with --embedding and --reranking."""

import re
from pathlib import Path

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import token_roles
from gguf2ir.results import Pooling, Task
from gguf2ir.source import GgufModel
from gguf2ir.source.completion import GENERATION_TAG, is_reranker, scores_in_first_layer, tags_of

TOKEN_TYPES = "token_types.weight"

_POOLINGS: dict[int | None, Pooling] = {1: "MEAN", 2: "CLS", 3: "LAST_TOKEN"}
_GENERATION_TAGS = {GENERATION_TAG, "image-text-to-text", "conversational"}
_RERANKER_TAGS = {"text-ranking", "reranker", "cross-encoder"}
_EMBEDDER_TAGS = {"sentence-similarity", "feature-extraction", "sentence-transformers"}
_RERANKER_NAME = re.compile(r"(?<![a-z])rerank(er|ing)?(?![a-z])")
_EMBEDDER_NAME = re.compile(r"(?<![a-z])embed(der|dings?)?(?![a-z])")
_CHOOSE_POOLING = "pass --pooling mean, cls or last, as its model card or its 1_Pooling/config.json says"
_LACKS_HEAD = (
    "its file lacks the scoring head (cls.output.weight); "
    "convert it again, from the whole repository, with today's convert_hf_to_gguf.py"
)
_OR_GENERATE = "If it is meant to generate text, pass --pooling none."


def detect_task(model: GgufModel, llama: LlamaProcess) -> Task:
    if llama.facts.has_encoder_and_decoder:
        raise UnsupportedModelError("This model has an encoder and a decoder; LLMPipeline runs only a causal decoder.")
    if is_reranker(model):
        return "rerank"
    return "embedding" if stated_pooling(model) or _is_encoder(model, llama) else "text-generation"


def stated_pooling(model: GgufModel) -> Pooling | None:
    return _POOLINGS.get(model.integer(f"{model.architecture}.pooling_type"))


def pair_separators(model: GgufModel, llama: LlamaProcess, task: Task) -> tuple[int, ...]:
    """For a reranker that gives the document a token type of its own, the tokens that may end the query."""
    table = model.tensors.get(TOKEN_TYPES)
    if task != "rerank" or not table or table.shape[:-1] in ((), (1,)):
        return ()
    roles = llama.call(token_roles)
    return tuple(sorted({token for token in (roles.eos, roles.sep) if token is not None}))


def require_complete(model: GgufModel, task: Task) -> None:
    """Refuse an embedder or a reranker whose file lacks a part. It would run, and answer wrongly."""
    if task == "rerank":
        _require_whole_head(model)
    elif stated_pooling(model):
        return
    elif _is_called(model, _RERANKER_TAGS, _RERANKER_NAME):
        raise UnsupportedModelError(
            f"{model.name} is named or tagged as a reranker, but {_LACKS_HEAD}."
            + f" {_OR_GENERATE}" * (task == "text-generation")
        )
    elif task == "embedding":
        raise UnsupportedModelError(
            f"{model.name} is an encoder, and its file does not say how to pool; {_CHOOSE_POOLING}."
        )
    elif _is_called(model, _EMBEDDER_TAGS, _EMBEDDER_NAME):
        raise UnsupportedModelError(
            f"{model.name} is named or tagged as an embedder, but its file does not say how to pool; "
            f"{_CHOOSE_POOLING}. {_OR_GENERATE}"
        )


def _require_whole_head(model: GgufModel) -> None:
    """BERT's heads, which are those of models with token types, have a dense layer before the score."""
    if "cls.output.weight" not in model.tensors and not scores_in_first_layer(model):
        raise UnsupportedModelError(f"{model.name} is a reranker, but {_LACKS_HEAD}.")
    if TOKEN_TYPES not in model.tensors:
        return
    lack = f"The file of {model.name} lacks the pooler (pooler.dense), without which its ranking is wrong"
    if scores_in_first_layer(model):
        raise UnsupportedModelError(f"{lack}, and llama.cpp has no place for one in this model; take another reranker.")
    if "cls.weight" not in model.tensors:
        raise UnsupportedModelError(
            f"{lack}; download model.safetensors from the original model's repository, and pass it as --checkpoint."
        )


def _is_called(model: GgufModel, tags: set[str], name: re.Pattern[str]) -> bool:
    own_tags = set(tags_of(model))
    names = model.name, model.text("general.basename"), model.text("general.finetune"), Path(model.origin).name
    return not own_tags & _GENERATION_TAGS and bool(own_tags & tags or name.search(" ".join(names).lower()))


def _is_encoder(model: GgufModel, llama: LlamaProcess) -> bool:
    """Diffusion models attend both ways too, but are meant to generate."""
    both_ways = model.metadata.get(f"{model.architecture}.attention.causal") is False
    return both_ways and "output.weight" not in model.tensors and not llama.facts.is_diffusion
