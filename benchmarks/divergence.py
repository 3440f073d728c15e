"""How good an export is: its distance from the F16 model in llama.cpp, and its recall of facts in long prompts."""

import random
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import openvino as ov
from scipy.special import log_softmax

from gguf2ir.llama import vocabulary
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference import evaluation
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.runners import compiled, step

_WINDOW = 512
_FACTS, _DOCUMENT_TOKENS = 40, 3000  # Shorter documents share them.
_ROUNDS = 3
_OWNERS = (
    "baker", "pilot", "farmer", "doctor", "tailor", "judge", "miner", "singer", "nurse", "sailor", "teacher", "butcher",
    "painter", "priest", "soldier", "dancer", "lawyer", "waiter", "hunter", "banker", "driver", "poet", "chef", "guard",
    "actor", "barber", "clerk", "coach", "dentist", "editor", "gardener", "king", "mayor", "monk", "plumber", "queen",
    "shepherd", "student", "thief", "wizard",
)  # fmt: skip

Quiz = tuple[np.ndarray, list[range]]  # a document and then its questions, and the places of each answer's tokens


class Scorer:
    def __init__(self, f16: Path, text: str, prompt_tokens: int, scratch: Path) -> None:
        """A document of the recall test has about `prompt_tokens`, besides its questions."""
        self._f16, self._scratch = f16, scratch
        with LlamaProcess([f16], vocab_only=True) as llama:
            (tokens,) = llama.call(vocabulary.tokenize, [text])
            self._quizzes = list(_quizzes(llama, text, prompt_tokens))
        self._windows = np.array_split(np.array(tokens), -(-len(tokens) // _WINDOW))

    def divergence(self, folder: Path) -> tuple[float, float, float]:
        """The mean KL divergence from F16, that without each window's first token, and how often the likeliest agree.

        Both compute in f32. The first token's huge activations can make its logits count for a third of the mean.
        """
        model = ov.Core().read_model(folder / "openvino_model.xml")
        request, scores = compiled(model, Backend("sdpa")).create_infer_request(), []
        for window, file in zip(self._windows, self._references, strict=True):
            found, expected = log_softmax(step(request, window, 0)[0][0], 1), np.load(file)
            scores.append([np.vecdot(np.exp(expected), expected - found), found.argmax(1) == expected.argmax(1)])
        divergence, top_1 = np.hstack(scores).mean(1).tolist()
        return divergence, float(np.hstack([each[1:] for each, _ in scores]).mean()), top_1

    def recall(self, folder: Path) -> float:
        """The share of planted facts that greedy decoding gives back exactly, with the CPU plugin's defaults."""
        request, verdicts = ov.Core().compile_model(folder / "openvino_model.xml", "CPU").create_infer_request(), []
        for tokens, answers in self._quizzes:
            picks = step(request, tokens, 0)[0][0].argmax(1)
            verdicts += [all(picks[place - 1] == tokens[place] for place in answer) for answer in answers]
        return float(np.mean(verdicts))

    @cached_property
    def _references(self) -> list[Path]:
        """llama.cpp's log probabilities for each window. They are large, and are kept on disk."""
        files = [self._scratch / f"{self._f16.stem}-{number}.npy" for number in range(len(self._windows))]
        if not files[-1].exists():
            with LlamaProcess([self._f16]) as llama:
                for window, file in zip(self._windows, files, strict=True):
                    request = evaluation.Request("text-generation", None, [window], len(window), _WINDOW, roundings={})
                    np.save(file, log_softmax(llama.call(evaluation.evaluate, request).outputs, 1))
        return files


def _quizzes(llama: LlamaProcess, text: str, prompt_tokens: int) -> Iterator[Quiz]:
    """Facts such as "The secret number of the pilot is 4417." lie among the text's lines, and are then asked for."""
    lots, documents = random.Random(0), round(_DOCUMENT_TOKENS / prompt_tokens)
    subjects = [f"\nThe secret number of the {owner} is" for owner in _OWNERS]
    lines = llama.call(vocabulary.tokenize, [f"\n{line}" for line in text.splitlines() if line])
    stop = llama.call(vocabulary.tokenize, ["."])[0]
    for _ in range(_ROUNDS * documents):
        questions = llama.call(vocabulary.tokenize, lots.sample(subjects, _FACTS // documents))
        numbers = llama.call(vocabulary.tokenize, [f" {lots.randrange(1000, 10000)}" for _ in questions])
        facts = list(zip(questions, numbers, strict=True))
        pieces = [[*question, *number, *stop] for question, number in facts]
        for line in lots.sample(lines, len(lines)):
            if sum(map(len, pieces)) + len(line) <= prompt_tokens:
                pieces.append(line)
        lots.shuffle(pieces)
        tokens, answers = [token for piece in pieces for token in piece], []
        for question, number in facts:
            answers.append(range(start := len(tokens) + len(question), start + len(number)))
            tokens += [*question, *number, *stop]
        yield np.array(tokens), answers
