"""Write a GGUF of seeded noise with the metadata, shapes and tensor types of a popular download.

    python -m benchmarks.published NAME OUT.gguf [--layers N] [--vocabulary FILE.gguf] [--chat-template FILE]

The default is the full depth. `--layers N` cuts it, but never below the depth that holds each kind of layer, so
`--layers 1` gives the smallest file. `published.json` has the figures, and says for each model which of them are
published and which are assumed. For every model these are assumed:

- All weights. A quantized matrix is drawn, block by block, from a pool of quantized noise.
- Which tensor has which type. Logs give only the counts; `tensor_type` follows the usual Q4_K_M mix.
- The tokens and the chat template, unless you pass real ones. Only the vocabulary's size is published.
"""

import ctypes
import functools
import itertools
import json
import math
import zlib
from pathlib import Path

import click
import gguf
import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks import noise

MODELS = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
POOL = 4096
Shapes = dict[str, tuple[int, ...]]


def layer_kinds(model: dict, layers: int | None) -> str:
    """A letter a layer: `a` attends, `w` attends in a window, `r` is recurrent; a capital borrows an earlier cache."""
    kinds = model["layers"]
    if layers is None or layers >= len(kinds):
        return kinds
    own = kinds.rstrip("AW")
    if own == kinds:
        return kinds[: max(layers, *(kinds.index(kind) + 1 for kind in kinds))]
    kept = min(len(own), max(2, layers // 2))  # Borrowers use the last two caches, so both parts keep their ends.
    return own[-kept:] + kinds[-max(2, layers - kept) :]


def with_experts(model: dict, count: int | None) -> dict:
    if not (count and model["metadata"].get("expert_count")):
        return model
    return model | {"metadata": model["metadata"] | {"expert_count": count}}


def metadata(model: dict, kinds: str) -> dict:
    values = {"block_count": len(kinds)} | model["metadata"]
    if model["architecture"] in ("lfm2", "granitehybrid"):
        values["attention.head_count_kv"] = [values["attention.head_count_kv"] * (kind == "a") for kind in kinds]
    if model["architecture"] == "gemma4":
        values["feed_forward_length"] = [values["feed_forward_length"] * (1 + kind.isupper()) for kind in kinds]
        values["attention.sliding_window_pattern"] = [kind in "wW" for kind in kinds]
        values["attention.shared_kv_layers"] = sum(map(str.isupper, kinds))
    return values


def tensors(model: dict, kinds: str) -> Shapes:
    """The tables' shapes are in NumPy order, and each size is a product of numbers and of the names below."""
    m = model["metadata"]
    sizes = {"width": m["embedding_length"], "heads": m["attention.head_count"], "kv": m["attention.head_count_kv"]}
    sizes |= {"vocabulary": model["vocabulary"], "depth": len(kinds), "experts": m.get("expert_count")}
    sizes["hidden"] = m.get("expert_feed_forward_length", m["feed_forward_length"])
    sizes["head"] = m.get("attention.key_length", sizes["width"] // sizes["heads"])

    def resolve(table: dict, prefix: str, known: dict) -> Shapes:
        return {
            prefix + name + ("" if name.endswith((".bias", "ssm_a", "ssm_d")) else ".weight"): tuple(
                math.prod(int(known.get(factor, factor)) for factor in size.split("*")) for size in shape.split()
            )
            for shape, names in table.items()
            for name in names.split()
        }

    shapes = resolve(model["tensors"]["outer"], "", sizes)
    for number, kind in enumerate(kinds):
        own = sizes | {"hidden": sizes["hidden"] * (1 + kind.isupper())}
        if kind in "wW":
            own["head"] = m.get("attention.key_length_swa", own["head"])
        for part in ("each", "recurrent" if kind == "r" else "attention"):
            shapes |= resolve(model["tensors"][part], f"blk.{number}.", own)
    return shapes


def tensor_type(model: dict, name: str, shapes: Shapes) -> Type:
    role = name.removesuffix(".weight").split(".", 2)[-1]
    if role in model["types"]:
        return Type[model["types"][role]]
    if min(shapes[name]) < 8 or len(shapes[name]) < 2 or name.endswith(".bias") or role == "ffn_gate_inp":
        return Type.F32
    if "other" in model["types"]:
        return Type[model["types"]["other"]]
    if role == ("output" if "output.weight" in shapes else "token_embd"):
        return Type.Q6_K
    if role in ("attn_v", "ffn_down", "ffn_down_exps"):  # Both outer eighths get more bits, and every third between.
        alike = [each for each in shapes if each.endswith(f".{role}.weight")]
        place, start, end = alike.index(name), len(alike) // 8, 7 * len(alike) // 8
        return Type.Q6_K if not start <= place < end or (place - start) % 3 == 2 else Type.Q4_K
    return Type.Q4_K


@functools.cache
def block_pool(kind: Type, columns: int) -> np.ndarray:
    ggml = ctypes.CDLL(str(min(Path(llama_cpp.__file__).parent.glob("lib/*ggml-base*"))))
    block, size = gguf.GGML_QUANT_SIZES[kind]
    floats = np.random.default_rng(columns).standard_normal((POOL, block), np.float32) / np.float32(columns**0.5)
    pool = np.empty((POOL, size), np.uint8)
    ggml.ggml_quantize_chunk(int(kind), floats.ctypes, pool.ctypes, *map(ctypes.c_int64, (0, POOL, block)), None)
    return pool


def rope_factors(model: dict, name: str, pairs: int) -> np.ndarray:
    if model["architecture"] == "gemma4":  # Only a quarter of the pairs turn.
        return np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    if model["architecture"] == "llama":  # Factor 32, eased out between one and four turns in 8,192 tokens.
        turns = 8192 / (2 * np.pi * model["metadata"]["rope.freq_base"] ** (np.arange(pairs) / pairs))
        return 1 / np.interp(turns, (1, 4), (1 / 32, 1))
    return np.geomspace(1, 48 if "long" in name else 1, pairs)


def values(model: dict, name: str, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if kind != Type.F32:
        blocks = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
        choice = np.random.default_rng(zlib.crc32(name.encode())).integers(POOL, size=blocks, dtype=np.int16)
        return block_pool(kind, shape[-1]).take(choice, axis=0)
    if name.startswith("rope_f"):
        return rope_factors(model, name, *shape).astype(np.float32)
    unscaled_scores = model["architecture"] in ("gemma3n", "gemma4") and "attn_k_norm" in name
    return noise.weight(name, list(shape), 0) * np.float32(shape[0] ** -0.5 if unscaled_scores else 1)


def add_invented_tokenizer(writer: gguf.GGUFWriter, model: dict) -> None:
    letters = noise.byte_alphabet()[32:33] + noise.byte_alphabet()[97:123]
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(words, model["vocabulary"] - 256 - len(noise.CONTROL_TOKENS)))
    tokens = noise.byte_alphabet() + merged + noise.CONTROL_TOKENS
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(model["pretokenizer"])
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if t in noise.CONTROL_TOKENS else "NORMAL"] for t in tokens])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in merged])
    writer.add_bos_token_id(len(tokens) - 3)
    writer.add_eos_token_id(len(tokens) - 1)


def copy_tokenizer(writer: gguf.GGUFWriter, model: dict, source: Path) -> None:
    fields = gguf.GGUFReader(source).fields
    if len(fields["tokenizer.ggml.tokens"].data) != model["vocabulary"]:
        raise click.UsageError(f"{source} does not have {model['vocabulary']} tokens.")
    for key, field in fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)


def write(
    name: str,
    path: Path,
    layers: int | None = None,
    vocabulary: Path | None = None,
    template: Path | None = None,
    experts: int | None = None,
) -> Path:
    model = with_experts(MODELS[name], experts)
    kinds = layer_kinds(model, layers)
    writer = gguf.GGUFWriter(path, model["architecture"])
    writer.add_name(name)
    writer.add_file_type(model["file_type"])
    writer.add_quantization_version(2)
    for key, value in metadata(model, kinds).items():
        stored = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model['architecture']}.{key}", value, stored)
    if vocabulary:
        copy_tokenizer(writer, model, vocabulary)
    else:
        add_invented_tokenizer(writer, model)
    writer.add_chat_template(template.read_text(encoding="utf-8") if template else noise.CHAT_TEMPLATE)

    shapes = tensors(model, kinds)
    types = {tensor: tensor_type(model, tensor, shapes) for tensor in shapes}
    for tensor, shape in shapes.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, types[tensor]))
        writer.add_tensor_info(tensor, shape, np.dtype(np.float32), size, types[tensor])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, shape in shapes.items():
        writer.write_tensor_data(values(model, tensor, shape, types[tensor]))
    writer.close()
    return path


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("name", type=click.Choice(list(MODELS)))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--layers", type=click.IntRange(1), help="Default: all.")
@click.option("--vocabulary", type=_FILE, help="A GGUF whose tokenizer is copied.")
@click.option("--chat-template", "template", type=_FILE)
def main(name: str, path: Path, layers: int | None, vocabulary: Path | None, template: Path | None) -> None:
    """Write seeded noise in the shape of a popular download."""
    click.echo(write(name, path, layers, vocabulary, template))


if __name__ == "__main__":
    main()
