import pytest
from transformers import AutoConfig

from gguf2ir.folder.config import CONFIG_NAME, model_config
from gguf2ir.folder.manifest import write_json
from gguf2ir.source import open_gguf
from tests.support.gguf_bytes import gguf_bytes
from tests.support.tiny_architectures import ARCHITECTURES, EXPERTS, HEADS, WIDTH
from tests.support.tiny_models import VOCABULARY, write_tiny_model


def loaded(path):
    ids = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 2}
    write_json(path.with_name(CONFIG_NAME), model_config(open_gguf(path), "text-generation", 777) | ids)
    return AutoConfig.from_pretrained(path.parent).get_text_config()


def header_only(folder, architecture, sizes):
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": size for key, size in sizes.items()}
    (folder / "model.gguf").write_bytes(gguf_bytes(metadata))
    return folder / "model.gguf"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_transformers_reads_the_real_sizes(tmp_path, kind):
    config, architecture = loaded(write_tiny_model(tmp_path / "model.gguf", kind)), ARCHITECTURES[kind]
    assert (config.hidden_size, config.vocab_size, config.num_attention_heads) == (WIDTH, VOCABULARY, HEADS)
    assert (config.num_hidden_layers, config.max_position_embeddings) == (len(architecture.layers), 777)
    assert (config.bos_token_id, config.eos_token_id) == (None, 2)
    if "expert_count" in architecture.settings:
        assert config.num_experts == config.num_local_experts == config.n_routed_experts == EXPERTS


def test_the_sample_has_the_sizes_of_its_checkpoint(exported):
    ours, theirs = (AutoConfig.from_pretrained(each) for each in (exported(), "HuggingFaceTB/SmolLM2-135M-Instruct"))
    for name in ("model_type", "intermediate_size", "num_key_value_heads", "head_dim", "max_position_embeddings"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_a_reranker_avoids_the_type_for_which_genai_drops_the_document(tmp_path):
    model = open_gguf(header_only(tmp_path, "qwen3", {}))
    assert [model_config(model, task, 1)["model_type"] == "qwen3" for task in ("embedding", "rerank")] == [
        True,
        False,
    ]


def test_a_type_that_derives_its_head_size(tmp_path):
    sizes = {"embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": 1}
    config = loaded(header_only(tmp_path, "falcon", sizes))
    assert (config.head_dim, config.num_kv_heads) == (64, 1)


def test_a_type_that_checks_its_state_space(tmp_path):
    sizes = {"embedding_length": 256, "ssm.inner_size": 512, "ssm.time_step_rank": 8, "ssm.group_count": 1}
    config = loaded(header_only(tmp_path, "mamba2", sizes))
    assert (config.num_heads, config.head_dim, config.expand) == (8, 64, 2)
