"""A model translated and its weights planned: what `export`, `convert` and `inspect` all begin with."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.settings import Settings
from gguf2ir.source import GgufModel

if TYPE_CHECKING:
    from gguf2ir.translate import Translation
    from gguf2ir.weights import Adapter, Calibration, Plan, WeightStore


@dataclass(frozen=True)
class Conversion:
    llama: LlamaProcess
    settings: Settings
    reporter: Reporter
    device: str
    adapters: "tuple[Adapter, ...]"
    store: "WeightStore"
    translation: "Translation"

    def calibration(self) -> "Calibration | None":
        settings = self.settings
        if settings.quality == "fast":
            return None
        from gguf2ir.calibrate import prepare

        return prepare(
            self.llama,
            self.store,
            self.reporter,
            quality=settings.quality,
            imatrix=settings.imatrix,
            dataset=settings.dataset,
            task=self.translation.task,
        )

    def plan(self) -> "Plan":
        """Ask once the weights are written, if they will be: a matrix whose scales overflow is widened only then."""
        plan = self.store.plan()
        for notice in plan.notices:
            self.reporter.notice(notice)
        return plan

    def facts(self) -> dict[str, Any]:
        """What the manifest, `ExportResult` and `Inspection` all say, under the same names."""
        translation, plan = self.translation, self.plan()
        backends = {name: asdict(support) for name, support in translation.backends.items()}
        if backends.get("npu", {}).get("supported") and not plan.suits_npu:
            backends["npu"] |= {"supported": False, "note": "it cannot load these layouts; take an npu profile"}
        return {
            "task": translation.task,
            "pooling": translation.pooling,
            "context_length": translation.context_length,
            "device": self.device,
            "profile": self.store.profile.name,
            "bits_per_weight": round(plan.bits_per_weight, 3),
            "backends": backends,
        }

    def tensors(self) -> list[dict[str, Any]]:
        """As JSON would give them back."""
        entries = map(asdict, self.plan().tensors)
        return [{key: list(x) if isinstance(x, tuple) else x for key, x in entry.items()} for entry in entries]


def bytes_beside_weights(model: GgufModel) -> int:
    """About what the graph takes, and the tokenizer's files, which hold the vocabulary several times over."""
    metadata_bytes = sum(map(len, model.header.spans.values()))
    return 8000 * len(model.tensors) + 5 * metadata_bytes // 2 + 250_000


def plan_conversion(
    model: GgufModel, llama: LlamaProcess, settings: Settings, reporter: Reporter, *, preview: bool = False
) -> Conversion:
    """A `preview` reads no matrix, and so leaves large activations unscaled."""
    from gguf2ir.translate import translate
    from gguf2ir.weights import Adapter, WeightStore, merge_adapters

    device, profile = settings.target(reporter)
    adapters = (*map(Adapter, model.adapter_paths), *settings.adapters)
    store = WeightStore(model, profile, merge_adapters(model, llama, adapters, reporter))
    reporter.progress("Translating the graph")
    translation = translate(
        model,
        llama,
        store,
        context_length=settings.context_length,
        paged_attention=settings.paged_attention,
        fit_f16=profile.device != "CPU" and not preview,
    )
    for notice in translation.notices:
        reporter.notice(notice)
    npu = translation.backends.get("npu")
    if device.startswith("NPU") and npu and not npu.supported:
        reporter.notice("This model will not run on the NPU; load it on the CPU or GPU, or export it for one of them.")
    return Conversion(llama, settings, reporter, device, adapters, store, translation)
