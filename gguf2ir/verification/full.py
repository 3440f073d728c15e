"""The checks of `gguf2ir verify`: the device's rules, the tokenizer, and a run on each backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gguf2ir.errors import OutputError
from gguf2ir.reference.rounding import EXACT, Arithmetic
from gguf2ir.results import BrokenRule, Continuation, ErrorAndLimit, Figures, RunRecord, TokenizerCounts, Verification
from gguf2ir.system import worker
from gguf2ir.system.arguments import is_present
from gguf2ir.system.resources import format_bytes
from gguf2ir.tokenizer.check import compare_tokenizer
from gguf2ir.verification import backends, drafts, report, rules, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.driver import Check, Problem, cannot_run, problems_found, require_memory
from gguf2ir.verification.embeddings import EmbeddingCheck
from gguf2ir.verification.layers import compare_layers, first_divergence
from gguf2ir.verification.metrics import Comparison, compare, figures
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.reference import Verdict
from gguf2ir.verification.subject import Subject

_FEWER_TOKENS = "lower --tokens"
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


def _error_and_limit(found: Verdict | EmbeddingCheck | None) -> ErrorAndLimit:
    error = found.error**0.5 if found and math.isfinite(found.error) else None
    return {"error": error, "limit": found.tolerance**0.5 if found else None}


class FullCheck:
    def __init__(self, subject: Subject, tokens: int, device: str) -> None:
        self._subject, self._device, self._export, self._reporter = (
            subject,
            device,
            subject.export,
            subject.source.reporter,
        )
        self._model, self._llama = subject.source.model, subject.source.llama
        self._reference, self._builder = subject.reference, subject.builder
        self._passages = self._builder.ordinary(tokens, min(tokens // 4, _LONGEST_PASSAGE))
        self._passages += self._past_window(tokens)
        self._runs: list[_Run] = []  # The first is the CPU in f32.
        self._cpu_outputs: list[np.ndarray] = []
        self._continued: dict[tuple[int, ...], Passage] = {}  # Most backends write the same tokens.

    def result(self, with_layers: bool) -> Verification:
        logit_bytes = 4 * self._llama.facts.vocabulary_size * sum(passage.scored for passage in self._passages)
        checks = [
            Check("Comparing token ids and chat prompts", self._check_tokenizer),
            *self._subject.first_checks(),
            Check("Running llama.cpp", self._check_backends, self._subject.memory + _COPIES_OF_LOGITS * logit_bytes),
        ]
        if "draft" in self._export.manifest:
            memory = self._subject.memory + self._export.manifest["draft"]["size_bytes"]
            checks.append(Check("Generating with the draft", partial(drafts.trial, self._subject), memory))
        self._tell_memory(require_memory(checks, _FEWER_TOKENS))
        broken_rules = self._broken_rules()
        found = problems_found(checks, self._reporter, _FEWER_TOKENS)
        problems = [f"The export fails, as {'; '.join(filter(None, problem))}." for problem in found]
        broken_rules = self._judge_rules(broken_rules + self._reference.overflows(self._device))
        problems += [rule["message"] for rule in broken_rules if rule["is_fatal"]]
        encoder = self._subject.encoder
        first, layers = self._runs[0], []
        if with_layers and first.comparisons:
            self._reporter.progress("Comparing the layers")
            layers = compare_layers(self._reference, first.worst_passage)
        return Verification(
            passed=not problems,
            source=self._model.origin,
            output=self._export.folder,
            name=self._model.name,
            task=self._export.task,
            profile=self._export.manifest["profile"],
            device=self._device,
            summary=report.describe_loss(first.figures) if first.figures else "not measured",
            problems=problems,
            notices=self._reporter.notices,
            runs=[run.record() for run in self._runs],
            llama_cpp=self._llama_cpp,
            tokenizer=self._tokenizer,
            image_embeddings=_error_and_limit(encoder) if encoder else None,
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

    def _tell_memory(self, needed: int) -> None:
        text = f"This takes about {format_bytes(needed)} of memory"
        if Backend("npu") in backends.backends_for(self._export, self._device, is_present=False):
            most = needed - self._export.weight_bytes + backends.npu_pipeline_memory(self._export.tensors)
            text += f", and {format_bytes(most)} to run the NPU pipeline without an NPU"
        self._reporter.progress(text + ".")

    def _past_window(self, tokens: int) -> list[Passage]:
        window = self._llama.facts.window
        length = min(window + max(window // 4, _SCORED_PAST_WINDOW // 2), self._export.context_length)
        is_passed_already = max(len(row) for passage in self._passages for row in passage.rows) >= length
        if not window or length <= window or is_passed_already:
            return []
        work = length * sum(math.prod(tensor.shape) for tensor in self._model.tensors.values())
        if length > tokens and (length > _AFFORDABLE_LENGTH or work > _AFFORDABLE_WORK):
            self._reporter.notice(
                f"The attention window of {window} tokens was not tested, as that takes long; pass --tokens {length}.",
                code="window-unchecked",
            )
            return []
        count = 3 if self._export.has_experts else 1
        return self._builder.past_window(length, min(length - window, _SCORED_PAST_WINDOW), count)

    def _broken_rules(self) -> list[BrokenRule]:
        self._reporter.progress(f"Checking the rules of the {self._device}")
        try:
            return worker.run(rules.check_model, self._export, self._device)
        except worker.RunError as error:
            raise OutputError(f"OpenVINO cannot read {self._export.model_path} ({error})", "export again") from error

    def _judge_rules(self, broken: list[BrokenRule]) -> list[BrokenRule]:
        """A broken rule is only a warning if the device itself has run the model correctly."""
        on_device = [run for run in self._runs if run.backend.device == self._device]
        if on_device and not any(run.problem for run in on_device):
            broken = [{**rule, "is_fatal": False} for rule in broken]
        self._reporter.notice(*(rule["message"] for rule in broken if not rule["is_fatal"]), code="device-rule")
        return broken

    def _check_tokenizer(self) -> Iterator[Problem]:
        export, record, texts = self._export, self._export.manifest["tokenizer"], self._builder.paragraphs()
        found = compare_tokenizer(self._model, export.folder, self._llama, task=export.task, record=record, texts=texts)
        self._tokenizer = TokenizerCounts(
            texts=found.texts,
            differences=len(found.wrong),
            rare_differences=len(found.rare),
            conversations=found.conversations,
            chat_differences=found.chat,
        )
        if found.wrong and record["kind"] == "supplied":  # It may have been given because llama.cpp's ids are wrong.
            self._reporter.notice(f"The token ids differ from llama.cpp's: {found.wrong[0]}.", code="token-ids")
        elif found.wrong:
            yield Problem(f"its token ids differ from llama.cpp's: {found.wrong[0]}")
        if found.chat:
            features, cause = " or ".join(found.chat), next(iter(found.chat.values()))
            yield Problem(f"its chat prompt differs from the source's with {features}: {cause}")
        if found.unprepared:
            self._reporter.notice(
                f"This folder's chat template handles {' and '.join(found.unprepared)} differently from llama.cpp's "
                "server, as it is from an earlier gguf2ir; renew it with --tokenizer-only --overwrite.",
                code="old-template",
            )
        if found.rare:
            notice = f"The tokenizer differs from llama.cpp's on unusual text: {found.rare[0]}."
            self._reporter.notice(notice, code="rare-token-ids")

    def _measure_llama_cpp(self) -> Figures:
        comparisons = []
        for done, passage in enumerate(self._passages):
            self._reporter.progress("Running llama.cpp", done, len(self._passages))
            self._reference.tolerance(passage)  # Its control runs now, while progress is shown.
            comparisons.append(self._reference.by_default(passage))
        return figures(self._export.task, comparisons) if all(each.is_finite for each in comparisons) else {}

    def _check_backends(self) -> Iterator[Problem]:
        self._passages += self._subject.image_passages(3 if self._export.has_experts else 1)
        self._llama_cpp, device = self._measure_llama_cpp(), self._device
        has_device = device == "CPU" or is_present(device, worker.run(backends.available_devices))
        if not has_device:
            notice = f"OpenVINO finds no {device}, so its rules were checked but nothing ran on it."
            self._reporter.notice(notice, code="absent-device")
        self._runs.append(first := self._run(Backend.plain(self._export)))
        for backend in backends.backends_for(self._export, device, has_device):
            try:
                self._runs.append(self._run(backend))
            except MemoryError:
                self._reporter.notice(f"Memory ran out, so there is no result for {backend}.", code="backend-skipped")
        first_with = {run.problem: run.backend for run in reversed(self._runs)}  # Each cause is told once.
        yield from (Problem(f"{cause} ({backend})") for cause, backend in reversed(first_with.items()) if cause)
        if first.figures and not first.problem:
            yield from self._subject.ruin(first.figures)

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
        except (worker.RunError, OutputError) as error:
            run.problem = cannot_run(error).cause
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
        export, encoder, origin = self._export, self._subject.encoder, self._passages[0]
        length = min(_PROMPT_TOKENS, export.context_length // 2)
        if encoder:
            request = origin = self._passages[-1]
        elif export.is_split:
            [origin] = self._builder.of_length(length, 1, as_text=True)
            request = origin = replace(origin, prompt="".join(origin.texts), scored=origin.size)
        else:
            if not run.backend.shows_outputs:  # Nothing else tries this backend past the window.
                origin = max(self._passages, key=lambda passage: passage.size)
                length = max(export.context_length - _NEW_TOKENS, length)
            request = Passage((origin.rows[0][:length],))
        [prompt], count = request.rows, min(_NEW_TOKENS, export.context_length - request.size)
        recipe = run.backend.recipe(export, request.size)
        written, _ = worker.run(runners.written, recipe, request, count, encoder.pixels if encoder else None)
        passage = Passage((np.append(prompt, written[:-1]),), len(written), image=origin.image)
        passage = self._continued.setdefault(tuple(passage.rows[0]), passage)
        [text] = self._builder.decode([written])
        prompt_text = origin.prompt or self._builder.decode([prompt])[0]
        same = int((self._reference.expected(passage).argmax(1) == written).sum())
        run.continuation = {"prompt": prompt_text, "text": text, "tokens": len(written), "same_tokens": same}
        closest = self._reference.same_weights or self._reference  # What int4 loses would excuse nearly any token.
        if not closest.would_write(passage, written, closest.tolerance(origin, run.arithmetic)):
            run.problem = run.problem or f"{recipe.class_name} writes {text!r}, which llama.cpp would not"
