"""All parts of one export, and what is done to each in turn."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Self

from gguf2ir.folder.config import CONFIG_NAME, model_config
from gguf2ir.folder.kept import Keeping
from gguf2ir.folder.manifest import list_files, write_json
from gguf2ir.folder.scratch import Scratch
from gguf2ir.opened import Opened
from gguf2ir.options import Options
from gguf2ir.parts.draft import DraftFile, open_draft, plan_draft
from gguf2ir.parts.language import LanguageModel, Translation
from gguf2ir.parts.part import Facts, Part
from gguf2ir.parts.tokenizer import Tokenizer
from gguf2ir.parts.vision import open_projector, plan_for_images, plan_for_mtp
from gguf2ir.progress import Reporter
from gguf2ir.tokenizer.recipe import require_supported
from gguf2ir.vision.projector import Projector
from gguf2ir.weights import Profile


@dataclass(frozen=True)
class Parts:
    language: LanguageModel
    tokenizer: Tokenizer
    others: tuple[Part, ...]

    def __iter__(self) -> Iterator[Part]:
        return iter((self.language, self.tokenizer, *self.others))

    def for_profile(self, profile: Profile) -> Self:
        others = tuple(part.for_profile(profile) for part in self.others)
        return replace(self, language=self.language.for_profile(profile), others=others)

    def size(self) -> int:
        return sum(part.size() for part in self)

    def weight_bytes(self) -> int:
        return sum(plan.total_bytes for part in self for plan in part.plans())

    def facts(self) -> Facts:
        """The manifest's keys that describe the model."""
        facts = {key: value for part in self for key, value in part.facts().items()}
        return facts | {"tensors": [record for part in self for record in part.records()]}

    def tell_fallbacks(self, reporter: Reporter) -> None:
        plans = (plan for part in self if part.records() for plan in part.plans())
        reporter.notice(*(notice for plan in plans for notice in plan.notices), code="layout")

    def write(self, folder: Path, reporter: Reporter, require_names: Callable[[Iterable[str]], None]) -> None:
        """`require_names` refuses files that could not be published."""
        if self.language.calibrator.quality == "fast":
            self._write((self.language, *self.others), folder, reporter)
        else:  # No refusal should wait for an hour of calibration.
            self._write(self.others, folder, reporter)
            name = Path(self.language.file_name)
            require_names([*list_files(folder), name.name, name.with_suffix(".bin").name])
            self.language.store.require_finite(reporter)
            self.language.write(folder, reporter)
            for part in () if self.language.calibrator.has_fallen_back else self.others:
                part.calibrate(folder)
        translation = self.language.translation
        config = model_config(translation.source.model, self.language.graph.task, translation.traced.context_length)
        write_json(folder / CONFIG_NAME, reduce(lambda so_far, part: part.config(so_far), self, config))

    def _write(self, parts: Iterable[Part], folder: Path, reporter: Reporter) -> None:
        """And the tokenizer beside them."""
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(self.tokenizer.write, folder, reporter)
            for part in parts:
                if part.follows_tokenizer:
                    tokenizer.result()
                part.write(folder, reporter)
        tokenizer.result()


@dataclass(frozen=True)
class Companions:
    """The files that an export takes beside its source."""

    projector: Projector | None
    draft: DraftFile | None


@contextmanager
def open_companions(source: Opened, options: Options, scratch: Scratch) -> Iterator[Companions]:
    with ExitStack() as stack:
        projector = stack.enter_context(open_projector(source, options.mmproj))
        scratch.keep(projector.file.paths if projector else ())
        yield Companions(projector, stack.enter_context(open_draft(source, options, scratch)))


def plan_parts(
    source: Opened, options: Options, companions: Companions, scale_for_f16: bool = True, keeping: Keeping | None = None
) -> Parts:
    translation = replace(Translation.of(source, options, scale_for_f16=scale_for_f16), keeping=keeping)
    projector, draft = companions.projector, companions.draft
    if projector:
        language, others = plan_for_images(translation, projector)
    elif draft and draft.kind == "mtp":
        language, others = plan_for_mtp(translation)
    else:
        language, others = translation.language_model(), []
    if options.tokenizer is None:
        require_supported(source.model.metadata)
    if draft:
        language, drafting = plan_draft(draft, language, others)
        others.append(drafting)
    image_tokens = projector.contract.tokens if projector else ()
    tokenizer = Tokenizer(source, options, language.graph.task, translation.traced.context_length, image_tokens)
    return Parts(language, tokenizer, tuple(others))
