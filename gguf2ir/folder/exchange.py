"""Exchange one export for another inside a folder that may hold other files too.

No system swaps several files in one step. So a journal is written first, and as long as it exists, `undo` puts
everything back, in this process or in the next one.
"""

import json
from contextlib import suppress
from pathlib import Path

from gguf2ir.folder.held_files import rename_patiently
from gguf2ir.folder.manifest import MAIN_MODEL_NAMES, MANIFEST_NAME, is_inner_name, list_files


class Exchange:
    def __init__(self, output: Path, work: Path) -> None:
        self._output = output
        self.incoming, self._outgoing, self._journal = work / "new", work / "old", work / "journal.json"

    def run(self, old_files: list[str]) -> None:
        """Move `old_files` out of the output, and everything in `incoming` into it."""
        new_files = list_files(self.incoming)
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps(new_files), "ascii")
        draft.replace(self._journal)
        for name in reversed(_model_last(old_files)):
            _move(name, self._output, self._outgoing)
        for name in _model_last(new_files):
            _move(name, self.incoming, self._output)
        self._journal.unlink()

    def undo(self) -> None:
        """Take back an exchange that did not finish. This may itself be cut short, and run again."""
        if not self._journal.exists():
            return
        for name in reversed(_model_last(list(filter(is_inner_name, json.loads(self._journal.read_bytes()))))):
            if not (self.incoming / name).exists() and (self._output / name).exists():
                _move(name, self._output, self.incoming)
        for name in _model_last(list_files(self._outgoing)):
            _move(name, self._outgoing, self._output)
        self._journal.unlink()


def _model_last(names: list[str]) -> list[str]:
    """The file that makes a folder load is the first to go and the last to come, so a mixture never loads."""
    return sorted(names, key=lambda name: (name in MAIN_MODEL_NAMES, name == MANIFEST_NAME, name))


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    rename_patiently(source / name, target / name)
    for subfolder in Path(name).parents[:-1]:
        with suppress(OSError):  # It still holds something.
            (source / subfolder).rmdir()
