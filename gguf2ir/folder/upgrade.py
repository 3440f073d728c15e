"""All that is known of earlier manifest formats. A folder's files stay; its manifest is upgraded as it is read."""

import copy
import re
from typing import Any

from gguf2ir.system.arguments import kind_of
from gguf2ir.system.installation import profile_names

_Json = dict[str, Any]
_UNRECORDED = "This export did not record all its options, so the command that repeats it may lack some."


def upgraded(stored: _Json) -> _Json:
    """A damaged manifest may raise whatever indexing it does."""
    return _from_version_1(copy.deepcopy(stored)) if stored["format_version"] < 2 else stored


def stored_digests(stored: _Json) -> dict[str, str]:
    """Version 1 has only the model card's."""
    digests = stored.get("digests", {"README.md": stored.get("card_sha256")})
    return digests if isinstance(digests, dict) else {}


def _from_version_1(manifest: _Json) -> _Json:
    tokenizer, notices = manifest["tokenizer"], manifest["notices"]
    own = tokenizer.pop("notices", ())
    codes = ["tokenizer.other" if text in own else "other" for text in notices]
    if "settings" not in manifest:
        manifest["settings"] = _evident_settings(manifest)
        notices, codes = [*notices, _UNRECORDED], [*codes, "unrecorded-options"]
    manifest |= {
        "format_version": 2,
        "upgraded_from": 1,
        "digests": {name: digest for name, digest in stored_digests(manifest).items() if digest},
        "oldest_genai": "2026.4",  # Its tokenizer crashes older releases.
        "notices": notices,
        "notice_codes": codes,
    }
    manifest.pop("card_sha256", None)
    _add_absent(manifest["source"], sha256=None, revision=None, pinned_origin=None)
    _add_absent(
        tokenizer,
        template_version=int("preserved_token_ids" in tokenizer),
        preserved_token_ids=[],
        parsers=None,
        served_pairs=None,
        pair_token_ids={},
    )
    if "task" in manifest:
        manifest["device"] = "NPU" if kind_of(manifest["device"]) == "NPU" else manifest["device"]
        _add_absent(manifest, activation_divisors={}, verification=None)
        _add_requirements(manifest["backends"])
        for tensor in manifest["tensors"]:
            _add_layout(tensor)
    if "draft" in manifest:
        _add_requirements(manifest["draft"]["backends"])
        manifest["draft_weights"] = {"tensors": [], "activation_divisors": {}}
    return manifest


def _add_absent(record: _Json, **defaults: Any) -> None:
    record |= defaults | record


def _evident_settings(manifest: _Json) -> _Json:
    """Those that show in a manifest from before settings were recorded."""
    if "task" not in manifest:
        return {"tokenizer_only": True}
    profile = manifest["profile"]
    return {
        "device": manifest["device"],
        "profile": profile if profile in profile_names() else f"{profile}.toml",
        "context_length": manifest["context_length"],
        "quality": manifest["quality"],
        "lora": [f"{each['name']}:{each['scale']:g}" for each in manifest["adapters"]],
    }


def _add_requirements(backends: dict[str, _Json]) -> None:
    """Version 1 has them only as sentences."""
    for backend in backends.values():
        _add_absent(
            backend,
            properties={},
            most_tokens=None,
            needs_prefix_cache_off="switch prefix caching off" in backend["note"],
            needs_whole_images="an image must be read in one step" in backend["note"],
        )


def _add_layout(tensor: _Json) -> None:
    layout = tensor["layout"]
    bits, group = re.match(r"[iu](\d+)", layout), re.search(r"groups of (\d+)", layout)
    _add_absent(
        tensor, bits=int(bits[1]) if bits else 16, group=int(group[1]) if group else 0, has_offsets="offsets" in layout
    )
