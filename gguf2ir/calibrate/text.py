"""The windows of tokens that calibration runs through the model. Runs in the child process."""

from collections.abc import Generator, Sequence
from itertools import accumulate, chain, cycle, islice

import llama_cpp as ll
import numpy as np

from gguf2ir.calibrate.dataset import Passage
from gguf2ir.calibrate.importance import MIN_TOKENS
from gguf2ir.calibrate.prompts import PROMPTS
from gguf2ir.calibrate.sampling import as_chat, sample
from gguf2ir.errors import OptionError
from gguf2ir.llama.session import Session
from gguf2ir.llama.vocabulary import tokenize
from gguf2ir.progress import Progress

_PASSAGE_TOKENS = 1024  # so that one long conversation does not take the place of all others


def windows(
    session: Session, passages: Sequence[Passage] | None, count: int, length: int
) -> Generator[Progress | str, None, np.ndarray]:
    """Returns token ids, [at most `count`, at most `length`], from the passages or else from the model itself."""
    length = min(length, ll.llama_model_n_ctx_train(session.model) or length)
    if passages is None:
        tokens = np.zeros((count, length), np.int32)
        for done in accumulate(sample(session, cycle(_ids(session, prompt) for prompt in PROMPTS), tokens)):
            yield Progress("Writing calibration text", done, tokens.size)
        return tokens

    wanted = count * length
    ids = list(islice(chain.from_iterable(_ids(session, passage)[:_PASSAGE_TOKENS] for passage in passages), wanted))
    if len(ids) < MIN_TOKENS:
        raise OptionError(f"The dataset has only {len(ids)} tokens; give about {wanted}, or leave out --dataset.")
    if len(ids) < wanted:
        yield f"The dataset has only {len(ids)} tokens; calibration does better with {wanted}."
    count = -(-len(ids) // length)
    tokens = np.array(ids[: len(ids) // count * count], np.int32).reshape(count, -1)
    if ll.llama_vocab_get_add_bos(session.vocab):
        tokens[:, 0] = ids[0]
    return tokens


def _ids(session: Session, passage: Passage) -> list[int]:
    return tokenize(session, [passage if isinstance(passage, str) else as_chat(session, passage)], add_special=True)[0]
