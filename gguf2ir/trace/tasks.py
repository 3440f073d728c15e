"""What a model is for. A GGUF does not say, and llama.cpp's users choose with --embedding and --reranking."""

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import token_roles
from gguf2ir.results import Pooling, Task
from gguf2ir.source import GgufModel

_POOLINGS: dict[int | None, Pooling] = {1: "MEAN", 2: "CLS", 3: "LAST_TOKEN"}
_RANKING = 4
TOKEN_TYPES = "token_types.weight"


def detect_task(model: GgufModel, llama: LlamaProcess) -> Task:
    if llama.facts.has_encoder_and_decoder:
        raise UnsupportedModelError("This model has an encoder and a decoder; LLMPipeline runs only a causal decoder.")
    if _pooling_type(model) == _RANKING or _has_scoring_head(model):
        return "rerank"
    return "embedding" if stated_pooling(model) or _is_encoder(model, llama) else "text-generation"


def stated_pooling(model: GgufModel) -> Pooling | None:
    return _POOLINGS.get(_pooling_type(model))


def pair_separators(model: GgufModel, llama: LlamaProcess, task: Task) -> tuple[int, ...]:
    """For a reranker that gives the document a token type of its own, the tokens that may end the query."""
    table = model.tensors.get(TOKEN_TYPES)
    if task != "rerank" or not table or table.shape[:-1] in ((), (1,)):
        return ()
    roles = llama.call(token_roles)
    return tuple(sorted({token for token in (roles.eos, roles.sep) if token is not None}))


def task_notices(model: GgufModel, task: Task) -> list[str]:
    if task == "embedding" and not stated_pooling(model):
        return ["The file does not say how to pool. Pass the pooling_type that the model's card names: CLS or MEAN."]
    token_types = model.tensors.get("token_types.weight")
    if task == "rerank" and token_types and len(token_types.shape) > 1 and token_types.shape[0] > 1:
        return [
            "The scores are llama.cpp's, which gives the document the query's token type. "
            "They differ from those of the original checkpoint, and may rank worse."
        ]
    return []


def _pooling_type(model: GgufModel) -> int | None:
    return model.integer(f"{model.architecture}.pooling_type")


def _has_scoring_head(model: GgufModel) -> bool:
    """A square `cls` alone is no head: it is what the converter leaves of a masked language model's."""
    first_layer = model.tensors.get("cls.weight")
    return "cls.output.weight" in model.tensors or (first_layer is not None and first_layer.shape[:-1] in ((), (1,)))


def _is_encoder(model: GgufModel, llama: LlamaProcess) -> bool:
    """Diffusion models attend both ways too, but are meant to generate."""
    both_ways = model.metadata.get(f"{model.architecture}.attention.causal") is False
    return both_ways and "output.weight" not in model.tensors and not llama.facts.is_diffusion
