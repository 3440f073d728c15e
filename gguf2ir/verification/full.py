"""The checks of `gguf2ir verify`: the device's rules, the tokenizer, and a run on each backend."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import psutil

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import MODEL_NAME, TokenizerRecord
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.images import lay_out
from gguf2ir.reference.rounding import EXACT, Arithmetic
from gguf2ir.results import BrokenRule, Continuation, ErrorAndLimit, Figures, RunRecord, TokenizerCounts, Verification
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.system.arguments import is_present
from gguf2ir.system.resources import format_bytes
from gguf2ir.tokenizer import compare_tokenizer
from gguf2ir.verification import backends, report, rules, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.embeddings import EmbeddingCheck, compare_embeddings
from gguf2ir.verification.exported import ExportedModel
from gguf2ir.verification.layers import compare_layers, first_divergence
from gguf2ir.verification.metrics import Comparison, compare, figures
from gguf2ir.verification.passages import Passage, PassageBuilder
from gguf2ir.verification.reference import Reference, Verdict
from gguf2ir.vision.projector import Projector

_LONGEST_PASSAGE, _SCORED_PAST_WINDOW = 512, 64
_PROMPT_TOKENS, _NEW_TOKENS = 32, 16
# Parameters times tokens, and tokens: what takes a laptop about a minute for all runs together.
_AFFORDABLE_WORK, _AFFORDABLE_LENGTH = 1e12, 2048
_COPIES_OF_LOGITS = 4  # llama.cpp's, the first run's, and another run's on both ends of a pipe


@dataclass
class _Run:
    backend: Backend
    arithmetic: Arithmetic = EXACT
    problem: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    verdict: Verdict | None = None
    same_weights: Verdict | None = None
    figures: Figures = field(default_factory=Figures)
    against_cpu: Figures | None = None
    continuation: Continuation | None = None

    @property
    def worst_passage(self) -> Passage:
        verdict = self.same_weights or self.verdict
        return (verdict or next(each for each in self.comparisons if not each.is_finite)).passage

    def record(self) -> RunRecord:
        return {
            "label": str(self.backend),
            "backend": self.backend.name,
            "device": self.backend.device,
            "precision": "f32" if self.backend.is_f32 else "default",
            "passed": self.problem is None,
            **_error_and_limit(self.verdict),
            **self.figures,
            "same_weights": _error_and_limit(self.same_weights) if self.same_weights else None,
            "against_cpu": self.against_cpu,
            "continuation": self.continuation,
        }


def _error_and_limit(verdict: Verdict | None) -> ErrorAndLimit:
    return {"error": verdict.error**0.5, "limit": verdict.tolerance**0.5} if verdict else {"error": None, "limit": None}


class FullCheck:
    def __init__(
        self,
        model: GgufModel,
        llama: LlamaProcess,
        export: ExportedModel,
        text: str,
        tokens: int,
        reporter: Reporter,
        projector: Projector | None = None,
    ) -> None:
        self._model, self._llama, self._export, self._reporter = model, llama, export, reporter
        self._reference = Reference(model, llama, export)
        self._builder = PassageBuilder(export, text, llama.facts.vocabulary_size)
        self._passages = self._builder.ordinary(tokens, min(tokens // 4, _LONGEST_PASSAGE))
        self._passages += self._past_window(tokens)
        self._require_memory()
        self._runs: list[_Run] = []  # The first is the CPU in f32.
        self._cpu_outputs: list[np.ndarray] = []
        self._continued: dict[tuple[int, ...], Passage] = {}  # Most backends write the same tokens.
        self._problems: list[str] = []
        self._projector = projector
        self._encoder: EmbeddingCheck | None = None

    def result(self, device: str, tokenizer_record: TokenizerRecord, with_layers: bool) -> Verification:
        broken_rules = self._broken_rules(device)
        tokenizer = self._check_tokenizer(tokenizer_record)
        embeddings = self._check_encoder(self._projector) if self._projector else None
        llama_cpp = self._measure_llama_cpp()
        self._check_backends(device)
        self._check_weights()
        broken_rules = self._judge_rules(broken_rules + self._reference.overflows(device), device)
        first, layers = self._runs[0], []
        if with_layers and first.comparisons:
            self._reporter.progress("Comparing the layers")
            layers = compare_layers(self._reference, first.worst_passage)
        return Verification(
            passed=not self._problems,
            source=self._model.origin,
            output=self._export.folder,
            name=self._model.name,
            task=self._export.task,
            profile=self._export.profile,
            device=device,
            summary=report.describe_loss(first.figures) if first.figures else "not measured",
            problems=self._problems,
            notices=list(self._reporter.notices),
            runs=[run.record() for run in self._runs],
            llama_cpp=llama_cpp,
            tokenizer=tokenizer,
            image_embeddings=embeddings,
            rules=broken_rules,
            layers=layers,
            first_divergence=first_divergence(layers, output_agrees=not first.problem),
        )

    def points(self) -> list[report.TokenPoint]:
        """The first run, token by token or text by text."""
        points = []
        for comparison in self._runs[0].comparisons if self._runs[0].figures else ():
            passage = comparison.passage
            labels = passage.texts or self._builder.decode(passage.rows[0][-passage.scored :, None])
            values = comparison.details.get("kl", comparison.errors**0.5)
            points += [report.TokenPoint(labels[n], float(value), is_first=not n) for n, value in enumerate(values)]
        return points

    def _past_window(self, tokens: int) -> list[Passage]:
        window = self._llama.facts.window
        length = min(window + max(window // 4, _SCORED_PAST_WINDOW // 2), self._export.context_length)
        is_passed_already = max(len(row) for passage in self._passages for row in passage.rows) >= length
        if not window or length <= window or is_passed_already:
            return []
        work = length * sum(math.prod(tensor.shape) for tensor in self._model.tensors.values())
        if length > tokens and (length > _AFFORDABLE_LENGTH or work > _AFFORDABLE_WORK):
            self._reporter.notice(
                f"The attention window of {window} tokens was not tested, as that takes long; pass --tokens {length}."
            )
            return []
        count = 3 if self._export.has_experts else 1
        return self._builder.past_window(length, min(length - window, _SCORED_PAST_WINDOW), count)

    def _require_memory(self) -> None:
        logit_bytes = 4 * self._llama.facts.vocabulary_size * sum(passage.scored for passage in self._passages)
        needed = self._export.weight_bytes + self._reference.cache_bytes + _COPIES_OF_LOGITS * logit_bytes
        if needed > (free := psutil.virtual_memory().available):
            raise OptionError(
                f"The comparison takes {format_bytes(needed)} of memory, and {format_bytes(free)} is free; "
                "close other programs, or lower --tokens."
            )

    def _broken_rules(self, device: str) -> list[BrokenRule]:
        self._reporter.progress(f"Checking the rules of the {device}")
        try:
            return worker.run(rules.check_model, self._export, device)
        except worker.RunError as error:
            raise OutputError(f"OpenVINO cannot read {self._export.model_path} ({error}); export again.") from error

    def _judge_rules(self, broken: list[BrokenRule], device: str) -> list[BrokenRule]:
        """A broken rule is only a warning if the device itself has run the model correctly."""
        on_device = [run for run in self._runs if run.backend.device == device]
        if on_device and not any(run.problem for run in on_device):
            broken = [{**rule, "is_fatal": False} for rule in broken]
        self._problems += [rule["message"] for rule in broken if rule["is_fatal"]]
        self._reporter.notice(*(rule["message"] for rule in broken if not rule["is_fatal"]))
        return broken

    def _check_tokenizer(self, record: TokenizerRecord) -> TokenizerCounts:
        self._reporter.progress("Comparing token ids and chat prompts")
        export, texts = self._export, self._builder.paragraphs()
        found = compare_tokenizer(self._model, export.folder, self._llama, task=export.task, record=record, texts=texts)
        if found.wrong:  # --tokenizer may have been given because llama.cpp's ids are wrong.
            tell = self._reporter.notice if record.get("kind") == "supplied" else self._problems.append
            tell(f"The token ids differ from llama.cpp's: {found.wrong[0]}.")
        if found.chat:
            features, cause = " or ".join(found.chat), next(iter(found.chat.values()))
            self._problems.append(f"The chat prompt differs from the source's with {features}: {cause}.")
        if found.unprepared:
            self._reporter.notice(
                f"This folder's chat template handles {' and '.join(found.unprepared)} differently from llama.cpp's "
                "server, as it is from an earlier gguf2ir; to renew it, export again with --tokenizer-only --overwrite."
            )
        if found.rare:
            self._reporter.notice(f"The tokenizer differs from llama.cpp's on unusual text: {found.rare[0]}.")
        return TokenizerCounts(
            texts=found.texts,
            differences=len(found.wrong),
            rare_differences=len(found.rare),
            conversations=found.conversations,
            chat_differences=found.chat,
        )

    def _check_encoder(self, projector: Projector) -> ErrorAndLimit:
        """Its image then joins the passages."""
        self._reporter.progress("Comparing an image's embeddings")
        export = self._export
        try:
            encoder = self._encoder = compare_embeddings(export.folder, projector, self._llama, export.encoder_tensors)
        except worker.RunError as error:
            raise OutputError(
                f"OpenVINO cannot run the image encoder in {export.folder} ({error}); export again."
            ) from error
        if encoder.problem:
            self._problems.append(f"The export fails, as {encoder.problem}.")
        image = self._llama.call(lay_out, projector.file.paths[0], encoder.pixels, encoder.expected)
        self._passages += self._builder.around_image(image, projector.contract, 3 if export.has_experts else 1)
        return {"error": encoder.error**0.5 if math.isfinite(encoder.error) else None, "limit": encoder.tolerance**0.5}

    def _measure_llama_cpp(self) -> Figures:
        comparisons = []
        for done, passage in enumerate(self._passages):
            self._reporter.progress("Running llama.cpp", done, len(self._passages))
            self._reference.tolerance(passage)  # Its control runs now, while progress is shown.
            comparisons.append(self._reference.by_default(passage))
        return figures(self._export.task, comparisons) if all(each.is_finite for each in comparisons) else {}

    def _check_weights(self) -> None:
        if self._export.roundings and not self._reference.same_weights:
            self._reporter.notice(report.NO_SAME_WEIGHTS)
        if mismatched := self._reference.mismatched_tensors():
            self._problems.append(f"The export fails, as {report.describe_tensors(mismatched)}.")
        if (first := self._runs[0]).figures and not first.problem and report.is_ruined(first.figures):
            self._problems.append(report.RUINED)

    def _check_backends(self, device: str) -> None:
        has_device = device == "CPU" or is_present(device, worker.run(backends.available_devices))
        self._runs.append(self._run(Backend.plain(self._export)))
        for backend in backends.backends_for(self._export, device, has_device):
            try:
                self._runs.append(self._run(backend))
            except MemoryError:
                self._reporter.notice(f"Memory ran out, so there is no result for {backend}.")
        if not has_device:
            self._reporter.notice(f"OpenVINO finds no {device}, so its rules were checked but nothing ran on it.")
        first_with: dict[str | None, Backend] = {}  # Each cause is told once.
        for run in self._runs:
            first_with.setdefault(run.problem, run.backend)
        self._problems += [f"The export fails ({backend}): {cause}." for cause, backend in first_with.items() if cause]

    def _run(self, backend: Backend) -> _Run:
        self._reporter.progress(f"Running {backend}")
        run = _Run(backend)
        try:
            if not backend.is_f32 or backend.name == "npu":
                run.arithmetic = worker.run(backends.arithmetic_of, self._export, backend)
            if backend.shows_outputs:
                self._compare_outputs(run)
            if self._export.generates and run.problem != report.NOT_FINITE:
                self._compare_continuation(run)
        except worker.RunError as error:
            run.problem = report.cannot_run(error)
        return run

    def _compare_outputs(self, run: _Run) -> None:
        reference, task = self._reference, self._export.task
        outputs = worker.run(runners.outputs, self._export, run.backend, self._passages)
        run.comparisons = list(map(reference.compare, self._passages, outputs))
        if not all(comparison.is_finite for comparison in run.comparisons):
            run.problem = report.NOT_FINITE
            return
        run.figures, run.verdict = figures(task, run.comparisons), reference.judge(run.comparisons, run.arithmetic)
        if not run.verdict.problem and (same := reference.same_weights):
            run.same_weights = same.judge(list(map(same.compare, self._passages, outputs)), run.arithmetic)
        run.problem = (run.same_weights or run.verdict).problem
        if not self._runs:
            self._cpu_outputs = outputs
        elif self._cpu_outputs and not run.backend.is_f32:
            each = zip(self._passages, self._cpu_outputs, outputs, strict=True)
            run.against_cpu = figures(task, [compare(task, *arguments) for arguments in each])

    def _compare_continuation(self, run: _Run) -> None:
        """llama.cpp reads what the pipeline wrote, so that one near tie does not spoil all tokens after it."""
        export, origin = self._export, self._passages[0]
        if self._encoder:
            origin = self._passages[-1]
            [prompt] = origin.rows
            written = worker.run(runners.answer, export, run.backend, origin, self._encoder.pixels, _NEW_TOKENS)
        elif export.model_name != MODEL_NAME:  # VLMPipeline takes no token ids.
            [origin] = self._builder.of_length(min(_PROMPT_TOKENS, export.context_length // 2), 1, as_text=True)
            [prompt], origin = origin.rows, replace(origin, prompt="".join(origin.texts), scored=origin.size)
            count = min(_NEW_TOKENS, export.context_length - len(prompt))
            written = worker.run(runners.answer, export, run.backend, origin, None, count)
        else:
            prompt = origin.rows[0][: min(_PROMPT_TOKENS, export.context_length // 2)]
            if not run.backend.shows_outputs:  # Nothing else tries this backend past the window.
                origin = max(self._passages, key=lambda passage: passage.size)
                prompt = origin.rows[0][: max(export.context_length - _NEW_TOKENS, len(prompt))]
            count = min(_NEW_TOKENS, export.context_length - len(prompt))
            written = worker.run(runners.continuation, export, run.backend, prompt, count)
        passage = Passage((np.append(prompt, written[:-1]),), len(written), image=origin.image)
        passage = self._continued.setdefault(tuple(passage.rows[0]), passage)
        [text] = self._builder.decode([written])
        prompt_text = origin.prompt or self._builder.decode([prompt])[0]
        same = int((self._reference.expected(passage).argmax(1) == written).sum())
        run.continuation = {"prompt": prompt_text, "text": text, "tokens": len(written), "same_tokens": same}
        closest = self._reference.same_weights or self._reference  # What int4 loses would excuse nearly any token.
        if not closest.would_write(passage, written, closest.tolerance(origin, run.arithmetic)):
            run.problem = (
                run.problem or f"{'VLM' if self._encoder else 'LLM'}Pipeline writes {text!r}, which llama.cpp would not"
            )
