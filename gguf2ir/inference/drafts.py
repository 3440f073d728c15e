"""Speculative decoding in `chat` and `bench`: whether the export's draft can be used, and how it fared."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import DRAFT_FOLDER, MODEL_NAME, MTP_NAME, Manifest, forbids_prefix_cache, model_name
from gguf2ir.npu.properties import Properties, needed_by

PROMPT_LOOKUP = {"num_assistant_tokens": 5, "max_ngram_size": 3}  # GenAI has no defaults for these.
MTP_TOKENS = 2  # nor for how many an MTP head proposes, which is trained for one
# Other drafts propose 5 by default. A CPU takes longer for each token that it checks, and most of those are rejected.
CPU_TOKENS = 3


def proposal_settings(kind: str, device: str) -> dict[str, int]:
    """For the generation config."""
    if kind == "mtp":
        return {"num_assistant_tokens": MTP_TOKENS}
    return {"num_assistant_tokens": CPU_TOKENS} if device == "CPU" else {}


@dataclass(frozen=True)
class DraftLoading:
    folder: Path
    kind: str
    npu_properties: Properties  # that it needs there
    settings: dict[str, int]  # for the generation config


def usable_draft(
    folder: Path, manifest: Manifest, device: str, tell: Callable[[str], None], temperature: float | None = 0
) -> DraftLoading | None:
    """The export's draft, if GenAI can use it on this device. Without a `temperature`, the folder's settings count."""
    if not (draft := manifest.get("draft")):
        return None
    backend = "npu" if device.startswith("NPU") else "pa"
    if not all(backends[backend]["supported"] for backends in (manifest["backends"], draft["backends"])):
        tell(f"The draft is not used, as GenAI cannot draft for this export on the {device}.")
        return None
    if draft["kind"] != "model" and (_samples(folder) if temperature is None else temperature):
        tell("The draft is not used, as GenAI streams only greedy text with a draft head; pass --temperature 0.")
        return None
    if not (folder / DRAFT_FOLDER / (MTP_NAME if draft["kind"] == "mtp" else MODEL_NAME)).is_file():
        raise OutputError(f"The draft in {folder} is missing; export again, or pass --no-draft.")
    settings = proposal_settings(draft["kind"], device)
    return DraftLoading(folder / DRAFT_FOLDER, draft["kind"], needed_by(draft["backends"]), settings)


def require_prompt_lookup(manifest: Manifest, device: str) -> None:
    paged = manifest["backends"]["pa"]
    if device.startswith("NPU"):
        raise OptionError("GenAI has no prompt lookup on the NPU; leave out --prompt-lookup, or add --device CPU.")
    if model_name(manifest) != MODEL_NAME:
        raise OptionError("--prompt-lookup is for exports without --mmproj or an MTP head; leave it out.")
    if not paged["supported"]:
        raise OptionError(f"--prompt-lookup needs PagedAttention, which this export cannot use: {paged['note']}.")
    if forbids_prefix_cache(manifest["backends"]):
        raise OptionError("--prompt-lookup is for models without recurrent layers; leave it out.")


def accepted_tokens(result: Any) -> int:
    """How many tokens of GenAI's result came from the draft."""
    return int(result.extended_perf_metrics.get_num_accepted_tokens())


def _samples(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "generation_config.json").read_bytes()).get("do_sample"))
    except (OSError, ValueError):  # Loading will report it.
        return False
