"""A tiny language model and a projector for each family, and what libmtmd makes of a prompt with images."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import openvino_genai as genai
from scipy.special import log_softmax

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.source import open_gguf
from gguf2ir.vision.projector import describe_projector
from tests.support import tiny_architectures as tiny
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector

TWO_IMAGES = "Look at this one <ov_genai_image_0> and at <ov_genai_image_1> too"
_LONGEST = 768
_QWEN_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_GEMMA4_TOKENS = ("<|image>", "<image|>", "<|image|>")
_GEMMA3 = {"settings": {"attention.sliding_window": 20}}  # The window just holds an image, as Gemma 4's does.
# Gemma 4 does not scale its attention scores. Unit queries would make it swell libmtmd's rounding of pixels to f16.
_GEMMA4 = {
    "settings": {"attention.sliding_window": 288},
    "tensors": {f"blk.{layer}.attn_q_norm.weight": np.full(tiny.HEAD, 1 / 8, "f4") for layer in range(10)},
}
_ARCHITECTURES = {
    "qwen2vl": tiny.Architecture(tiny.ARCHITECTURES["llama"].layers, {"rope.dimension_sections": [8, 12, 12, 0]}),
    "qwen3vl": tiny.Architecture(
        tiny.ARCHITECTURES["qwen3"].layers[:1] * 3,
        {"rope.dimension_sections": [12, 10, 10, 0], "n_deepstack_layers": 2},
    ),
}


@dataclass(frozen=True)
class Family:
    architecture: str
    projector: str
    tokens: tuple[str, ...] = ()  # Some placeholders are left out, as in real files.
    deepstack: int = 0
    options: dict = field(default_factory=dict)


FAMILIES = {
    "gemma3": Family("gemma3", "gemma3", ("<start_of_image>", "<end_of_image>"), options=_GEMMA3),
    "internvl": Family("qwen3", "internvl", ("<img>", "</img>", "<IMG_CONTEXT>")),
    "llava": Family("llama", "mlp"),
    "smolvlm": Family("llama", "idefics3", ("<fake_token_around_image>", "<global-img>", "<image>")),
    "qwen2-vl": Family("qwen2vl", "qwen2vl_merger", _QWEN_TOKENS),
    "qwen2.5-vl": Family("qwen2vl", "qwen2.5vl_merger", _QWEN_TOKENS),
    "qwen3-vl": Family("qwen3vl", "qwen3vl_merger", _QWEN_TOKENS, deepstack=2),
    "qwen3.5": Family("qwen35", "qwen3vl_merger", _QWEN_TOKENS),
    "gemma4": Family("gemma4", "gemma4v", _GEMMA4_TOKENS, options=_GEMMA4),
    "gemma4-unified": Family("gemma4", "gemma4uv", _GEMMA4_TOKENS, options=_GEMMA4),
}


def write_pair(folder, name, **options):
    family = FAMILIES[name]
    with mock.patch.dict(tiny.ARCHITECTURES, _ARCHITECTURES):
        options = {"special": family.tokens} | family.options | options
        model = write_tiny_model(folder / "model.gguf", family.architecture, **options)
    return Pair(model, write_tiny_projector(folder / "mmproj-model.gguf", family.projector, deepstack=family.deepstack))


@dataclass
class Pair:
    model: Path
    mmproj: Path

    def __post_init__(self):
        with open_gguf(self.model) as model, open_gguf(self.mmproj) as file:
            projector = describe_projector(file, model)
            self.contract, self._sizes = projector.contract, [projector.probe_size(variant) for variant in (0, 1)]

    def export(self, name="out", **options):
        return gguf2ir.export(self.model, self.model.with_name(name), mmproj=self.mmproj, **options)

    def image(self, number):
        """Of a size that neither GenAI nor libmtmd resizes, and of another for the next number if there are several."""
        return np.random.default_rng(number).integers(256, size=(*self._sizes[number % 2], 3), dtype=np.uint8)

    def assert_as_libmtmd(self, *answers, tolerance):
        """Each token is llama.cpp's choice, and the answer as likely, within `tolerance` in log probability."""
        framed = f"{self.contract.before}\\g<0>{self.contract.after}"
        with LlamaProcess([self.model]) as llama:
            for text, images, tokens, log_probability in answers:
                logits = llama.call(_logits, self.mmproj, re.sub(r"<ov_genai_image_\d+>", framed, text), images, tokens)
                expected = log_softmax(logits, 1)
                written = expected[np.arange(len(tokens)), tokens]
                np.testing.assert_allclose(written, expected.max(1), rtol=0, atol=tolerance, err_msg=text)
                np.testing.assert_allclose(log_probability, written.sum(), rtol=0, atol=tolerance, err_msg=text)


def generate(pipeline, prompt, images, count=8, **settings):
    """The ids that it writes greedily, and their log probability."""
    tokens = []

    class Collector(genai.StreamerBase):
        def write(self, token):
            tokens.extend(np.ravel(token).tolist())
            return genai.StreamingStatus.RUNNING

        def end(self):
            pass

    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, logprobs=1, **settings)
    result = pipeline.generate(
        prompt, images=list(map(ov.Tensor, images)), generation_config=config, streamer=Collector()
    )
    return tokens, result.scores[0]


def answers(pipeline, pair, *prompts):
    for prompt in prompts:
        images = [pair.image(number) for number in range(prompt.count("<ov_genai_image"))]
        yield prompt, images, *generate(pipeline, prompt, images, apply_chat_template=False)


def _logits(session, mmproj, text, images, answer):
    """Before each token of the answer, in f32 throughout. libmtmd's own helper decodes the images."""
    import llama_cpp as ll
    from llama_cpp import mtmd_cpp

    from gguf2ir.llama.mtmd import Mtmd
    from gguf2ir.llama.vocabulary import tokenize
    from gguf2ir.reference.encoder import embed_image
    from gguf2ir.reference.observer import Observer, Products
    from gguf2ir.reference.rounding import EXACT

    settings = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), _LONGEST) | dict.fromkeys(("type_k", "type_v"), 0)
    first, *rest = re.split(r"<ov_genai_image_(\d+)>", text)
    [tokens], past = tokenize(session, [first]), ll.llama_pos(0)
    observer = Observer(Products({}, {}, EXACT, ThreadPoolExecutor(1)), watched=0)
    with session.context(observer, threads=1, flash_attn_type=0, **settings) as context, Mtmd(session, mmproj) as mtmd:
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            context.decode(np.array([tokens]), past.value)
            pixels = images[int(number)]
            if (key := pixels.tobytes()) not in session.kept:
                session.kept[key] = embed_image(session, mmproj, pixels, {})
            image = mtmd.chunk(pixels), session.kept[key].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            place = past.value + len(tokens), 0, _LONGEST, ctypes.byref(past)
            no_callback = mtmd_cpp.mtmd_helper_post_decode_callback(), None
            with observer.watching():
                failed = mtmd_cpp.mtmd_helper_decode_image_chunk(
                    mtmd.handle, context.handle, *image, *place, *no_callback
                )
            assert not failed
            [tokens] = tokenize(session, [following])
        row = np.array([[*tokens, *answer[:-1]]])
        context.decode(row, past.value)
        return context.logits(row.size)[-len(answer) :].copy()
