"""`bench`: load an export as `chat` does, and time it, beside llama.cpp on its source."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypedDict

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import MODEL_NAME, read_manifest
from gguf2ir.inference.drafts import usable_draft
from gguf2ir.inference.loading import choose_device, plan_loading
from gguf2ir.inference.speed import Engine, Measurement, Prompt, genai_engine, llama_engine, measure
from gguf2ir.npu.properties import Properties
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.verify import described_export, require_same_model
from gguf2ir.progress import Progress, Reporter
from gguf2ir.system import worker
from gguf2ir.system.arguments import user_path
from gguf2ir.verification.exported import ExportedModel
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
    folder, reporter = user_path(folder).absolute(), Reporter(progress)
    manifest = read_manifest(folder)
    export = described_export(manifest, folder)
    device = choose_device(manifest, device, properties, reporter.notice)
    npu_limit = properties.get("MAX_PROMPT_LEN", max_prompt) if device.startswith("NPU") else None
    length, new_tokens = _token_counts(export, prompt_tokens, new_tokens, npu_limit)
    loading = plan_loading(
        folder,
        manifest,
        device,
        properties,
        reporter.notice,
        max_prompt=max_prompt,
        prompt_tokens=length,
        new_tokens=new_tokens,
        draft=None if no_draft else usable_draft(folder, manifest, device, reporter.notice),
    )
    if loading.max_prompt and (length > loading.max_prompt or length + new_tokens > (loading.max_total or 0)):
        raise OptionError(
            f"The NPU is set up for a prompt of {loading.max_prompt:,} tokens, and {loading.max_total:,} with the "
            f"answer; pass --max-prompt {length + new_tokens}, or fewer tokens."
        )
    if export.takes_images:
        reporter.notice("The prompts hold only text, so the image encoder is loaded but not timed.")
    prompts = _prompts(export, length, 1 + runs)
    longest = max(len(prompt.tokens) for prompt in prompts)

    def timed(engine: str, on: str, library: str, load: Callable[[], Engine]) -> Measurement:
        """Each engine has a process of its own, for its peak memory."""
        try:
            with worker.started(measure, engine, on, library, load, prompts, max(new_tokens - 1, 0)) as result:
                return result(meanwhile=lambda: reporter.progress(f"Timing {engine} on the {on}"))
        except worker.RunError as error:
            raise OutputError(f"{engine} failed on the {on}: {error}.") from error

    engines = [("OpenVINO GenAI", device, "openvino_genai", partial(genai_engine, loading, export.pooling, longest))]
    with ExitStack() as stack:
        if source is not None:  # A mistake in it is found before anything is timed.
            model, llama = stack.enter_context(load_source(source, reporter, revision=revision))
            require_same_model(model, llama, manifest, reporter)
            llama.close()
            load = partial(llama_engine, model.paths, longest + new_tokens, export.task)
            engines.append(("llama.cpp", "CPU", "llama_cpp", load))
        results = [timed(*engine) for engine in engines]
    return Benchmark(
        output=str(folder),
        task=export.task,
        profile=export.profile,
        prompt_tokens=len(prompts[0].tokens),
        new_tokens=new_tokens,
        runs=runs,
        results=results,
        notices=reporter.notices,
    )


def _token_counts(export: ExportedModel, prompt: int | None, new: int | None, npu_limit: object) -> tuple[int, int]:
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


def _prompts(export: ExportedModel, length: int, count: int) -> list[Prompt]:
    """Real text, which experts are routed by. Each starts elsewhere in it, so that no prefix cache can serve it."""
    builder = PassageBuilder(export, read_text(None, 0), vocabulary_size=2**31)
    passages = builder.of_length(
        length, count, as_text=export.model_name != MODEL_NAME
    )  # VLMPipeline takes no token ids.
    return [Prompt(each.rows[0].tolist(), "".join(each.texts), each.query) for each in passages]
