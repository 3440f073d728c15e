"""`--mmproj`: the projector, and the models that stand beside the language model in a folder for VLMPipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.config import write_image_configs
from gguf2ir.folder.manifest import PER_LAYER_NAME, TEXT_EMBEDDINGS_NAME, describe_source
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.settings import Mmproj
from gguf2ir.progress import Reporter
from gguf2ir.results import ProjectorFacts, TensorRecord
from gguf2ir.source import GgufModel, open_gguf
from gguf2ir.vision.projector import Projector, describe_projector

if TYPE_CHECKING:
    import openvino as ov

    from gguf2ir.graph.nodes import Graph
    from gguf2ir.lift.split import Split
    from gguf2ir.trace.model import TracedModel
    from gguf2ir.vision.encoder import Encoder
    from gguf2ir.weights import WeightStore

_TEXT_ONLY = "the text model still exports without --mmproj"


@contextmanager
def open_projector(
    model: GgufModel, mmproj: Mmproj | None, reporter: Reporter, preferred: str | None = None
) -> Iterator[Projector | None]:
    """Without `mmproj` there is none, and a notice if the model has one. Of several, "auto" takes `preferred`."""
    found = [] if isinstance(mmproj, Path) else model.companions("projector")
    if mmproj is None:
        if found:
            reporter.notice(
                f"This export takes text only. For images, pass --mmproj auto: it finds {_name(found[0].origin)}."
            )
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
class Vision:
    projector: Projector
    encoder: "Encoder"
    tables: "dict[str, tuple[WeightStore, ov.Model]]"  # the models that look tokens up, by the name of their file
    table_graphs: "dict[str, Graph]"

    def for_profile(self, new_store: "Callable[[], WeightStore]") -> "Vision":
        encoder = self.encoder.for_profile(self.projector, new_store().profile)
        return Vision(self.projector, encoder, _lower_tables(self.table_graphs, new_store), self.table_graphs)

    def facts(self) -> ProjectorFacts:
        return self.projector.describe() | {"source": describe_source(self.projector.file)["origin"]}

    def total_bytes(self) -> int:
        return self.encoder.plan().total_bytes + sum(store.plan().total_bytes for store, _ in self.tables.values())

    def records(self) -> list[TensorRecord]:
        records = self.encoder.plan().records()
        for name, (store, _) in self.tables.items():
            records += [{**record, "file": name} for record in store.plan().records()]
        return records

    def save(self, folder: Path, reporter: Reporter) -> None:
        for name, (store, model) in self.tables.items():
            store.save(model, folder / name, reporter)
        self.encoder.save(folder, reporter)
        reporter.notice(*self.encoder.plan().notices)

    def config(self, text: dict[str, Any]) -> dict[str, Any]:
        """config.json, from that of the text model alone."""
        own = self.encoder.config
        return text | own | {"text_config": text | own.get("text_config", {})}


@dataclass(frozen=True)
class TextEmbeddings:
    """What stands beside a language model that takes no images, where its MTP head needs `VLMPipeline`."""

    store: "WeightStore"
    model: "ov.Model"

    def records(self) -> list[TensorRecord]:
        return [{**record, "file": TEXT_EMBEDDINGS_NAME} for record in self.store.plan().records()]

    def save(self, folder: Path, reporter: Reporter) -> None:
        import openvino as ov

        from gguf2ir.draft.mtp import absent_encoder
        from gguf2ir.vision.adapter import EMBEDDINGS_FILE

        self.store.save(self.model, folder / TEXT_EMBEDDINGS_NAME, reporter)
        ov.save_model(absent_encoder(), folder / EMBEDDINGS_FILE)
        write_image_configs(folder, {})

    def config(self, text: dict[str, Any]) -> dict[str, Any]:
        """Of GenAI's model types, this one does nothing to a text prompt."""
        return text | {"model_type": "llava", "text_config": text}


def plan_text_embeddings(traced: "TracedModel", store: "WeightStore") -> "tuple[Graph, TextEmbeddings]":
    from gguf2ir.lift.split import lift_text_split
    from gguf2ir.lower.lowering import lower_table

    split = lift_text_split(traced)
    return split.language, TextEmbeddings(store, lower_table(split.text_embeddings, store))


def plan_vision(
    projector: Projector,
    model: GgufModel,
    traced: "TracedModel",
    llama: LlamaProcess,
    new_store: "Callable[[], WeightStore]",
    reporter: Reporter,
    scale_for_f16: bool,
) -> "tuple[Graph, Vision]":
    """The graph of the language model, which takes embeddings, and all that feeds it."""
    from gguf2ir.lift.split import lift_split
    from gguf2ir.vision.encoder import plan_encoder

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
    table_graphs = {name: graph for name, graph in graphs.items() if graph}
    tables = _lower_tables(table_graphs, new_store)
    reporter.notice(*projector.notices)
    encoder = plan_encoder(projector, llama, new_store().profile, reporter, scale_for_f16=scale_for_f16)
    return split.language, Vision(projector, encoder, tables, table_graphs)


def _lower_tables(
    graphs: "dict[str, Graph]", new_store: "Callable[[], WeightStore]"
) -> "dict[str, tuple[WeightStore, ov.Model]]":
    from gguf2ir.lower.lowering import lower_table

    return {name: (store := new_store(), lower_table(graph, store)) for name, graph in graphs.items()}


def _require_inputs_from_genai(split: "Split", projector: Projector) -> None:
    """Any model may come with a projector of a general type, and then need more than GenAI gives to that type."""
    from gguf2ir.graph import ops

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
