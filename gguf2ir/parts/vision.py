"""`--mmproj`: the projector, and the parts of a folder for VLMPipeline."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import openvino as ov

from gguf2ir.draft.mtp import absent_encoder
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.config import write_image_configs
from gguf2ir.folder.manifest import PER_LAYER_NAME, TEXT_EMBEDDINGS_NAME, describe_source
from gguf2ir.graph import ops
from gguf2ir.lift.split import Split, lift_split, lift_text_split
from gguf2ir.lower.inputs import PromptLayout
from gguf2ir.opened import Opened
from gguf2ir.options import FileOrAuto
from gguf2ir.parts.language import LanguageModel, Translation
from gguf2ir.parts.part import Facts, Part
from gguf2ir.parts.tables import Table
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf
from gguf2ir.vision.adapter import EMBEDDINGS_FILE
from gguf2ir.vision.encoder import Encoder, plan_encoder
from gguf2ir.vision.projector import Projector, describe_projector
from gguf2ir.weights import Plan, Profile

_TEXT_ONLY = "the text model still exports without --mmproj"


@contextmanager
def open_projector(
    source: Opened, mmproj: FileOrAuto | None, preferred: str | None = None
) -> Iterator[Projector | None]:
    """Without `mmproj` there is none, and a notice if the model has one. Of several, "auto" takes `preferred`."""
    model = source.model
    found = [] if isinstance(mmproj, Path) else model.companions("projector")
    if mmproj is None:
        if found:
            notice = f"This export takes text only. For images, pass --mmproj auto: it finds {_name(found[0].origin)}."
            source.reporter.notice(notice, code="projector-left-out")
        yield None
        return
    if isinstance(mmproj, Path):
        path = model.as_projector(mmproj)
    elif found:
        path = next((each for each in found if _name(each.origin) == preferred), found[0]).fetch()
    else:
        raise OptionError(f"There is no projector beside {model.origin}; pass its mmproj file as --mmproj FILE.")
    with open_gguf(path) as file:
        yield describe_projector(file, model)


def _name(origin: str) -> str:
    """Notices are kept in the manifest, and exports get shared."""
    return Path(origin).name


@dataclass(frozen=True)
class ImageEncoder(Part):
    projector: Projector
    encoder: Encoder

    def for_profile(self, profile: Profile) -> Self:
        return replace(self, encoder=self.encoder.for_profile(self.projector, profile))

    def plans(self) -> list[Plan]:
        return [self.encoder.plan()]

    def models(self) -> list[ov.Model]:
        return list(self.encoder.files.models.values())

    def facts(self) -> Facts:
        return {"projector": self.projector.describe() | {"source": describe_source(self.projector.file)["origin"]}}

    def config(self, so_far: Facts) -> Facts:
        own = self.encoder.config
        return so_far | own | {"text_config": so_far | own.get("text_config", {})}

    def write(self, folder: Path, reporter: Reporter) -> None:
        self.encoder.save(folder, reporter)


class AbsentEncoder(Part):
    """VLMPipeline wants one even for a model that takes no images, and is there only for its MTP head."""

    def config(self, so_far: Facts) -> Facts:
        """Of GenAI's model types, this one does nothing to a text prompt."""
        return so_far | {"model_type": "llava", "text_config": so_far}

    def write(self, folder: Path, reporter: Reporter) -> None:
        ov.save_model(absent_encoder(), folder / EMBEDDINGS_FILE)
        write_image_configs(folder, {})


def plan_for_mtp(translation: Translation) -> tuple[LanguageModel, list[Part]]:
    split = lift_text_split(translation.traced)
    table = Table.of(TEXT_EMBEDDINGS_NAME, split.text_embeddings, translation.new_store())
    return translation.language_model(split.language), [table, AbsentEncoder()]


def plan_for_images(translation: Translation, projector: Projector) -> tuple[LanguageModel, list[Part]]:
    """The language model, which takes embeddings, and all that feeds it."""
    source, model, traced = translation.source, translation.source.model, translation.traced
    if traced.task != "text-generation":
        raise UnsupportedModelError(
            f"This model's task is {traced.task}, and VLMPipeline only generates text; {_TEXT_ONLY}."
        )
    contract, vocabulary = projector.contract, list(model.metadata.get("tokenizer.ggml.tokens", ()))
    frame = contract.before + contract.after  # The other tokens are placeholders, which a GGUF may lack.
    if lacking := [token for token in contract.tokens if token in frame and token not in vocabulary]:
        raise UnsupportedModelError(
            f"VLMPipeline puts the token {lacking[0]} beside an image, and {model.name} does not have it; {_TEXT_ONLY}."
        )
    placeholders = [vocabulary.index(token) for token in contract.tokens if token not in frame and token in vocabulary]
    split = lift_split(traced, contract.token_types, placeholders)
    _require_inputs_from_genai(split, projector)

    graphs = {TEXT_EMBEDDINGS_NAME: split.text_embeddings, PER_LAYER_NAME: split.per_layer_embeddings}
    tables = [Table.of(name, graph, translation.new_store()) for name, graph in graphs.items() if graph]
    source.reporter.notice(*projector.notices, code="projector")
    encoder = plan_encoder(
        projector, source.llama, translation.store.profile, source.reporter, scale_for_f16=translation.scale_for_f16
    )
    layout = PromptLayout(contract.position_rows, contract.first_position, projector.token_range[1])
    return translation.language_model(split.language, layout), [ImageEncoder(projector, encoder), *tables]


def _require_inputs_from_genai(split: Split, projector: Projector) -> None:
    """Any model may come with a projector of a general type, and then need more than GenAI gives to that type."""
    contract, used = projector.contract, [node.op for node in split.language.nodes()]
    has_mrope = any(isinstance(op, ops.Rope) and op.position_rows for op in used)
    masks = [op.mask for op in used if isinstance(op, ops.Attention)]
    measures_distance = any(mask.window or mask.chunk or mask.holds_distance for mask in masks)
    misfits = {
        "M-RoPE": has_mrope != (contract.position_rows > 1),
        "M-RoPE with a sliding window": has_mrope and measures_distance,
        "deepstack features": any(isinstance(op, ops.ImageFeatures) for op in used) != contract.deepstack,
        "per-layer embeddings": split.per_layer_embeddings is not None and not contract.per_layer_inputs,
    }
    if misfit := next((name for name, is_misfit in misfits.items() if is_misfit), None):
        raise UnsupportedModelError(
            f"This model and VLMPipeline's model type {projector.model_type!r} differ in their use of {misfit}; "
            f"{_TEXT_ONLY}."
        )
