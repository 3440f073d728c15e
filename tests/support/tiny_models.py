"""Writes tiny GGUF models with seeded weights, large enough that every layer moves the logits."""

import zlib

import gguf
import numpy as np

from tests.support.rare_architectures import RARE_ARCHITECTURES
from tests.support.tiny_architectures import ARCHITECTURES, HEAD, HEADS, HIDDEN, KV_HEADS, VOCABULARY, WIDTH

_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}: {{ message['content'] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
_ALWAYS_TIED = ("gemma2", "bert")
_SETTINGS = {
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
}


def write_tiny_model(
    path, kind="llama", file_type="F32", *, seed=0, tied=False, repeat=1, settings=None, tensors=None, special=()
):
    """Write a model of a kind in `ARCHITECTURES` or `RARE_ARCHITECTURES`, in any file type, and return its path.

    `repeat` multiplies the layers. `settings` adds or replaces metadata, without the architecture's prefix.
    `tensors` adds or replaces tensors by their whole names: an array, a shape to fill, or None to leave it out.
    `special` are further control tokens, which take the places of the last merged ones.
    """
    if file_type != "F32":
        from examples.sample_model import quantize

        floats = path.with_suffix(".f32")
        quantize(
            write_tiny_model(
                floats, kind, seed=seed, tied=tied, repeat=repeat, settings=settings, tensors=tensors, special=special
            ),
            path,
            file_type,
        )
        floats.unlink()
        return path
    architecture = _architecture(kind)
    settings = _SETTINGS | architecture.settings | (settings or {})
    if isinstance(by_layer := settings["attention.head_count_kv"], list):
        settings["attention.head_count_kv"] = by_layer * repeat
    settings = {"block_count": len(architecture.layers) * repeat} | settings
    return write_model(path, kind, settings, _shapes(kind, tied, repeat) | (tensors or {}), seed, special)


def write_model(path, kind, settings, tensors, seed=0, special=()):
    """In F32, with exactly these settings and tensors, and the tiny vocabulary."""
    writer = gguf.GGUFWriter(path, kind)
    for key, value in settings.items():
        if key == "block_count":
            writer.add_block_count(value)
        elif isinstance(value, np.ndarray):  # of 64-bit numbers
            writer.add_key_value(f"{kind}.{key}", value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif isinstance(value, np.int32):
            writer.add_int32(f"{kind}.{key}", int(value))
        else:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{kind}.{key}", value, value_type)
    _add_vocabulary(writer, [*special, *_CONTROL_TOKENS])
    for name, content in tensors.items():
        if content is not None:
            writer.add_tensor(name, _noise(name, content, seed) if isinstance(content, tuple) else content)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _architecture(kind):
    return ARCHITECTURES.get(kind) or RARE_ARCHITECTURES[kind]


def _shapes(kind, tied, repeat):
    architecture = _architecture(kind)
    matrices = ["token_embd"] if tied or kind in _ALWAYS_TIED else ["token_embd", "output"]
    shapes = dict.fromkeys(matrices, (VOCABULARY, WIDTH)) | architecture.outer
    return tensor_names(shapes, architecture.layers * repeat)


def tensor_names(outer, layers):
    """The shapes of an `Architecture`, by the tensors' whole names."""
    shapes = dict(outer)
    for number, layer in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    bare = (".bias", "ssm_a", "ssm_d")
    return {name if name.endswith(bare) else f"{name}.weight": shape for name, shape in shapes.items()}


def _noise(name, shape, seed):
    values = np.random.default_rng([zlib.crc32(name.encode()), seed]).normal(size=shape)
    if name.endswith("ssm_a"):
        values = -np.exp(values / 2) / 5
    elif name.startswith("rope_"):
        values = 1 + values**2
    elif "norm" in name and name.endswith(".weight"):
        values = 1 + values / 8
    elif len(shape) == 1 or "embd" in name:
        values /= 4
    else:
        values /= np.sqrt(shape[-1])
    return values.astype(np.float32)


def _add_vocabulary(writer, control):
    """Byte-level BPE, in which token i below 256 is the byte i."""
    stand_ins = map(chr, range(256, 512))
    alphabet = [chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)]
    merges = [(first, second) for first in alphabet[32] + "etai" for second in "tehnor"]
    merges = merges[: VOCABULARY - len(alphabet) - len(control)]
    plain = alphabet + ["".join(pair) for pair in merges]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(plain + control)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(control))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_type_count(2)
    writer.add_bos_token_id(VOCABULARY - 3)
    writer.add_eos_token_id(VOCABULARY - 1)
    writer.add_chat_template(_TEMPLATE)
