"""Turn the image encoder inside one of Ollama's combined files into the separate file that libmtmd reads.

The facts are the ones that Ollama's `llama/compat` applies when it gives such a file to libmtmd.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml.types import F32, type_traits
from gguf2ir.progress import Reporter
from gguf2ir.source.model import Companion, GgufModel, open_gguf
from gguf2ir.source.names import CompanionKind
from gguf2ir.source.rewrite import NewTensor, Rewrite

_SIZES = (
    "block_count", "embedding_length", "feed_forward_length", "image_size", "patch_size", "spatial_merge_size",
    "window_size", "attention.head_count", "attention.layer_norm_epsilon", "projector.scale_factor",
    "image_mean", "image_std",
)  # fmt: skip
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def with_plain_projectors(model: GgufModel) -> Callable[[CompanionKind], list[Companion]]:
    """`model.companions`, with the model's own encoder first, and each projector mended if it needs that."""
    beside = model.companions

    def fetch_plain(fetch: Callable[[], Path]) -> Path:
        return model.as_projector(fetch())

    def companions(kind: CompanionKind) -> list[Companion]:
        found = beside(kind)
        if kind != "projector":
            return found
        if size := sum(tensor.nbytes for name, tensor in model.tensors.items() if name.startswith("v.")):
            found = [Companion(model.origin, size, lambda: model.paths[0]), *found]
        return [Companion(each.origin, each.size, cache(partial(fetch_plain, each.fetch))) for each in found]

    return companions


def plain_projector(
    path: Path,
    folder: Path,
    reporter: Reporter,
    *,
    preview: bool = False,
    require_room: Callable[[int], None] = lambda size: None,
) -> Path:
    """`path`, unless it is a combined file or an old projector: then a file in `folder` that libmtmd reads."""
    with open_gguf(path) as model:
        file = Rewrite(model)
        if model.architecture == "clip":
            if file.has("clip.has_vision_encoder") and not file.has(
                "clip.projector_type", "clip.vision.projector_type"
            ):
                file.set("clip.projector_type", "mlp")  # LLaVA's are older than the key.
        elif file.has_tensors(r"^v\."):
            _keep_encoder(file)
        if not file.changes_metadata:
            return path
        if not preview:
            require_room(sum(tensor.nbytes for tensor in file.tensors.values()))
        target = Path(mkdtemp(dir=folder), "mmproj.gguf")
        file.write(target, reporter, preview=preview)
    return target


def _keep_encoder(file: Rewrite) -> None:
    file.remove_tensors(r"^(?!v\.|mm\.)|^mm\.a\.")
    if not file.has("clip.projector_type", "clip.vision.projector_type"):
        if file.architecture not in _FAMILIES:
            raise UnsupportedModelError(
                f"The image encoder inside this {file.architecture} file has a layout that only Ollama reads; "
                "take the model's mmproj file from the Hub, or export the text model alone."
            )
        file.rename_keys({f"{{}}.vision.{key}": f"clip.vision.{key}" for key in _SIZES})
        file.rename_keys({"{}.embedding_length": "clip.vision.projection_dim"})
        file.set("clip.has_vision_encoder", True)
        _FAMILIES[file.architecture](file)
        file.set_default("clip.vision.attention.layer_norm_epsilon", 1e-6)
        file.set_default("clip.vision.feed_forward_length", file.size("v.blk.0.ffn_up.weight", -2))
        for name in ("v.patch_embd.weight", "v.patch_embd.weight.1", "v.position_embd.weight"):
            if tensor := file.tensors.get(name):
                file.tensors[name] = _computed(tensor.shape, partial(_values, tensor))
    file.values = {key: value for key, value in file.values.items() if key.startswith(("clip.", "general."))}
    file.set("general.architecture", "clip")
    file.set("general.type", "mmproj")
    file.remove("clip.has_audio_encoder")


def _describe(file: Rewrite, kind: str, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
    file.set("clip.projector_type", kind)
    file.set_default("clip.vision.image_mean", np.array(mean, np.float32))
    file.set_default("clip.vision.image_std", np.array(deviation, np.float32))


def _gemma3(file: Rewrite) -> None:
    _describe(file, "gemma3", (0.5,) * 3, (0.5,) * 3)
    file.set("clip.use_gelu", True)
    file.rename_tensors(
        {
            r"^v\.(patch|position)_embedding\.": r"v.\1_embd.",
            r"^v\.post_layernorm\.": "v.post_ln.",
            r"\.layer_norm([12])\.": r".ln\1.",
            r"\.attn_output\.": ".attn_out.",
            r"\.mlp\.fc1\.": ".ffn_up.",
            r"\.mlp\.fc2\.": ".ffn_down.",
            r"^mm\.mm_": "mm.",
        }
    )


def _gemma4(file: Rewrite) -> None:
    _describe(file, "gemma4v", (0.0,) * 3, (1.0,) * 3)
    file.set_default("clip.vision.image_size", 224)


def _qwen25_vl(file: Rewrite) -> None:
    _describe(file, "qwen2.5vl_merger", _CLIP_MEAN, _CLIP_DEVIATION)
    file.set("clip.use_silu", True)
    file.set_default("clip.vision.image_size", 560)
    full_layers = _layer_numbers(file, "{}.vision.fullatt_block_indexes")
    file.set("clip.vision.n_wa_pattern", full_layers[0] + 1 if full_layers else 8)
    file.rename_tensors(
        {
            r"^v\.merger\.ln_q\.": "v.post_ln.",
            r"^v\.merger\.mlp\.": "mm.",
            r"^v\.patch_embd_0\.weight$": "v.patch_embd.weight",
            r"^v\.patch_embd_1\.weight$": "v.patch_embd.weight.1",
        }
    )


def _qwen3_vl(file: Rewrite) -> None:
    """Also Qwen 3.5, whose encoder is the same without the deepstack layers."""
    _describe(file, "qwen3vl_merger", (0.5,) * 3, (0.5,) * 3)
    file.set("clip.use_gelu", True)
    deepstack = _layer_numbers(file, "{}.vision.deepstack_visual_indexes")
    file.rename_tensors(
        {
            rf"^v\.deepstack_merger\.{index}\.(linear_)?": f"v.deepstack.{layer}."
            for index, layer in enumerate(deepstack)
        }
        | {
            r"^v\.pos_embed\.": "v.position_embd.",
            r"^v\.patch_embed\.": "v.patch_embd.",
            r"^v\.merger\.norm\.": "v.post_ln.",
            r"^v\.merger\.linear_fc1\.": "mm.0.",
            r"^v\.merger\.linear_fc2\.": "mm.2.",
            r"\.mlp\.linear_fc1\.": ".ffn_up.",
            r"\.mlp\.linear_fc2\.": ".ffn_down.",
            r"\.norm([12])\.": r".ln\1.",
        }
    )
    layers = sum(name.endswith(".ln1.weight") for name in file.tensors)
    file.set("clip.vision.is_deepstack_layers", np.isin(np.arange(layers), deepstack))
    for name in [name for name in file.tensors if ".attn_q." in name]:
        _join_projections(file, name)
    _split_frames(file)
    positions = file.size("v.position_embd.weight", -2) or 0
    file.set_default("clip.vision.image_size", math.isqrt(positions) * file.tensors["v.patch_embd.weight"].shape[-1])


def _join_projections(file: Rewrite, query: str) -> None:
    """libmtmd wants Q, K and V in one tensor, and Ollama may quantize them differently."""
    names = [query.replace(".attn_q.", f".attn_{letter}.") for letter in "qkv"]
    parts = [file.tensors.pop(name) for name in names if name in file.tensors]
    if len(parts) < 3 or len({part.shape for part in parts}) > 1:
        raise file.damaged(f"the keys or values for {query} are missing or misshapen")
    shape = (3 * parts[0].shape[0], *parts[0].shape[1:])
    if len({part.type_id for part in parts}) == 1:
        joined = NewTensor(shape, parts[0].type_id, lambda: (chunk for part in parts for chunk in part.chunks()))
    else:
        joined = _computed(shape, lambda: np.concatenate([_values(part) for part in parts]))
    file.tensors[query.replace(".attn_q.", ".attn_qkv.")] = joined


def _split_frames(file: Rewrite) -> None:
    """Ollama has one kernel of [outputs x 3 colours, 2 frames, height, width], and libmtmd wants one for each frame."""
    kernel = file.tensors.get("v.patch_embd.weight")
    if not kernel or len(kernel.shape) != 4 or kernel.shape[0] % 3 or kernel.shape[1] != 2:
        raise file.damaged("its image encoder has no patch embedding of the expected shape")
    shape = (kernel.shape[0] // 3, 3, *kernel.shape[2:])
    file.tensors["v.patch_embd.weight"] = _computed(shape, lambda: _values(kernel)[:, 0])
    file.tensors["v.patch_embd.weight.1"] = _computed(shape, lambda: _values(kernel)[:, 1])


def _layer_numbers(file: Rewrite, key: str) -> list[int]:
    numbers = file.get(key, np.ndarray)
    return numbers[: len(file.tensors)].tolist() if numbers is not None and numbers.dtype.kind in "iu" else []


def _computed(shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> NewTensor:
    def chunks() -> Iterator[np.ndarray]:
        yield compute().ravel().view(np.uint8)

    return NewTensor(shape, F32, chunks)


def _values(tensor: NewTensor) -> np.ndarray:
    stored = np.concatenate([np.empty(0, np.uint8), *tensor.chunks()])
    if tensor.type_id == F32:
        return stored.view(np.float32).reshape(tensor.shape)
    traits, values = type_traits(tensor.type_id), np.empty(tensor.shape, np.float32)
    if not traits.to_float:
        raise UnsupportedModelError(f"The image encoder has weights of the type {traits.name}; take another file.")
    traits.to_float(stored.ctypes.data, values.ctypes.data, values.size)
    return values


_FAMILIES: dict[str, Callable[[Rewrite], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen25vl": _qwen25_vl,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "qwen35": _qwen3_vl,
    "qwen35moe": _qwen3_vl,
}
