"""An exported folder, by what its manifest says. The llama.cpp process imports this, so it does without OpenVINO."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from gguf2ir.errors import OutputError
from gguf2ir.folder.manifest import (
    DRAFT_FOLDER,
    GENERATION_NAME,
    MODEL_NAME,
    MTP_NAME,
    ModelManifest,
    model_name,
    read_manifest,
    weight_bytes,
)
from gguf2ir.npu import properties as npu
from gguf2ir.reference.rounding import Rounding
from gguf2ir.results import Pooling, Task, TensorRecord
from gguf2ir.system.arguments import PathLike, user_path
from gguf2ir.system.installation import check_installation


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: ModelManifest
    own_model_name: str | None = None  # for a draft

    @classmethod
    def open(cls, folder: PathLike, needed: str = "openvino_") -> Self:
        """Raises unless the folder holds a model, with each of its files whose name begins as `needed`."""
        path = user_path(folder).absolute()
        if "task" not in (manifest := read_manifest(path)):
            raise OutputError(f"{path} holds only a tokenizer", "export the model")
        check_installation()
        return cls(path, cast(ModelManifest, manifest)).complete(needed, "export again")

    def complete(self, prefix: str, advice: str) -> Self:
        """GenAI crashes without some of the files."""
        needed = (name for name in self.manifest["files"] if name.startswith(prefix))
        if missing := next((name for name in needed if not (self.folder / name).is_file()), None):
            raise OutputError(f"{self.folder} lacks {missing}", advice)
        return self

    def text(self, name: str) -> str | None:
        """A file that the user may have edited, as if it had been saved cleanly."""
        try:
            text = (self.folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise OutputError(f"Cannot read {self.folder / name}: {error.strerror}.") from error
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise OutputError(f"{self.folder / name} is not UTF-8 text", "save it as UTF-8")
        return text

    def json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(name) or "{}"))
        except (ValueError, TypeError) as error:
            advice = "correct it, or delete it and export again"
            raise OutputError(f"{self.folder / name} is not a JSON object ({error})", advice) from error

    @cached_property
    def generation(self) -> dict[str, Any]:
        return self.json(GENERATION_NAME)

    @property
    def draft(self) -> Self:
        """The draft as an export of its own. Only for a manifest that has one."""
        facts, weights = self.manifest["draft"], self.manifest["draft_weights"]
        own = {"backends": facts["backends"], "adapters": [], **weights}
        name = MTP_NAME if facts["kind"] == "mtp" else MODEL_NAME
        manifest = {key: value for key, value in self.manifest.items() if key not in ("draft", "projector")} | own
        return replace(self, folder=self.folder / DRAFT_FOLDER, manifest=cast(Any, manifest), own_model_name=name)

    @property
    def task(self) -> Task:
        return self.manifest["task"]

    @property
    def generates(self) -> bool:
        return self.task == "text-generation"

    @property
    def pooling(self) -> Pooling | None:
        return self.manifest["pooling"]

    @property
    def context_length(self) -> int:
        return self.manifest["context_length"]

    @property
    def device(self) -> str:
        return self.manifest["device"]

    @property
    def backends(self) -> tuple[str, ...]:
        """The supported ones."""
        return tuple(name for name, backend in self.manifest["backends"].items() if backend["supported"])

    @property
    def npu_properties(self) -> npu.Properties:
        return npu.needed_by(self.manifest["backends"])

    @property
    def longest_npu_prompt(self) -> int:
        return npu.longest_prompt(self.manifest)

    @property
    def npu_sizes(self) -> npu.Properties:
        """Where GenAI's default sizes are more than the model loads for."""
        prompt = min(self.longest_npu_prompt, npu.DEFAULT_PROMPT)
        sizes = {"MAX_PROMPT_LEN": prompt, "MIN_RESPONSE_LEN": npu.response_room(self.manifest)}
        return {
            name: size
            for (name, size), usual in zip(sizes.items(), (npu.DEFAULT_PROMPT, npu.DEFAULT_RESPONSE), strict=True)
            if size < usual
        }

    @property
    def takes_images(self) -> bool:
        return "projector" in self.manifest

    @property
    def model_name(self) -> str:
        return self.own_model_name or model_name(self.manifest)

    @property
    def model_path(self) -> Path:
        return self.folder / self.model_name

    @property
    def is_split(self) -> bool:
        """Whether it is a folder for VLMPipeline, which takes text and no token ids."""
        return self.model_name != MODEL_NAME

    @property
    def encoder_tensors(self) -> list[TensorRecord]:
        """All that follows describes the language model and its tables."""
        return [each for each in self.manifest["tensors"] if "encoder" in each["roles"]]

    @property
    def tensors(self) -> list[TensorRecord]:
        return [each for each in self.manifest["tensors"] if "encoder" not in each["roles"]]

    @property
    def files(self) -> dict[Path, list[TensorRecord]]:
        """The models that text passes through, the main one first, and the matrices of each."""
        files: dict[Path, list[TensorRecord]] = {self.model_path: []}
        for each in self.tensors:
            files.setdefault(self.folder / each.get("file", self.model_name), []).append(each)
        return files

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.manifest)

    @cached_property
    def has_experts(self) -> bool:
        return any("expert" in each["roles"] for each in self.tensors)

    @property
    def has_adapters(self) -> bool:
        return bool(self.manifest["adapters"])

    @property
    def activation_divisors(self) -> dict[str, float]:
        return self.manifest["activation_divisors"]

    @property
    def layouts(self) -> dict[str, Rounding]:
        """By the source's tensor."""
        return _by_origin(self.tensors)

    @property
    def roundings(self) -> dict[str, Rounding]:
        """The layouts that do not hold the source's values exactly."""
        return _by_origin([each for each in self.tensors if not each["exact"]])


def rounding_of(tensor: TensorRecord) -> Rounding:
    return Rounding(tensor["bits"], tensor["group"])


def _by_origin(tensors: list[TensorRecord]) -> dict[str, Rounding]:
    return {origin["tensor"]: rounding_of(each) for each in tensors for origin in each["made_of"]}
