"""Each kind of folder: how it is exported, what it is asked, and whether an answer is llama.cpp's."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import expit

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from tests.draft import heads
from tests.ecosystem.pooled import llama_embeddings, llama_scores
from tests.lower.harness import _llama_logits
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model
from tests.vision import pairs

LIMIT, NEW_TOKENS = 256, 12
# How far a greedy token's logit lies below llama.cpp's best, on average and in standard deviations. The default
# precisions cause up to about 0.1, and a lost window or wrong positions 0.5 or more.
_MOST_REGRET = 0.2


@dataclass(frozen=True)
class Request:
    arguments: dict  # of `user.ask`
    must_answer: bool = True  # on the folder's own device, if it loads


@dataclass(frozen=True)
class Text:
    architecture: str
    model: dict = field(default_factory=lambda: {"settings": {"context_length": LIMIT}})
    options: dict = field(default_factory=dict)
    limit: int = LIMIT
    pipeline = "LLMPipeline"

    def export(self, folder: Path, seed: int, **options):
        source = write_tiny_model(folder / "model.gguf", self.architecture, seed=seed, **self.model)
        return gguf2ir.export(source, folder / "out", **self.options | options)

    def requests(self, folder: Path, random: np.random.Generator) -> list[Request]:
        """The later ones begin as one that is too long, and so read what it left in a prefix cache."""
        row = random.integers(0, 256, self.limit + 70)
        return [
            self._request(random.integers(0, 256, 40)),
            self._request(row, must_answer=False),
            self._request(row[:100]),
            self._request(row[: self.limit - 3], must_answer=False),
            self._request(row[: self.limit - NEW_TOKENS]),
        ]

    def _request(self, prompt, must_answer=True):
        return Request({"prompt": prompt, "max_new_tokens": NEW_TOKENS}, must_answer)

    def is_right(self, folder: Path, llama: LlamaProcess, request: dict, answer: list) -> bool:
        logits = llama.call(_llama_logits, np.append(request["prompt"], answer[:-1]).astype(int), LIMIT)
        return _is_greedy(logits[-NEW_TOKENS:], answer)


class Repeated(Text):
    """Prompts that a prefix cache holds whole."""

    def requests(self, folder, random):
        row = random.integers(0, 256, 300)
        later = [self._request(prompt, must_answer=False) for prompt in (row[:256], row[:256], row[:257], row)]
        return [self._request(row[:40]), self._request(row[:40]), self._request(row[:256]), *later]


class Drafted(Text):
    """`options["draft"]` writes the draft. The draft's own context is shorter than the model's."""

    def export(self, folder, seed, **options):
        source = heads.write_model(folder / "model.gguf", seed=seed, **self.model)
        draft = self.options["draft"](folder / "draft.gguf", settings={"context_length": 64})
        return gguf2ir.export(source, folder / "out", draft=draft, **options)

    def _request(self, prompt, must_answer=True):
        return Request({"prompt": prompt, "max_new_tokens": NEW_TOKENS, "num_assistant_tokens": 4}, must_answer)


@dataclass(frozen=True)
class Vision:
    family: str
    pipeline = "VLMPipeline"

    def export(self, folder, seed, **options):
        return pairs.write_pair(folder, self.family, seed=seed).export(**options)

    def requests(self, folder, random):
        images = [self._pair(folder).image(number) for number in range(2)]
        prompts = [(pairs.TWO_IMAGES, images), (pairs.TWO_IMAGES, images), ("Only some text", [])]
        return [Request({"prompt": text, "images": given, "max_new_tokens": NEW_TOKENS}) for text, given in prompts]

    def is_right(self, folder, llama, request, answer):
        pair = self._pair(folder)
        text = re.sub(r"<ov_genai_image_\d+>", f"{pair.contract.before}\\g<0>{pair.contract.after}", request["prompt"])
        return _is_greedy(llama.call(pairs._logits, pair.mmproj, text, request["images"], answer), answer)

    @staticmethod
    def _pair(folder):
        return pairs.Pair(folder / "model.gguf", folder / "mmproj-model.gguf")


@dataclass(frozen=True)
class Encoder:
    name: str

    @property
    def pipeline(self):
        return "TextRerankPipeline" if self.name in RERANKERS else "TextEmbeddingPipeline"

    def export(self, folder, seed, **options):
        write_tiny_encoder(folder / "model.gguf", (EMBEDDERS | RERANKERS)[self.name])
        return gguf2ir.export(folder / "model.gguf", folder / "out", **options)

    def requests(self, folder, random):
        texts = ["".join(random.choice(list("abcdefgh "), length)).strip() for length in (30, 90)]
        query = {"query": "a bad cafe"} if self.name in RERANKERS else {}
        return [Request({"texts": [text]} | query) for text in texts] + [Request({"texts": texts} | query, False)]

    def is_right(self, folder, llama, request, answer):
        if "query" in request:
            expected = expit(llama_scores(folder / "model.gguf", request["query"], request["texts"]))
            return np.allclose(answer, expected, rtol=0, atol=0.02)
        expected = llama_embeddings(folder / "model.gguf", request["texts"], EMBEDDERS[self.name].pooling)
        return bool(((expected * answer).sum(1) / np.linalg.norm(expected, axis=1)).min() > 0.995)


def _is_greedy(logits, answer):
    if len(answer) != NEW_TOKENS:
        return False
    return bool((logits.max(1) - logits[np.arange(NEW_TOKENS), answer]).mean() < _MOST_REGRET * logits.std())


_POSITIONS = {"settings": {"context_length": LIMIT}, "tensors": {"position_embd.weight": (LIMIT, WIDTH)}}
KINDS = {
    "dense": Text("llama"),
    "windowed": Text("gemma3"),
    "shared-cache": Text("gemma4"),
    "sinks": Text("gpt-oss"),
    "alibi": Text("bloom"),
    "chunked": Text("llama4"),
    "experts": Text("qwen3moe"),
    "latent": Text("deepseek2"),
    "hybrid": Repeated("qwen35", {}),
    "paged-hybrid": Repeated("qwen35", {}, {"paged_attention": True}),
    "paged-convolution": Repeated("lfm2", {}, {"paged_attention": True}),
    "state-space": Text("granitehybrid"),
    "longrope": Text("phi3", {}),
    # With only a few keys kept, a near tie that falls the other way in 16 bits changes the answer of random weights.
    "sparse": Text("deepseek32", {"settings": {"attention.indexer.top_k": 64}}),
    "no-indexer": Text("deepseek32", {"settings": {"attention.indexer.top_k": LIMIT}}, {"context_length": LIMIT}),
    "learned": Text("gpt2", _POSITIONS),
    "small-draft": Drafted("llama", options={"draft": heads.write_model}),
    "eagle3": Drafted("llama", options={"draft": heads.write_head}),
    "two-way-vision": Vision("gemma3"),
    "gemma4-vision": Vision("gemma4"),
    "m-rope-vision": Vision("qwen3-vl"),
    **{name: Vision(name) for name in pairs.FAMILIES if name not in ("gemma3", "gemma4", "qwen3-vl")},
    "embedder": Encoder("bert"),
    "reranker": Encoder("xlm-roberta-reranker"),
}
