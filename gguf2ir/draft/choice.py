"""Finds a model's draft, and refuses one that GenAI cannot run or that was made for another model."""

from pathlib import Path
from typing import Literal

import numpy as np

from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.results import DraftKind
from gguf2ir.source import Companion, GgufModel
from gguf2ir.weights import Rows

EMBEDDINGS = "token_embd.weight"
WITHOUT_DRAFT = "the model still exports without --draft"
_EAGLE3 = "eagle3"
_OTHER_HEADS = {"dflash": "DFlash", "gemma4-assistant": "Gemma 4 assistant"}
_MOST_PADDING = 128  # Sizes of one family pad their vocabulary differently. llama.cpp allows as much.
_SAMPLED_ROWS, _LEAST_COSINE = 64, 0.9  # Quantizing or fine-tuning a table keeps it far above that.


def find_draft(model: GgufModel, choice: Path | Literal["auto"]) -> Path:
    if isinstance(choice, Path):
        return choice
    if _has_mtp_head(model):
        return model.paths[0]
    if found := _heads_beside(model):
        return found[0].fetch()
    raise OptionError(
        f"There is no draft head in {model.origin}, and no mtp-*.gguf or eagle3-*.gguf beside it; "
        "pass a head, or a small model with the same vocabulary, as --draft FILE."
    )


def left_out_notices(model: GgufModel) -> list[str]:
    """For an export without a draft. Files are named without their folders, as exports get shared."""
    advice = "For speculative decoding, pass --draft auto."
    if _has_mtp_head(model):
        return [f"The model's MTP head was left out. {advice}"]
    return [
        f"The draft head {Path(head.origin).name} was left out. "
        + (advice if _is_exportable(head) else "gguf2ir cannot export its kind.")
        for head in _heads_beside(model)[:1]
    ]


def draft_kind(draft: GgufModel, model: GgufModel) -> DraftKind:
    """Another whole model is a draft by itself, even if it has an MTP head."""
    if kind := _OTHER_HEADS.get(draft.architecture):
        raise UnsupportedModelError(
            f"gguf2ir cannot export the {kind} head in {draft.origin}; "
            "give --draft an MTP or EAGLE-3 head, or a small model with the same vocabulary."
        )
    is_whole = any(name.startswith("blk.0.") for name in draft.tensors)
    if _has_mtp_head(draft) and (not is_whole or draft.paths[0].samefile(model.paths[0])):
        return "mtp"
    return "eagle3" if draft.architecture == _EAGLE3 else "model"


def require_mtp_fit(head: GgufModel, model: GgufModel) -> None:
    require_same_vocabulary(head, model)
    if head.architecture != model.architecture:
        raise misfit(head, model, f"it is for {head.architecture} and the model is {model.architecture}")


def require_same_vocabulary(draft: GgufModel, model: GgufModel) -> None:
    """The two exchange ids, so each id must mean the same. How text is split does not matter."""
    ours, theirs = (list(each.metadata.get("tokenizer.ggml.tokens", ())) for each in (draft, model))
    if abs(len(ours) - len(theirs)) > _MOST_PADDING or not ours:
        raise misfit(draft, model, f"it has {len(ours):,} tokens and the model {len(theirs):,}")
    for number, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            raise misfit(draft, model, f"its token {number} is {one!r} and the model's is {other!r}")


def target_layers(head: GgufModel, model: GgufModel) -> list[int]:
    """The layers of the model whose inputs an EAGLE-3 head reads. Raises unless the head fits the model."""
    require_same_vocabulary(head, model)
    stated = np.ravel(head.metadata.get(f"{_EAGLE3}.target_layers", ()))
    layers: list[int] = stated.tolist() if stated.dtype.kind in "iu" else []
    if len(layers) != 3 or len(set(layers)) != 3:
        raise OptionError(f"{head.origin} does not name three target layers; download or convert it again.")
    depth, width = (model.integer(f"{model.architecture}.{key}") or 0 for key in ("block_count", "embedding_length"))
    if (read := head.integer(f"{_EAGLE3}.target_hidden_size")) != width:
        raise misfit(head, model, f"it reads states of width {read}, and the model's have {width}")
    if not all(0 < layer < depth for layer in layers):
        raise misfit(head, model, f"it reads the layers {layers}, and the model has {depth}")
    if head.metadata.get(f"{_EAGLE3}.norm_before_fc"):
        raise UnsupportedModelError(
            f"{head.origin} normalizes the model's states first (norm_before_fc), and GenAI cannot; {WITHOUT_DRAFT}."
        )
    if head.integer(f"{_EAGLE3}.embedding_length") != width or EMBEDDINGS not in model.tensors:
        raise UnsupportedModelError(
            f"GenAI gives an EAGLE-3 head the model's embeddings, and {head.origin} needs others; {WITHOUT_DRAFT}."
        )
    if EMBEDDINGS in head.tensors and not is_same_matrix(head, EMBEDDINGS, model, EMBEDDINGS):
        raise misfit(head, model, "its token embeddings are not the model's")
    return layers


def is_same_matrix(head: GgufModel, own: str, model: GgufModel, lent: str) -> bool:
    """Whether the head's tensor `own` is a copy of the model's `lent`, perhaps in another type."""
    if lent not in model.tensors or head.tensors[own].shape[-1] != model.tensors[lent].shape[-1]:
        return False
    tables = Rows(head, own), Rows(model, lent)
    numbers = np.linspace(0, min(table.count for table in tables) - 1, _SAMPLED_ROWS, dtype=int).tolist()
    ours, theirs = (np.concatenate([table.values(row, row + 1) for row in numbers]).ravel() for table in tables)
    return bool(ours @ theirs >= _LEAST_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))


def _has_mtp_head(model: GgufModel) -> bool:
    return any(".nextn." in name for name in model.tensors)


def _heads_beside(model: GgufModel) -> list[Companion]:
    return sorted(model.companions("draft"), key=lambda head: not _is_exportable(head))


def _is_exportable(head: Companion) -> bool:
    """By its name, so that nothing is downloaded."""
    return any(mark in Path(head.origin).name for mark in ("mtp-", "eagle3-"))


def misfit(draft: GgufModel, model: GgufModel, reason: str) -> OptionError:
    return OptionError(f"{draft.origin} is a draft for another model, as {reason}; take one made for {model.name}.")
