"""Calibration's work in the llama.cpp process, and how its results come back a few at a time.

The parent imports this module to name these functions, so they import what needs `llama_cpp` themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gguf2ir.calibrate.dataset import Passage
from gguf2ir.calibrate.importance import Importance, Rounded, is_coarse
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Progress, Reporter
from gguf2ir.source import open_gguf
from gguf2ir.weights import Job

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session

Item = TypeVar("Item")
Work = Iterator[Item | Progress | str]  # a string is a notice

# Windows of text, and tokens in each. Only error feedback on 4 bits gains enough from more to be worth the time.
_SHORT_TEXT, _LONG_TEXT = (16, 128), (32, 256)


@dataclass(frozen=True)
class Corpus:
    passages: list[Passage] | None  # None: the model writes its own
    generates: bool  # False for embedding and rerank models


def measure_importance(session: "Session", corpus: Corpus, jobs: Sequence[Job]) -> Work[tuple[str, Importance]]:
    from gguf2ir.calibrate import text, walk
    from gguf2ir.calibrate.network import open_network

    windows = yield from text.windows(session, corpus.passages, *_SHORT_TEXT)
    with open_network(session, windows, embeddings=not corpus.generates) as network:
        yield from walk.measure_importance(network, jobs)


def round_with_feedback(session: "Session", corpus: Corpus, path: Path, jobs: Sequence[Job]) -> Work[Rounded]:
    from gguf2ir.calibrate import text, walk
    from gguf2ir.calibrate.network import open_network

    windows = yield from text.windows(
        session, corpus.passages, *(_LONG_TEXT if any(map(is_coarse, jobs)) else _SHORT_TEXT)
    )
    with open_gguf(path) as model, open_network(session, windows, embeddings=not corpus.generates) as network:
        yield from walk.round_with_feedback(network, model, jobs)


def relay(llama: LlamaProcess, reporter: Reporter, work: Callable[..., Work[Item]], *arguments: Any) -> Iterator[Item]:
    """Run a generator in the child. Its progress and notices go to `reporter`, and the rest to the caller."""
    llama.call(_begin, work, arguments)
    while (item := llama.call(_resume)) is not None:
        if isinstance(item, Progress):
            reporter.progress(item.stage, item.done, item.total)
        elif isinstance(item, str):
            reporter.notice(item)
        else:
            yield item


def _begin(session: "Session", work: Callable[..., Work[Any]], arguments: tuple[Any, ...]) -> None:
    session.kept["calibration"] = work(session, *arguments)


def _resume(session: "Session") -> Any:
    return next(session.kept["calibration"], None)
