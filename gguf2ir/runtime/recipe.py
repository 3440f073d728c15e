"""How a folder is loaded. `load`, `chat`, `bench`, the checks, the printed Python and the ovms command follow this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gguf2ir import late
from gguf2ir.errors import OptionError
from gguf2ir.folder.manifest import DRAFT_FOLDER
from gguf2ir.npu import prompts
from gguf2ir.npu import properties as npu
from gguf2ir.npu.properties import Properties
from gguf2ir.runtime import drafting as drafts
from gguf2ir.runtime.drafting import Drafting
from gguf2ir.runtime.export import Export
from gguf2ir.system.arguments import kind_of

_CLASSES = {"text-generation": "LLMPipeline", "embedding": "TextEmbeddingPipeline", "rerank": "TextRerankPipeline"}


@dataclass(frozen=True)
class LoadRecipe:
    export: Export
    device: str
    properties: Properties
    scheduler: dict[str, Any] | None = None  # attributes of a SchedulerConfig, whose prefix cache is off by default
    drafting: Drafting | None = None
    encoder_properties: Properties = field(default_factory=dict)  # beside an NPU, which runs only the language model
    generation: dict[str, Any] = field(default_factory=dict)  # on top of generation_config.json
    max_prompt: int | None = None  # on the NPU
    remarks: tuple[str, ...] = ()  # on what differs from the wishes

    @classmethod
    def of(
        cls,
        export: Export,
        device: str | None = None,
        properties: Mapping[str, Any] = {},
        *,
        drafting: Drafting | None = "draft",
        generation: Mapping[str, Any] = {},
    ) -> Self:
        """The same on every machine. `properties` override those that the export needs."""
        device = device or own_device(export)
        if kind_of(device) == "GPU" and kind_of(export.device) != "GPU":
            raise OptionError(
                f"{export.folder} was exported for the {export.device}, and would be wrong on a GPU",
                "export it with --device GPU",
            )
        if device == "NPU" and (obstacle := npu_obstacle(export)):
            raise OptionError(f"This export is not for the NPU: {obstacle}.")
        recipe = cls(export, device, dict(properties))
        if device == "NPU":
            needed = {**export.npu_properties, **export.npu_sizes, **properties}
            recipe = replace(
                recipe,
                properties=needed,
                max_prompt=npu.checked_limit(needed.get("MAX_PROMPT_LEN", npu.DEFAULT_PROMPT), 2**31),
            )
        if not export.generates:
            return recipe
        recipe = replace(recipe, generation=dict(generation))
        if drafting == "lookup" or (drafting and "draft" in export.manifest):
            recipe = recipe._drafting(drafting)
        return replace(recipe, scheduler=recipe._scheduler())

    @property
    def class_name(self) -> str:
        return "VLMPipeline" if self.export.is_split else _CLASSES[self.export.task]

    @property
    def max_total(self) -> int:
        """The most tokens of a prompt and its answer."""
        if self.max_prompt is None:
            return self.export.context_length
        room = self.max_prompt + int(self.properties.get("MIN_RESPONSE_LEN", npu.DEFAULT_RESPONSE))
        return min(room, self.export.context_length)

    @property
    def longest_prompt(self) -> int:
        """That leaves room for one token of an answer."""
        return min(self.max_prompt or self.max_total, self.max_total - 1)

    @property
    def is_paged(self) -> bool:
        """Whether it runs with PagedAttention."""
        is_wanted = self.device != "NPU" and self.properties.get("ATTENTION_BACKEND") != "SDPA"
        return is_wanted and "pa" in self.export.backends

    @property
    def has_mtp(self) -> bool:
        return self.drafting == "draft" and self.export.manifest["draft"]["kind"] == "mtp"

    @property
    def keywords(self) -> Properties:
        """The plain ones among the pipeline's keyword arguments."""
        if self.export.is_split:
            return npu.for_vlm(self.device, self.properties, self.encoder_properties)
        return self.properties | ({"prompt_lookup": True} if self.drafting == "lookup" else {})

    @property
    def stage(self) -> str:
        blob = self.properties.get("BLOB_PATH")
        return f"Loading {blob.rpartition('/')[2]}" if blob else f"Compiling the model for the {self.device}"

    def reusing_prompts(self, platform: str | None, own: Mapping[str, Any] = {}) -> Self:
        """With the NPU's prefix cache where it is right. It holds for one limit, so no printed program has it."""
        if self.max_prompt is None or not self.export.generates or self.drafting:
            return self
        reuse = prompts.reuse(self.export.manifest, self.max_prompt, platform, own)
        return (
            replace(self, properties=self.properties | reuse | {"MAX_PROMPT_LEN": self.max_prompt}) if reuse else self
        )

    def load(self) -> Any:
        return late.pipelines.load(self)

    def _drafting(self, drafting: Drafting) -> Self:
        export, device = self.export, self.device
        if drafting == "lookup" and (obstacle := drafts.lookup_obstacle(export, device)):
            raise OptionError(obstacle, "leave out --prompt-lookup")
        if obstacle := drafts.obstacle(export, drafting, device, export.generation | self.generation):
            subject = "Prompt lookup" if drafting == "lookup" else "The draft"
            return replace(self, remarks=(f"{subject} is not used, as {obstacle}.",))
        return replace(self, drafting=drafting, generation=drafts.proposals(export, drafting, device) | self.generation)

    def _scheduler(self) -> dict[str, Any] | None:
        if not self.is_paged:
            return None
        paged = self.export.manifest["backends"]["pa"]
        if not (paged["needs_prefix_cache_off"] or self.has_mtp):  # With it, an MTP head fails on a later prompt.
            return None
        return whole_prompts(self.export) if paged["needs_whole_images"] else {}

    def require_draft(self) -> None:
        if self.drafting == "draft":
            self.export.complete(f"{DRAFT_FOLDER}/openvino_", "export again, or pass --no-draft")


def whole_prompts(export: Export) -> dict[str, Any]:
    """The scheduler's settings with which no step ends inside an image."""
    return {"dynamic_split_fuse": False, "max_num_batched_tokens": export.context_length}


def own_device(export: Export) -> str:
    """The one that it was exported for, or the CPU if it does not run there."""
    return "CPU" if export.device == "NPU" and npu_obstacle(export) else export.device


def npu_obstacle(export: Export) -> str | None:
    return npu.npu_obstacle(export.task, export.manifest["backends"])
