"""Calibration's work in a llama.cpp process, and how its results come back a few at a time.

The parent imports this module to name these functions, so they import what needs `llama_cpp` themselves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from threadpoolctl import threadpool_limits

from gguf2ir import late
from gguf2ir.calibrate.dataset import Passage
from gguf2ir.calibrate.importance import Importance, Rounded
from gguf2ir.calibrate.levels import WINDOW, Level
from gguf2ir.errors import Gguf2irError, UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Progress, Reporter
from gguf2ir.source import GgufModel, open_gguf
from gguf2ir.source.peft import adapter_gguf
from gguf2ir.weights import Adapter, Job

if TYPE_CHECKING:
    from gguf2ir.calibrate.network import Network
    from gguf2ir.llama.session import Session

Item = TypeVar("Item")
Work = Iterator[Item | Progress | str]  # a string is a notice

_PROBE_TOKENS, _PROBE_WINDOW = 512, 128


@dataclass(frozen=True)
class Setup:
    """The model to run, and the text to run it on."""

    paths: tuple[Path, ...]
    adapters: tuple[Adapter, ...]
    generates: bool  # False for embedding and rerank models
    passages: list[Passage] | None = None  # None: the built-in ones


def round_model(
    session: "Session",
    setup: Setup,
    level: Level,
    jobs: Sequence[Job],
    imatrix: Mapping[str, Importance],
    journal: Path | None = None,
) -> Work[Rounded]:
    with _opened(session, setup, level.tokens, WINDOW) as (network, model):
        if setup.passages and network.tokens < 0.9 * level.tokens:
            yield f"The dataset has only {network.tokens} tokens; calibration does better with {level.tokens}."
        walk = late.walk.Walk(network, model, level, jobs, imatrix)
        with threadpool_limits(1, "blas"):  # `workers` shares out the work.
            yield from walk.run(journal)


def measure_losses(session: "Session", setup: Setup, groups: Mapping[str, Sequence[Job]]) -> Work[tuple[str, float]]:
    with _opened(session, setup, _PROBE_TOKENS, _PROBE_WINDOW) as (network, model):
        yield from late.sensitivity.losses(network, model, groups, setup.generates)


@contextmanager
def _opened(session: "Session", setup: Setup, tokens: int, length: int) -> "Iterator[tuple[Network, GgufModel]]":
    ids = late.text.windows(session, setup.passages, tokens, length)
    with (
        open_gguf(setup.paths[0]) as model,
        late.network.open_network(session, ids, embeddings=not setup.generates) as network,
    ):
        yield network, model


def run(setup: Setup, reporter: Reporter, work: Callable[..., Work[Item]], *arguments: Any) -> Iterator[Item]:
    """Run a generator in a process of its own, so that the export outlives it, and gets its memory back.

    Its progress and notices go to `reporter`, and the rest to the caller.
    """
    with LlamaProcess(setup.paths) as llama:
        if setup.adapters:
            with open_gguf(setup.paths[0]) as model:
                llama.load_adapters([(str(adapter_gguf(model, each.path)), each.scale) for each in setup.adapters])
        llama.call(_begin, work, (setup, *arguments))
        while (item := llama.call(_resume)) is not None:
            if isinstance(item, Progress):
                reporter.progress(item.stage, item.done, item.total)
            elif isinstance(item, str):
                reporter.notice(item, code="short-dataset")
            else:
                yield item


def _begin(session: "Session", work: Callable[..., Work[Any]], arguments: tuple[Any, ...]) -> None:
    session.kept["calibration"] = work(session, *arguments)


def _resume(session: "Session") -> Any:
    try:
        return next(session.kept["calibration"], None)
    except (Gguf2irError, MemoryError):
        raise
    except Exception as error:  # a graph that calibration does not understand, which need not stop the export
        raise UnsupportedModelError(f"Calibration failed on this model ({error!r})", "use --quality fast") from error
