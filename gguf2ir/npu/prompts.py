"""How long a prompt the NPU pipeline is built for, and how it keeps from reading one twice."""

from collections.abc import Mapping
from typing import Any

from gguf2ir.folder.manifest import weight_bytes
from gguf2ir.npu.properties import DEFAULT_PROMPT, Properties, longest_prompt, rounded_limit

_CHUNK_SIZE = "NPUW_LLM_PREFILL_CHUNK_SIZE"
# By the compiler's estimates, a 3B model reads 256 tokens as fast as 128, and 512 in a third more time.
_LEAST_CHUNK, _USUAL_CHUNK, _LARGEST_CHUNK = 128, 256, 1024
_FAILING_ON_SMALL_CHUNKS = ("3720",)  # Its compiler does.
_MOST_CHUNKS = 32  # Attention is compiled once for each.
# Whoever sets one of these has their own way of reading prompts.
_OWN_PREFILL = ("PREFILL_HINT", "PREFILL_CHUNK_SIZE", "PREFILL_CONFIG", "PREFIX_CACHING", "CONTINUOUS", "BLOCK_BASED")
_USUAL_LIMIT = 4096
_CACHE_COPIES = 3  # for the prefill, for the steps, and in the prefix cache
_SPARE_BYTES = 1_000_000_000  # for the runtime, the compiled parts and their activations


def can_reuse(manifest: Mapping[str, Any]) -> bool:
    return _takes_short_chunks(manifest) and not manifest["backends"]["npu"]["needs_prefix_cache_off"]


def _takes_short_chunks(manifest: Mapping[str, Any]) -> bool:
    """Not with images, as the cache would compare only one of the inputs, nor if its states were not recorded."""
    is_plain = "projector" not in manifest and "draft" not in manifest
    return is_plain and bool(manifest["backends"].get("npu", {}).get("cache_bytes_per_token"))


def prefix_cache(limit: int, chunk: int) -> Properties:
    """For exactly this limit, which the chunk must divide.

    Given a prompt that is cached whole and ends one chunk before the limit, the pipeline runs nothing and returns
    stale logits. With this few blocks, no such prompt is ever cached whole.
    """
    return {
        "NPUW_LLM_ENABLE_PREFIX_CACHING": "YES",
        _CHUNK_SIZE: chunk,
        "NPUW_LLM_PREFIX_CACHING_BLOCK_SIZE": chunk,
        "NPUW_LLM_PREFIX_CACHING_MAX_NUM_BLOCKS": limit // chunk - 2,
    }


def reuse(manifest: Mapping[str, Any], limit: int, platform: str | None, own: Mapping[str, Any] = {}) -> Properties:
    """With these, a prompt is read in short chunks, which compile many times faster, and where it can be only once.

    None where that is wrong, or the user's `own` differ.
    """
    if not _takes_short_chunks(manifest) or any(word in name for name in own for word in _OWN_PREFILL):
        return {}
    chunk = _LEAST_CHUNK if limit < DEFAULT_PROMPT else _USUAL_CHUNK
    chunk = _LARGEST_CHUNK if platform in _FAILING_ON_SMALL_CHUNKS else chunk
    while limit > _MOST_CHUNKS * chunk and chunk < _LARGEST_CHUNK:
        chunk *= 2
    if limit % chunk or limit <= 2 * chunk:
        return {}
    return prefix_cache(limit, chunk) if can_reuse(manifest) else {_CHUNK_SIZE: chunk}


def largest_limit(manifest: Mapping[str, Any], free_bytes: int) -> int:
    """The longest prompt that the model takes and whose caches fit beside its weights. Memory always allows 1,024."""
    most = longest_prompt(manifest)
    if per_token := manifest["backends"]["npu"].get("cache_bytes_per_token"):
        fitting = (free_bytes - _SPARE_BYTES - weight_bytes(manifest)) // (_CACHE_COPIES * per_token)
        most = min(most, max(fitting // DEFAULT_PROMPT, 1) * DEFAULT_PROMPT)
    return most


def usual_limit(manifest: Mapping[str, Any], free_bytes: int) -> int:
    """For a chat of unknown length. Each step reads all of the cache, so that is held to half of the weights."""
    backend, limit = manifest["backends"]["npu"], DEFAULT_PROMPT
    # Without chunks, every prompt takes as long as the longest.
    if (per_token := backend.get("cache_bytes_per_token")) and not backend["needs_whole_images"]:
        cheap = weight_bytes(manifest) // (2 * per_token) // DEFAULT_PROMPT * DEFAULT_PROMPT
        limit = min(max(cheap, limit), _USUAL_LIMIT)
    return rounded_limit(min(limit, largest_limit(manifest, free_bytes)))
