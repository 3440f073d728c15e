"""What the summary, the model card and `inspect` say of a folder."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from gguf2ir.folder.manifest import MANIFEST_NAME, Manifest, ModelManifest
from gguf2ir.options import flag_of
from gguf2ir.results import ExportResult, Serving
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.model_server import serving
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.runtime.snippets import as_python, tokenizer_as_python


@dataclass(frozen=True)
class Description:
    """Each `shown` is the name that the reader has for the folder."""

    folder: Path
    manifest: Manifest

    @cached_property
    def recipe(self) -> LoadRecipe | None:
        """None for a tokenizer alone."""
        has_model = "task" in self.manifest
        return LoadRecipe.of(Export(self.folder, cast(ModelManifest, self.manifest))) if has_model else None

    @property
    def serving(self) -> Serving | None:
        return serving(self.recipe.export) if self.recipe else None

    def result(self, size_bytes: int) -> ExportResult:
        names, source = {field.name for field in fields(ExportResult)} - {"source"}, self.manifest["source"]
        shared: dict[str, Any] = {key: value for key, value in self.manifest.items() if key in names}
        return ExportResult(
            output=self.folder,
            source=source["origin"],
            name=source["name"],
            architecture=source["architecture"],
            size_bytes=size_bytes,
            serving=self.serving,
            **shared,
        )

    def python(self, shown: Path) -> str:
        return as_python(self.recipe, shown) if self.recipe else tokenizer_as_python(shown)

    def command(self, name: str, shown: Path) -> str:
        return _joined(["gguf2ir", name, _operand(shown.as_posix())])

    def next_commands(self, shown: Path) -> list[str]:
        if not self.recipe:
            return []
        return [self.command(name, shown) for name in ("chat",) * self.recipe.export.generates + ("serve",)]

    def serve_command(self, shown: Path) -> str | None:
        if not self.serving:
            return None
        place = ["--model_name", "model", "--model_path", _operand(shown.as_posix())]
        # By default it would answer anyone on the network.
        words = ["ovms", "--rest_bind_address", "127.0.0.1", "--rest_port", "8000", *place, *self.serving["options"]]
        return _joined(words)

    def export_command(self, shown: Path) -> str:
        source = self.manifest["source"]
        words = ["gguf2ir", "export", _operand(source["pinned_origin"] or source["origin"]), _operand(shown.as_posix())]
        for name, value in self.manifest["settings"].items():
            if isinstance(value, bool):
                words.append(flag_of(name if value else f"no_{name}"))
            elif (name, value) == ("profile", MANIFEST_NAME):
                words += [flag_of(name), (shown / MANIFEST_NAME).as_posix()]
            else:
                words += [word for x in (value if isinstance(value, list) else [value]) for word in (flag_of(name), x)]
        return _joined(words)


def size_of(folder: Path, names: Sequence[str]) -> int:
    return sum(path.stat().st_size for name in names if (path := folder / name).is_file())


def _operand(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _joined(words: Iterable[object]) -> str:
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    """In a form that sh, PowerShell and cmd all read alike, or else in that of sh."""
    if re.fullmatch(r"[\w./-][\w./:@=+-]*", word):
        return word
    return shlex.quote(word) if re.search(r'["“”„$`\\!%]', word) else f'"{word}"'
