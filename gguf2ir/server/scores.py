"""OpenAI's /v1/embeddings, and /v1/rerank as Jina, Cohere and llama.cpp have it."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from gguf2ir.generation.jobs import Computed, Json, Score
from gguf2ir.server.errors import ApiError
from gguf2ir.server.fields import Count, Shape

_MOST_TEXTS = 2048


def _texts(given: Any) -> Any:
    """Token ids would be those of OpenAI's vocabulary, which LangChain sends unless told not to."""
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ApiError("This server takes texts, and no token ids; in LangChain, set check_embedding_ctx_length=False.")
    if not isinstance(given, list):
        return [given]
    return [each.get("text") if isinstance(each, dict) else each for each in given]


_Texts = Annotated[list[str], BeforeValidator(_texts), Field(min_length=1, max_length=_MOST_TEXTS)]


class Embeddings(Shape):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    @property
    def job(self) -> Score:
        return Score(self.input)

    def answer(self, result: Computed) -> Json:
        vectors = np.array(result.values, "<f4")
        if self.dimensions not in (None, vectors.shape[1]):
            raise ApiError(f"This model's vectors have {vectors.shape[1]} dimensions.", param="dimensions")
        in_base64 = self.encoding_format == "base64"
        encoded = (base64.b64encode(vector.tobytes()).decode() if in_base64 else vector.tolist() for vector in vectors)
        return {"data": [{"object": "embedding", "index": n, "embedding": each} for n, each in enumerate(encoded)]}


class Rerank(Shape):
    unsupported = {"rank_fields": (), "max_tokens_per_doc": ()}
    query: str
    documents: _Texts
    top_n: Count | None = None
    return_documents: bool = False

    @property
    def job(self) -> Score:
        return Score(self.documents, self.query)

    def answer(self, result: Computed) -> Json:
        best = sorted(enumerate(result.values), key=lambda each: -each[1])[: self.top_n]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in best]
        for each in results if self.return_documents else ():
            each["document"] = {"text": self.documents[each["index"]]}
        return {"results": results}
