"""When speculative decoding gives the answer that the model gives alone. Otherwise it is not used."""

from collections.abc import Mapping
from typing import Any, Literal

from gguf2ir.runtime.export import Export

Drafting = Literal["draft", "lookup"]  # the export's draft, or prompt lookup
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
GREEDY: dict[str, Any] = {"do_sample": False, "stop_strings": set(), **_NO_PENALTIES}
SETTINGS = (*GREEDY, "stop_token_ids")  # those that `obstacle` reads
# GenAI's default is 5. A CPU takes longer for each token that it checks, and most of those are rejected.
CPU_TOKENS = 3
MOST_TOKENS = 5
_MTP_TOKENS = 2  # Such a head is trained for one.


def proposals(export: Export, drafting: Drafting, device: str) -> dict[str, int]:
    """For the generation config. GenAI has no defaults for prompt lookup or an MTP head."""
    if drafting == "lookup":
        return {"num_assistant_tokens": MOST_TOKENS, "max_ngram_size": 3}
    if export.manifest["draft"]["kind"] == "mtp":
        return {"num_assistant_tokens": _MTP_TOKENS}
    return {"num_assistant_tokens": CPU_TOKENS if device == "CPU" else MOST_TOKENS}


def obstacle(export: Export, drafting: Drafting, device: str, generation: Mapping[str, Any]) -> str | None:
    """Why GenAI would fail, or answer differently, with these generation settings."""
    if drafting == "draft":
        backend = "npu" if device == "NPU" else "pa"
        if backend not in export.backends or backend not in export.draft.backends:
            return f"GenAI cannot draft for this export on the {device}"
        if generation.get("do_sample"):
            return "GenAI samples wrongly with a draft; greedy decoding (temperature 0) can use it"
    if generation.get("stop_strings"):
        return "GenAI misses a stop string among drafted tokens"
    if device != "NPU":
        return None
    if any(generation.get(name) not in (None, off) for name, off in _NO_PENALTIES.items()):
        return "GenAI applies no penalties with a draft on the NPU"
    ends = generation.get("stop_token_ids") or generation.get("eos_token_id") or ()
    if not {*([ends] if isinstance(ends, int) else ends)} <= {*export.manifest["draft_weights"]["withheld_token_ids"]}:
        return "on the NPU, GenAI runs past a stop token that the draft proposes"
    return None


def lookup_obstacle(export: Export, device: str) -> str | None:
    """Why this export cannot use prompt lookup at all."""
    paged = export.manifest["backends"]["pa"]
    if device == "NPU":
        return "GenAI has no prompt lookup on the NPU"
    if export.is_split:
        return "Prompt lookup is for exports without --mmproj or an MTP head"
    if not paged["supported"]:
        return f"Prompt lookup needs PagedAttention, which this export cannot use ({paged['note']})"
    return "Prompt lookup is for models without recurrent layers" if paged["needs_prefix_cache_off"] else None


def accepted_tokens(result: Any) -> int:
    """How many tokens of GenAI's result came from the draft."""
    return int(result.extended_perf_metrics.get_num_accepted_tokens())
