"""The steps of a full verification, in order."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import psutil

from gguf2ir.calibrate.peaks import scaled_peaks
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.system.arguments import is_present
from gguf2ir.system.resources import format_bytes
from gguf2ir.tokenizer import compare_tokenizer
from gguf2ir.verification import layers, rules, runners, wording
from gguf2ir.verification.export import Export
from gguf2ir.verification.measures import figures
from gguf2ir.verification.oracle import Oracle
from gguf2ir.verification.passages import Passage, Passages
from gguf2ir.verification.plots import TokenPoint
from gguf2ir.verification.result import Verification
from gguf2ir.verification.setups import Setup, setups_for
from gguf2ir.verification.trials import Trial, Trials

_LONGEST_PASSAGE, _SCORED_PAST_WINDOW = 512, 64
# Parameters times tokens, and tokens: what takes a laptop about a minute for all runs together.
_AFFORDABLE_WORK, _AFFORDABLE_LENGTH = 1e12, 2048
_COPIES_OF_LOGITS = 4  # llama.cpp's, the first run's, and another run's on both ends of a pipe


class Examination:
    def __init__(
        self,
        model: GgufModel,
        llama: LlamaProcess,
        export: Export,
        device: str,
        text: str,
        tokens: int,
        reporter: Reporter,
    ) -> None:
        self._model, self._llama, self._export, self._device, self._reporter = model, llama, export, device, reporter
        self._oracle = Oracle(model, llama, export)
        self._cutter = Passages(export, text, self._oracle.vocabulary_size)
        self._passages = self._cutter.ordinary(tokens, min(tokens // 4, _LONGEST_PASSAGE))
        self._passages += self._past_window(tokens)
        self._require_memory()
        self._trials = Trials(self._oracle, self._passages, self._cutter, reporter)

    def result(self, tokenizer_record: Mapping[str, Any], with_layers: bool) -> Verification:
        export, device = self._export, self._device
        broken_rules = self._broken_rules()
        tokenizer, problems = self._compare_tokenizer(tokenizer_record)
        unaltered = self._ask_llama()
        trials = self._run_all()
        first = trials[0]
        if self._oracle.lacks_twin:
            self._reporter.notice(wording.NO_TWIN)
        problems += wording.by_cause({str(trial.setup): trial.problem for trial in trials if trial.problem})
        if strange := self._oracle.strange_tensors():
            problems.append(f"The export fails, as {wording.describe_strange(strange)}.")
        if first.figures and not first.problem and wording.is_ruined(first.figures):
            problems.append(wording.RUINED)

        broken_rules += rules.overflows(
            scaled_peaks(self._oracle.peaks, self._oracle.export.activation_divisors), device
        )
        on_device = [trial for trial in trials if trial.setup.device == device]
        if on_device and not any(trial.problem for trial in on_device):  # The device itself has the last word.
            broken_rules = [each.as_warning() for each in broken_rules]
        problems += [each.message for each in broken_rules if each.is_fatal]
        for rule in broken_rules:
            if not rule.is_fatal:
                self._reporter.notice(rule.message)

        sites = self._compare_layers(first) if with_layers and first.comparisons else []
        return Verification(
            passed=not problems,
            source=self._model.origin,
            output=export.folder,
            name=self._model.name,
            task=export.task,
            profile=export.profile,
            device=device,
            summary=wording.describe_loss(first.figures) if first.figures else "not measured",
            problems=problems,
            notices=list(self._reporter.notices),
            runs=[trial.to_dict() for trial in trials],
            llama_cpp=unaltered,
            tokenizer=tokenizer,
            rules=list(map(asdict, broken_rules)),
            layers=list(map(asdict, sites)),
            first_divergence=layers.first_divergence(sites, output_agrees=not first.problem),
        )

    def points(self) -> list[TokenPoint]:
        """The first run, token by token or text by text."""
        first, points = self._trials.first, []
        for comparison in first.comparisons if first and first.figures else ():
            passage = comparison.passage
            labels = passage.texts or self._cutter.spell(passage.rows[0][-passage.scored :, None])
            values = comparison.details.get("kl", comparison.errors**0.5)
            points += [TokenPoint(labels[n], float(value), is_first=not n) for n, value in enumerate(values)]
        return points

    def _past_window(self, tokens: int) -> list[Passage]:
        oracle, window = self._oracle, self._oracle.window
        length = min(window + max(window // 4, _SCORED_PAST_WINDOW // 2), self._export.context_length)
        is_passed_already = max(len(row) for passage in self._passages for row in passage.rows) >= length
        if not window or length <= window or is_passed_already:
            return []
        if length > tokens and (length > _AFFORDABLE_LENGTH or length * oracle.parameters > _AFFORDABLE_WORK):
            self._reporter.notice(
                f"The attention window of {window} tokens was not tested, as that takes long; pass --tokens {length}."
            )
            return []
        return self._cutter.past_window(
            length, min(length - window, _SCORED_PAST_WINDOW), 3 if oracle.has_experts else 1
        )

    def _require_memory(self) -> None:
        logit_bytes = 4 * self._oracle.vocabulary_size * sum(passage.scored for passage in self._passages)
        needed = self._export.weight_bytes + self._oracle.cache_bytes + _COPIES_OF_LOGITS * logit_bytes
        if needed > (free := psutil.virtual_memory().available):
            raise OptionError(
                f"The comparison takes {format_bytes(needed)} of memory, and {format_bytes(free)} is free; "
                "close other programs, or lower --tokens."
            )

    def _broken_rules(self) -> list[rules.BrokenRule]:
        self._reporter.progress(f"Checking the rules of the {self._device}")
        try:
            return worker.run(rules.check_model, self._export, self._device)
        except worker.RunError as error:
            raise OutputError(f"OpenVINO cannot read {self._export.model_path} ({error}); export again.") from error

    def _compare_tokenizer(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        self._reporter.progress("Comparing token ids and chat prompts")
        export, texts = self._export, self._cutter.paragraphs()
        found = compare_tokenizer(self._model, export.folder, self._llama, task=export.task, record=record, texts=texts)
        problems = [f"The token ids differ from llama.cpp's: {example}." for example in found.wrong[:1]]
        if problems and record.get("kind") == "supplied":  # --tokenizer may have been given for that very reason.
            self._reporter.notice(problems.pop())
        if found.chat:
            cause = next(iter(found.chat.values()))
            problems.append(f"The chat prompt differs from the source's with {' or '.join(found.chat)}: {cause}.")
        if found.rare:
            self._reporter.notice(f"The tokenizer differs from llama.cpp's on unusual text: {found.rare[0]}.")
        counts = {"texts": found.texts, "differences": len(found.wrong), "rare_differences": len(found.rare)}
        return counts | {"conversations": found.conversations, "chat_differences": found.chat}, problems

    def _ask_llama(self) -> dict[str, Any]:
        unaltered = []
        for done, passage in enumerate(self._passages):
            self._reporter.progress("Running llama.cpp", done, len(self._passages))
            self._oracle.control(passage)
            unaltered.append(self._oracle.unaltered(passage))
        return figures(self._export.task, unaltered) if all(each.is_finite for each in unaltered) else {}

    def _run_all(self) -> list[Trial]:
        export, device = self._export, self._device
        has_device = device == "CPU" or is_present(device, worker.run(runners.available_devices))
        trials = [self._trials.run(Setup.plain(export))]
        for setup in setups_for(export, device, has_device):
            try:
                trials.append(self._trials.run(setup))
            except MemoryError:
                self._reporter.notice(f"Memory ran out, so there is no result for {setup}.")
        if not has_device:
            self._reporter.notice(f"OpenVINO finds no {device}, so its rules were checked but nothing ran on it.")
        return trials

    def _compare_layers(self, trial: Trial) -> list[layers.Site]:
        self._reporter.progress("Comparing the layers")
        return layers.compare_layers(self._oracle, trial.worst_passage)
