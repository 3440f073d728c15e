"""How far an export of the sample lies from llama.cpp, with both computing in f32 so that only the weights differ."""

from pathlib import Path

import numpy as np
import openvino as ov
from scipy.special import log_softmax

from examples.sample_model import sample_gguf
from gguf2ir.llama import vocabulary
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference import evaluation
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.runners import compiled, step

_WINDOW = 512


class Judge:
    def __init__(self, text: str, scratch: Path) -> None:
        with LlamaProcess([sample_gguf("F16")], vocab_only=True) as llama:
            (tokens,) = llama.call(vocabulary.tokenize, [text])
        self._windows = np.array_split(np.array(tokens), -(-len(tokens) // _WINDOW))
        self._scratch = scratch

    def compare(self, folder: Path, source: str) -> tuple[float, float, float]:
        """The mean KL divergence from the source and from F16, and how often the likeliest token is F16's."""
        references = zip(self._references(source), self._references("F16"), strict=True)
        request = compiled(ov.Core().read_model(folder / "openvino_model.xml"), Backend("sdpa")).create_infer_request()
        scores = []
        for window, files in zip(self._windows, references, strict=True):
            found = log_softmax(step(request, window, 0)[0][0], 1)
            of_source, of_f16 = map(np.load, files)
            divergences = (np.vecdot(np.exp(expected), expected - found) for expected in (of_source, of_f16))
            scores.append([*divergences, found.argmax(1) == of_f16.argmax(1)])
        return tuple(np.hstack(scores).mean(1).tolist())

    def _references(self, source: str) -> list[Path]:
        """llama.cpp's log probabilities for each window. They are large, and are kept on disk."""
        files = [self._scratch / f"{source}-{number}.npy" for number in range(len(self._windows))]
        if not files[-1].exists():
            with LlamaProcess([sample_gguf(source)]) as llama:
                for window, file in zip(self._windows, files, strict=True):
                    request = evaluation.Request("text-generation", None, [window], len(window), _WINDOW, roundings={})
                    np.save(file, log_softmax(llama.call(evaluation.evaluate, request).outputs, 1))
        return files
