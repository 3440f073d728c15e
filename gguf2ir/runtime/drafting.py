"""When speculative decoding gives the answer that the model gives alone. Otherwise it is not used."""

from collections.abc import Mapping
from typing import Any, Literal

from gguf2ir.runtime.export import Export

Drafting = Literal["draft", "lookup"]  # the export's draft, or prompt lookup
GREEDY: dict[str, Any] = {"do_sample": False, "stop_strings": set()}  # the settings that `obstacle` reads
# GenAI's default is 5. A CPU takes longer for each token that it checks, and most of those are rejected.
CPU_HEAD_TOKENS = 3
_CPU_TOKENS = {"eagle3": CPU_HEAD_TOKENS, "model": 2, "lookup": 1}  # Lookup checks them even if it has found none.
_USUAL_TOKENS = 5
_MTP_TOKENS = 2  # Such a head is trained for one.


def proposals(export: Export, drafting: Drafting, device: str) -> dict[str, int]:
    """For the generation config. GenAI has no defaults for prompt lookup or an MTP head."""
    kind = "lookup" if drafting == "lookup" else export.manifest["draft"]["kind"]
    count = _MTP_TOKENS if kind == "mtp" else _CPU_TOKENS[kind] if device == "CPU" else _USUAL_TOKENS
    return {"num_assistant_tokens": count} | ({"max_ngram_size": 3} if kind == "lookup" else {})


def obstacle(export: Export, drafting: Drafting, device: str, generation: Mapping[str, Any]) -> str | None:
    """Why GenAI would fail, or answer differently, with these generation settings."""
    if device == "NPU":  # It looks for a stop token after the last proposed token, and not among the accepted ones.
        return "on the NPU, GenAI would run past the end of an answer; it drafts on the CPU"
    if drafting == "draft" and not ("pa" in export.backends and "pa" in export.draft.backends):
        return f"GenAI cannot draft for this export on the {device}"
    if drafting == "draft" and generation.get("do_sample"):
        return "GenAI samples wrongly with a draft; greedy decoding (temperature 0) can use it"
    return "GenAI misses a stop string among drafted tokens" if generation.get("stop_strings") else None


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
