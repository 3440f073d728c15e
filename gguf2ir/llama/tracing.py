"""What the parent asks of the child in order to trace a model. `llama_cpp` is imported only there."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gguf2ir.graph.nodes import Task
from gguf2ir.lift.traces import Probe, Trace

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


def window_and_vocabulary_size(session: "Session") -> tuple[int, int]:
    import llama_cpp as ll

    return ll.llama_model_n_swa(session.model), ll.llama_vocab_n_tokens(session.vocab)


def has_encoder_and_decoder(session: "Session") -> bool:
    import llama_cpp as ll

    return bool(ll.llama_model_has_encoder(session.model) and ll.llama_model_has_decoder(session.model))


def is_diffusion(session: "Session") -> bool:
    import llama_cpp as ll

    return bool(ll.llama_model_is_diffusion(session.model))


def record(session: "Session", probes: Sequence[Probe], weights: frozenset[str], task: Task) -> list[Trace]:
    from gguf2ir.llama.recorder import Recorder

    recorder = Recorder(session, weights)
    with recorder.opened(task):
        return [recorder.record(probe) for probe in probes]
