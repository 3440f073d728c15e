"""openai-community/gpt2 (MIT) as a GGUF: a second model with trained weights, and of another design than the sample."""

import json
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from examples.sample_model import kept, quantize

_REPOSITORY = "openai-community/gpt2"


def gpt2_gguf(file_type: str) -> Path:
    """Made on first use, and kept beside the samples."""
    if file_type == "F16":
        return kept("gpt2-F16.gguf", _convert_checkpoint)
    return kept(f"gpt2-{file_type}.gguf", lambda target: quantize(gpt2_gguf("F16"), target, file_type))


def _convert_checkpoint(target: Path) -> None:
    config, tokenizer = (
        json.loads(Path(hf_hub_download(_REPOSITORY, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(target, "gpt2")
    writer.add_name("GPT-2")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])

    ids, end = tokenizer["model"]["vocab"], config["eos_token_id"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType["CONTROL" if number == end else "NORMAL"] for number in range(len(ids))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, values in sorted(load_file(hf_hub_download(_REPOSITORY, "model.safetensors")).items()):
        if values.ndim > 2:  # the causal mask
            continue
        stem, _, suffix = name.rpartition(".")
        stored = values.T if stem.startswith("h.") else values  # The layers' matrices are [in, out].
        is_half = values.ndim == 2 and stem != "wpe"
        writer.add_tensor(f"{names[f'transformer.{stem}']}.{suffix}", stored.astype("f2" if is_half else "f4", "C"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
