"""Writes tiny projectors (mmproj files) with seeded weights, one for each of libmtmd's types that gguf2ir takes."""

import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np

from tests.support.tiny_architectures import WIDTH, with_biases

FEATURES, HIDDEN, HEADS, LAYERS, PATCH = 128, 192, 2, 2, 4


@dataclass
class Kind:
    """`layer` and `outer` map tensor names to shapes, in which None is the language model's width."""

    layer: dict
    outer: dict
    settings: dict = field(default_factory=dict)


def _norms(*names, size=FEATURES):
    return dict.fromkeys(names, (size,))


def _merger(first, second):
    return with_biases({first: (4 * FEATURES, 4 * FEATURES), second: (None, 4 * FEATURES)})


_ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (FEATURES, FEATURES))
_PLAIN = {"ffn_up": (HIDDEN, FEATURES), "ffn_down": (FEATURES, HIDDEN)}
_GATED = _PLAIN | {"ffn_gate": (HIDDEN, FEATURES)}
_LAYER = with_biases(_norms("ln1", "ln2") | _ATTENTION | _PLAIN)
_KERNEL = {"v.patch_embd": (FEATURES, 3, PATCH, PATCH)}
_BIASED_KERNEL = _KERNEL | {"v.patch_embd.bias": (FEATURES,)}
_SECOND_FRAME = {"v.patch_embd.weight.1": (FEATURES, 3, PATCH, PATCH)}
_LAST_NORM = with_biases(_norms("v.post_ln"))
_SIGLIP = _BIASED_KERNEL | _LAST_NORM | {"v.position_embd": (64, FEATURES)}
_GEMMA4 = {"v.position_embd": (2, 1024, FEATURES), "mm.input_projection": (None, FEATURES)}
_UNSCALED = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}

KINDS = {
    "gemma3": Kind(
        _LAYER,
        _SIGLIP | _norms("mm.soft_emb_norm") | {"mm.input_projection": (FEATURES, None)},
        {"projector.scale_factor": 2},
    ),
    "idefics3": Kind(_LAYER, _SIGLIP | {"mm.model.fc": (None, 4 * FEATURES)}, {"projector.scale_factor": 2}),
    "internvl": Kind(
        _LAYER | _norms("ls1", "ls2"),
        _BIASED_KERNEL
        | {"v.class_embd": (FEATURES,), "v.position_embd": (65, FEATURES)}
        | with_biases(_norms("mm.model.mlp.0", size=4 * FEATURES))
        | _merger("mm.model.mlp.1", "mm.model.mlp.3"),
        {"projector.scale_factor": 2},
    ),
    "mlp": Kind(
        _LAYER,
        _KERNEL
        | {"v.class_embd": (FEATURES,), "v.position_embd": (17, FEATURES)}
        | with_biases(_norms("v.pre_ln") | {"mm.0": (HIDDEN, FEATURES), "mm.2": (None, HIDDEN)}),
        {"clip.use_gelu": False, "image_size": 4 * PATCH},
    ),
    "qwen2vl_merger": Kind(
        _LAYER, _KERNEL | _SECOND_FRAME | _LAST_NORM | _merger("mm.0", "mm.2"), {"clip.use_gelu": False}
    ),
    "qwen2.5vl_merger": Kind(
        _norms("ln1", "ln2") | with_biases(_ATTENTION | _GATED),
        dict.fromkeys(_KERNEL | _SECOND_FRAME, (FEATURES, 3, 14, 14)) | _norms("v.post_ln") | _merger("mm.0", "mm.2"),
        # A window is 112 pixels wide, so with such patches a small image has several.
        {"clip.use_gelu": False, "clip.use_silu": True, "n_wa_pattern": 2, "patch_size": 14},
    ),
    "qwen3vl_merger": Kind(
        with_biases(
            _norms("ln1", "ln2") | {"attn_qkv": (3 * FEATURES, FEATURES), "attn_out": (FEATURES, FEATURES)} | _PLAIN
        ),
        _SIGLIP | _SECOND_FRAME | _merger("mm.0", "mm.2"),
        {"spatial_merge_size": 2},
    ),
    "gemma4v": Kind(
        _norms("ln1", "ln2", "attn_post_norm", "ffn_post_norm")
        | _norms("attn_q_norm", "attn_k_norm", size=FEATURES // HEADS)
        | _ATTENTION
        | _GATED
        | {"ffn_up.input_max": np.float32([2]), "ffn_up.output_min": np.float32([-1.5])},
        _KERNEL | _GEMMA4 | _norms("v.std_bias", "v.std_scale"),
        _UNSCALED,
    ),
    "gemma4uv": Kind(
        {},
        _GEMMA4
        | with_biases({"v.patch_embd": (FEATURES, 27 * PATCH**2)} | _norms("v.patch_norm.1", size=27 * PATCH**2))
        | with_biases(_norms("v.patch_norm.2", "v.patch_norm.3")),
        _UNSCALED | {"block_count": 0},
    ),
}

_SETTINGS = {
    "clip.has_vision_encoder": True,
    "clip.use_gelu": True,
    "embedding_length": FEATURES,
    "feed_forward_length": HIDDEN,
    "block_count": LAYERS,
    "attention.head_count": HEADS,
    "attention.layer_norm_epsilon": 1e-6,
    "image_size": 8 * PATCH,
    "patch_size": PATCH,
    "image_mean": [0.48, 0.46, 0.41],
    "image_std": [0.27, 0.26, 0.28],
}
_BARE = (".bias", ".weight.1", "class_embd", "std_bias", "std_scale", "_max", "_min")
_TRANSPOSED = ("gemma3", "mm.input_projection.weight")  # which ggml cannot do to a quantized matrix
_FACTORS = ("ln", "norm", "ls1", "ls2", "std_scale", "mlp.0")


def write_tiny_projector(path, kind, *, width=WIDTH, deepstack=0, seed=0, file_type="F32", settings=None, tensors=None):
    """Write a projector of a kind in `KINDS` for a language model of this `width`, and return its path.

    The fixed-size kinds give 16 tokens for an image. The first `deepstack` layers give features too, as Qwen3-VL's do.
    `settings` adds or replaces metadata; "clip.vision." is implied. `tensors` is as for `write_tiny_model`.
    """
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    own = {"clip.projector_type": kind, "projection_dim": width} | KINDS[kind].settings
    for key, value in (_SETTINGS | own | (settings or {})).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if value != "":
            writer.add_key_value(key if key.startswith("clip.") else f"clip.vision.{key}", value, value_type)
    for name, content in (_shapes(KINDS[kind], deepstack) | (tensors or {})).items():
        if isinstance(content, tuple):
            values = _noise(name, tuple(size or width for size in content), seed).astype(np.float32)
            is_matrix = values.ndim == 2 and "embd" not in name and (kind, name) != _TRANSPOSED
            stored_as = gguf.GGMLQuantizationType[file_type if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(values, stored_as), raw_dtype=stored_as)
        elif content is not None:
            writer.add_tensor(name, content)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _shapes(kind, deepstack):
    shapes = dict(kind.outer)
    for number in range(LAYERS):
        shapes |= {f"v.blk.{number}.{name}": shape for name, shape in kind.layer.items()}
    for number in range(deepstack):
        branch = with_biases(_norms("norm", size=4 * FEATURES)) | _merger("fc1", "fc2")
        shapes |= {f"v.deepstack.{number}.{name}": shape for name, shape in branch.items()}
    return {name if name.endswith(_BARE) else f"{name}.weight": shape for name, shape in shapes.items()}


def _noise(name, shape, seed):
    values = np.random.default_rng([zlib.crc32(name.encode()), seed]).normal(size=shape)
    if len(shape) == 1 and not name.endswith("bias") and any(word in name for word in _FACTORS):
        return (0.4 if "_norm" in name and "attn_" in name else 1) * (1 + values / 8)
    if len(shape) == 1 or "position" in name:
        return values / 4
    return values / np.sqrt(np.prod(shape[1:]))
