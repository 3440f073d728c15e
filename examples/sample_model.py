"""Make a small, real GGUF from HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), without PyTorch.

    python -m examples.sample_model Q4_K_M [COPY.gguf] [--size 135M|360M|1.7B]

prints the file's path. Files are kept in $GGUF2IR_SAMPLES, or in ~/.cache/gguf2ir/samples.
"""

import argparse
import ctypes
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from filelock import FileLock
from huggingface_hub import hf_hub_download

SIZES = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
REPOSITORY = SIZES["135M"]
Tensors = Iterable[tuple[str, np.ndarray]]


def sample_gguf(file_type: str = "Q8_0", size: str = "135M") -> Path:
    """The sample in any of llama.cpp's file types (F16, Q8_0, Q4_K_M, …), made on first use."""
    file_type = file_type.upper()
    _file_type_number(file_type)
    name = f"SmolLM2-{size}-Instruct-{file_type}.gguf"
    if file_type == "F16":
        return kept(name, lambda target: _convert_checkpoint(target, size))
    return kept(name, lambda target: quantize(sample_gguf("F16", size), target, file_type))


def kept(name: str, write: Callable[[Path], None]) -> Path:
    """The sample of this name. If it is not there, one process writes it while any others wait."""
    path = Path(os.environ.get("GGUF2IR_SAMPLES") or Path.home() / ".cache" / "gguf2ir" / "samples") / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(unfinished := path.with_suffix(".unfinished"))
            unfinished.replace(path)
    return path


def quantize(source: Path, target: Path, file_type: str) -> None:
    """Quantize a GGUF with llama.cpp's own quantizer."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = _file_type_number(file_type)
    llama_cpp.llama_log_set(_discard_log, ctypes.c_void_p())
    names = os.fsencode(source.absolute()), os.fsencode(target.name)
    with chdir(target.parent):  # On Windows, llama.cpp cannot write to a path beyond ASCII, as a home folder may be.
        status = llama_cpp.llama_model_quantize(*names, ctypes.byref(settings))
    if status:
        raise RuntimeError(f"llama.cpp could not quantize {source} to {file_type}; some types need an imatrix.")


_discard_log = llama_cpp.llama_log_callback(lambda level, text, user_data: None)


def _file_type_number(file_type: str) -> int:
    name = "LLAMA_FTYPE_ALL_F32" if file_type == "F32" else f"LLAMA_FTYPE_MOSTLY_{file_type}"
    if not hasattr(llama_cpp, name):
        raise ValueError(f"llama.cpp has no file type {file_type}; try F16, Q8_0 or Q4_K_M.")
    return getattr(llama_cpp, name)


def download(name: str, repository: str = REPOSITORY) -> bytes:
    # By name: where a mirror cannot list a repository, snapshot_download fails or returns only what was cached.
    return Path(hf_hub_download(repository, name)).read_bytes()


def read_checkpoint(repository: str = REPOSITORY) -> Iterator[tuple[str, np.ndarray]]:
    """One tensor at a time. The safetensors library would hold them all, as it maps no bf16 for NumPy."""
    file = np.asarray(np.memmap(hf_hub_download(repository, "model.safetensors"), mode="r"))
    start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, tensor in sorted(header.items()):
        stored = file[start:][slice(*tensor["data_offsets"])]
        yield name, gguf.dequantize(stored, gguf.GGMLQuantizationType[tensor["dtype"]]).reshape(tensor["shape"])


def write_llama(
    target: Path, name: str, config: dict[str, Any], tokenizer: dict[str, Any], template: str, tensors: Tensors
) -> None:
    """A model of the SmolLM2 family, from its files as transformers has them."""
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    _add_hyperparameters(writer, config)
    _add_vocabulary(writer, config, tokenizer)
    writer.add_chat_template(template)
    finish(writer, _for_llama_cpp(tensors, config))


def finish(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    for name, values in tensors:
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _convert_checkpoint(target: Path, size: str) -> None:
    config, tokenizer, settings = (
        json.loads(download(f"{name}.json", SIZES[size])) for name in ("config", "tokenizer", "tokenizer_config")
    )
    tensors = read_checkpoint(SIZES[size])
    write_llama(target, f"SmolLM2 {size} Instruct", config, tokenizer, settings["chat_template"], tensors)


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_license("apache-2.0")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for key, setting in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():
        writer.add_uint32(f"llama.{key}", config[setting])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])


def _add_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    by_id |= added
    types = [gguf.TokenType.CONTROL if number in added else gguf.TokenType.NORMAL for number in range(len(by_id))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(types)
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)


def _for_llama_cpp(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # transformers rotates row i of a head with row i + head_size / 2; llama.cpp wants each such pair adjacent.
    paired = np.arange(head_size).reshape(2, -1).T.ravel()
    for name, stored in tensors:
        values = stored
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, head_size, values.shape[1])[:, paired].reshape(values.shape)
        yield f"{names[name.removesuffix('.weight')]}.weight", values.astype("f2" if values.ndim == 2 else "f4")


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file_type", nargs="?", default="Q8_0")
    parser.add_argument("copy", nargs="?")
    parser.add_argument("--size", choices=SIZES, default="135M")
    arguments = parser.parse_args()
    path = sample_gguf(arguments.file_type, arguments.size)
    print(shutil.copyfile(path, arguments.copy) if arguments.copy else path)


if __name__ == "__main__":
    _main()
