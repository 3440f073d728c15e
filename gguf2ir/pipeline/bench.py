"""`bench`: load an export as `chat` does, and time it, beside llama.cpp on its source."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypedDict

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.npu.properties import Properties
from gguf2ir.opened import open_source
from gguf2ir.options import Options
from gguf2ir.pipeline.verify import as_exported, require_same_model
from gguf2ir.progress import Progress, Reporter
from gguf2ir.runtime.drafting import GREEDY
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import choose_device, recipe_here
from gguf2ir.runtime.speed import Engine, Measurement, Prompt, genai_engine, llama_engine, measure
from gguf2ir.system import worker
from gguf2ir.verification.passages import PassageBuilder, read_text

_PROMPT_TOKENS, _NEW_TOKENS = 512, 64


class Benchmark(TypedDict):
    """As `gguf2ir bench --json` prints it."""

    output: str
    task: str
    profile: str
    prompt_tokens: int
    new_tokens: int
    runs: int
    results: list[Measurement]  # the export's, and then llama.cpp's
    notices: list[str]


def bench(
    folder: Path,
    *,
    device: str | None,
    source: str | None,
    revision: str | None,
    prompt_tokens: int | None,
    new_tokens: int | None,
    runs: int,
    no_draft: bool = False,
    max_prompt: int | None,
    properties: Properties,
    progress: Callable[[Progress], None],
) -> Benchmark:
    """The arguments are the options of `gguf2ir bench`."""
    export, reporter = Export.open(folder), Reporter(progress)
    is_npu = choose_device(export, device, properties)[0] == "NPU"
    npu_limit = properties.get("MAX_PROMPT_LEN", max_prompt) if is_npu else None
    length, new_tokens = _token_counts(export, prompt_tokens, new_tokens, npu_limit)
    recipe = recipe_here(
        export, device, properties, drafting=None if no_draft else "draft", generation=GREEDY,
        max_prompt=max_prompt, prompt_tokens=length, new_tokens=new_tokens,
    )  # fmt: skip
    reporter.notice(*recipe.remarks, code="loading")
    if recipe.max_prompt and (length > recipe.max_prompt or length + new_tokens > recipe.max_total):
        raise OptionError(
            f"The NPU is set up for a prompt of {recipe.max_prompt:,} tokens, and {recipe.max_total:,} with the answer",
            f"pass --max-prompt {length + new_tokens}, or fewer tokens",
        )
    if export.takes_images:
        reporter.notice("The prompts hold only text, so the image encoder is loaded but not timed.", code="text-only")
    prompts = _prompts(export, length, 1 + runs)
    longest = max(len(prompt.tokens) for prompt in prompts)

    def timed(engine: str, on: str, library: str, load: Callable[[], Engine]) -> Measurement:
        """Each engine has a process of its own, for its peak memory."""
        try:
            with worker.started(measure, engine, on, library, load, prompts, max(new_tokens - 1, 0)) as result:
                return result(meanwhile=lambda: reporter.progress(f"Timing {engine} on the {on}"))
        except worker.RunError as error:
            raise OutputError(f"{engine} failed on the {on}: {error}.") from error

    engines = [("OpenVINO GenAI", recipe.device, "openvino_genai", partial(genai_engine, recipe))]
    with ExitStack() as stack:
        if source is not None:  # A mistake in it is found before anything is timed.
            options = as_exported(Options(revision=revision), export)
            opened = stack.enter_context(open_source(source, options, reporter=reporter))
            require_same_model(opened, export)
            opened.llama.close()
            load = partial(llama_engine, opened.model.paths, longest + new_tokens, export.task)
            engines.append(("llama.cpp", "CPU", "llama_cpp", load))
        results = [timed(*engine) for engine in engines]
    return Benchmark(
        output=str(export.folder),
        task=export.task,
        profile=export.manifest["profile"],
        prompt_tokens=len(prompts[0].tokens),
        new_tokens=new_tokens,
        runs=runs,
        results=results,
        notices=reporter.notices,
    )


def _token_counts(export: Export, prompt: int | None, new: int | None, npu_limit: object) -> tuple[int, int]:
    """The defaults shrink to what the model takes. Counts that were asked for must fit."""
    context = export.context_length
    if new and not export.generates:
        raise OptionError(f"A model for the task {export.task!r} writes no tokens; leave out --new-tokens.")
    new = new or (min(_NEW_TOKENS, max(context // 4, 2)) if export.generates else 0)
    most = npu_limit if isinstance(npu_limit, int) else context
    prompt = prompt or max(min(_PROMPT_TOKENS, context - new, most), 1)
    if prompt + new > context:
        raise OptionError(f"That makes {prompt + new:,} tokens, and the model's context is {context:,}; ask for fewer.")
    return prompt, new


def _prompts(export: Export, length: int, count: int) -> list[Prompt]:
    """Real text, which experts are routed by. Each starts elsewhere in it, so that no prefix cache can serve it."""
    builder = PassageBuilder(export, read_text(None, 0), vocabulary_size=2**31)
    passages = builder.of_length(length, count, as_text=export.is_split)
    return [Prompt(each.rows[0].tolist(), "".join(each.texts), each.query) for each in passages]
