"""Whatever a pipeline was asked before, it answers as a fresh stateful one does.

The backend, the scheduler and the prefix cache are GenAI's defaults. Only the arithmetic is f32, so that any
difference is a fault. GGUF2IR_SEED gives other requests in another order.
"""

import functools
import os

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.verification.runners import step
from tests.lower.harness import EXACT
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:start_chat:DeprecationWarning")
SEED = int(os.environ.get("GGUF2IR_SEED", "0"))
CACHE_BLOCK, STATE_BLOCK = 32, 256  # tokens
GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 1}
BEAMS = {"max_new_tokens": 6, "ignore_eos": True, "num_beams": 3, "num_return_sequences": 3}


class Interrupter(genai.StreamerBase):
    def __init__(self, status, after):
        super().__init__()
        self.replies = [genai.StreamingStatus.RUNNING] * after + [status]

    def write(self, token):
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]

    def end(self):
        pass


class Application:
    """Each public method is one way of using a pipeline, and checks the answers that it gets."""

    def __init__(self, folder, properties):
        self.folder, self.random = folder, np.random.default_rng(SEED)
        self.pipeline = genai.LLMPipeline(folder, "CPU", **properties | EXACT)
        self.tokenizer = self.pipeline.get_tokenizer()
        self._fresh = functools.cache(self._ask_a_fresh_pipeline)

    def repeat_a_prompt(self):
        for length in (STATE_BLOCK, self._near_a_boundary()):
            prompt = self._tokens(length)
            self.ask(prompt)
            self.ask(prompt)

    def share_a_prefix(self):
        prefix = self._tokens(self._near_a_boundary())
        for prompt in (prefix + self._tokens(9), prefix, prefix + self._tokens(1)):
            self.ask(prompt)

    def batch_unequal_prompts(self):
        prompts = [self._tokens(length) for length in self.random.permutation([1, 11, CACHE_BLOCK + 1])]
        ids, mask = (np.zeros((len(prompts), CACHE_BLOCK + 1), np.int64) for _ in range(2))
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
        result = self.pipeline.generate(genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(mask)), **GREEDY)
        for prompt, tokens, score in zip(prompts, result.tokens, result.scores, strict=True):
            assert ([tokens], [score]) == self._fresh(prompt)

    def search_with_beams(self):
        prompt = self._tokens(CACHE_BLOCK - 2)
        result = self.pipeline.generate(_tensor(prompt), **BEAMS)
        assert (result.tokens, result.scores) == self._fresh(prompt, beams=True)
        for tokens, score in zip(result.tokens, result.scores, strict=True):  # Both could mix up the beams' states.
            assert score * len(tokens) == pytest.approx(self._likelihood(prompt, tokens), abs=1e-3)

    def cancel(self):
        prompt = self._tokens(self._near_a_boundary())
        self._ask_and_cancel(_tensor(prompt))
        self.ask(prompt)

    def chat(self):
        """Noise is seldom tokenized again as it was written, so GenAI has to cut its cache back."""
        self.pipeline.start_chat()
        history = self._say([], lambda history: [history[-1]["content"]])
        self._ask_and_cancel([self._text()])
        self._say(history, lambda history: [history[-1]["content"]])
        self.pipeline.finish_chat()

    def edit_a_history(self):
        self.pipeline.start_chat()  # Without it, GenAI cuts the last request's cache down to nothing, and crashes.
        history = self._say([], genai.ChatHistory)
        history[-1]["content"] = self._text()
        history = self._say(history, genai.ChatHistory)
        history[0]["content"] += "!"
        self._say(history[:2], genai.ChatHistory)
        self.pipeline.finish_chat()

    def ask(self, prompt):
        result = self.pipeline.generate(_tensor(prompt), **GREEDY)
        assert (result.tokens, result.scores) == self._fresh(prompt)

    def _ask_and_cancel(self, prompt):
        """PagedAttention calls the streamer on another thread, so a short answer could end before it is cancelled."""
        streamer = Interrupter(genai.StreamingStatus.CANCEL, 2)
        self.pipeline.generate(prompt, streamer=streamer, **GREEDY | {"max_new_tokens": 100_000})

    def _say(self, history, as_input):
        history = [*history, {"role": "user", "content": self._text()}]
        result = self.pipeline.generate(as_input(history), **GREEDY)
        text = self.tokenizer.apply_chat_template(history, add_generation_prompt=True)
        tokens, scores = self._fresh(tuple(self.tokenizer.encode(text, add_special_tokens=False).input_ids.data[0]))
        assert (result.texts, result.scores) == (self.tokenizer.decode(tokens), scores)
        return [*history, {"role": "assistant", "content": result.texts[0]}]

    def _ask_a_fresh_pipeline(self, prompt, beams=False):
        pipeline = genai.LLMPipeline(self.folder, self.tokenizer, "CPU", ATTENTION_BACKEND="SDPA", **EXACT)
        result = pipeline.generate(_tensor(prompt), **BEAMS if beams else GREEDY)
        return result.tokens, pytest.approx(result.scores, abs=1e-3)

    @functools.cached_property
    def _model(self):
        return ov.Core().compile_model(self.folder / "openvino_model.xml", "CPU", EXACT)

    def _likelihood(self, prompt, tokens):
        logits = step(self._model.create_infer_request(), np.array([*prompt, *tokens[:-1]]), 0)[0][0, -len(tokens) :]
        return (logits[range(len(tokens)), tokens] - np.logaddexp.reduce(logits, 1)).sum()

    def _near_a_boundary(self):
        return self.random.choice([CACHE_BLOCK, 2 * CACHE_BLOCK, STATE_BLOCK]) + self.random.integers(-1, 2)

    def _tokens(self, count):
        return tuple(self.random.integers(0, 256, count).tolist())

    def _text(self):
        return "".join(self.random.choice(list("etaion hr"), self.random.integers(5, 40)))


def _tensor(prompt):
    return ov.Tensor(np.array([prompt], np.int64))


USES = [
    Application.repeat_a_prompt,
    Application.share_a_prefix,
    Application.batch_unequal_prompts,
    Application.search_with_beams,
    Application.cancel,
    Application.chat,
    Application.edit_a_history,
]


@pytest.mark.parametrize(
    ("kind", "is_served"),
    [
        ("gemma3", False),  # paged caches, with a window and without
        ("gemma2", False),  # the same, stateful
        ("lfm2", False),  # a convolution
        ("qwen35", False),  # a delta net
        ("granitehybrid", False),  # a state space
        ("minimax-01", False),  # a state without a convolution
        ("mamba", False),  # no cache at all
        ("qwen35", True),
        ("lfm2", True),
    ],
)
def test_no_request_changes_the_answer_to_another(tmp_path, kind, is_served):
    source = write_tiny_model(tmp_path / "tiny.gguf", kind)
    folder = gguf2ir.export(source, tmp_path / "out", paged_attention=is_served, verify=False).output
    application = Application(folder, {"scheduler_config": genai.SchedulerConfig()} if is_served else {})
    for use in application.random.permutation(USES):
        use(application)
        application.ask(tuple(range(20)))
