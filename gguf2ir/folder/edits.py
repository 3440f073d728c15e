"""Keep what the user has edited in an export that is being replaced."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from gguf2ir.folder.manifest import CARD_NAME, MANIFEST_NAME, list_files
from gguf2ir.folder.staging import Staging
from gguf2ir.folder.upgrade import stored_digests

_EDITABLE = (".json", ".jinja", ".md")
# What these options supplied may have no other copy than the files whose names begin alike.
_SUPPLIED = ("chat_template", "tokenizer")


def text_digests(folder: Path) -> dict[str, str]:
    return {name: _digest(folder / name) for name in list_files(folder) if _is_editable(name)}


def has_own_card(staging: Staging) -> bool:
    """Whether the output has a README.md that the user wrote or edited."""
    path, written = staging.output / CARD_NAME, stored_digests(staging.earlier_manifest()).get(CARD_NAME)
    return os.path.lexists(path) and not (path.is_file() and _digest(path) == written)


def keep_edits(staging: Staging, new: Mapping[str, str], kept: Sequence[str]) -> Iterator[str]:
    """`new` has the digests of the files in staging, and `kept` are not being replaced. Yields what was done.

    An edited file stays in place if this export would write what the earlier one did. Otherwise the edit may not fit
    the new model, so it is copied aside. Either way it never lies in the work folder alone.
    """
    earlier = staging.earlier_manifest()
    written, settings = stored_digests(earlier), earlier.get("settings")
    supplied = tuple(option for option in _SUPPLIED if isinstance(settings, dict) and option in settings)
    for name in staging.earlier_files():
        if not _is_editable(name) or name in kept or (found := _digest(path := staging.output / name)) == new.get(name):
            continue
        if name in new and written.get(name) == new[name]:
            (staging.folder / name).unlink()
            staging.keep([path])
            yield f"Your edited {name} was kept; for a new one, delete it and export again."
        elif found != written.get(name) or name.startswith(supplied):
            names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
            shutil.copyfile(path, copy := next(each for each in names if not os.path.lexists(each)))
            yield f"The earlier {name} may hold your own work, and is now {copy.name}."


def _is_editable(name: str) -> bool:
    return name.endswith(_EDITABLE) and name != MANIFEST_NAME


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
