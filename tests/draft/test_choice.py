"""Which drafts are found, and which are refused."""

import numpy as np
import pytest

import gguf2ir
from gguf2ir.draft import choice
from gguf2ir.source import open_gguf, resolve
from tests.draft.heads import PROPOSED, write_head, write_model
from tests.support.command import refuse
from tests.support.tiny_architectures import VOCABULARY, WIDTH
from tests.support.tiny_models import _noise, write_tiny_model

MTP = {"blk.2.nextn.enorm.weight": (WIDTH,)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


def test_a_head_beside_the_model_is_found_or_else_noticed(tmp_path):
    path, head = write_model(tmp_path / "model.gguf"), write_head(tmp_path / "eagle3-model.gguf")
    with resolve(path) as source:
        assert choice.find_draft(source, "auto") == head
    result = gguf2ir.export(path, tmp_path / "out", verify=False)
    assert result.notices == [
        "The draft head eagle3-model.gguf was left out. For speculative decoding, pass --draft auto."
    ]
    assert result.draft is None
    assert not (result.output / "draft").exists()


def test_an_mtp_head_is_noticed_in_the_model(tmp_path):
    with resolve(write_tiny_model(tmp_path / "model.gguf", tensors=MTP)) as source:
        [notice] = choice.left_out_notices(source)
        assert "MTP head was left out" in notice
        assert choice.find_draft(source, "auto") == source.paths[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"special": ["<other>"]}, "another model, as its token 284 is '<other>'"),
        ({"settings": {"target_hidden_size": 512}}, "another model, as it reads states of width 512"),
        ({"layers": [2, 8, 13]}, r"another model, as it reads the layers \[2, 8, 13\], and the model has 4"),
        ({"tensors": {"token_embd.weight": _noise("other", (VOCABULARY, WIDTH), 0)}}, "embeddings are not the model's"),
        ({"layers": [1, 2]}, "does not name three target layers"),
        ({"settings": {"norm_before_fc": True}}, "norm_before_fc"),
        ({"settings": {"embedding_length": 128}}, "needs others"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(model, tmp_path, options, cause):
    with (
        open_gguf(model) as source,
        open_gguf(write_head(tmp_path / "head.gguf", **options)) as head,
        pytest.raises(gguf2ir.Gguf2irError, match=cause),
    ):
        choice.target_layers(head, source)


def test_a_head_may_carry_the_models_embeddings(model, tmp_path):
    table = _noise("token_embd.weight", (VOCABULARY, WIDTH), 0).astype(np.float16)
    with (
        open_gguf(model) as source,
        open_gguf(write_head(tmp_path / "h", tensors={"token_embd.weight": table})) as head,
    ):
        assert choice.target_layers(head, source) == [1, 2, 3]


def test_the_command_refuses_a_draft_that_cannot_serve_and_leaves_nothing(model, tmp_path):
    def refusal(draft, source=model):
        sentence = refuse("export", source, tmp_path / "out", "--draft", draft)
        assert not (tmp_path / "out").exists()
        return sentence

    assert "There is no draft head" in refusal("auto")
    assert "--draft" in refusal(tmp_path / "missing.gguf")
    assert "for another model" in refusal(write_tiny_model(tmp_path / "other.gguf", special=["<other>"]))
    assert "recurrent layers" in refusal(model, source=write_tiny_model(tmp_path / "lfm2.gguf", "lfm2"))
    assert "does not run on PagedAttention" in refusal(write_tiny_model(tmp_path / "gemma2.gguf", "gemma2"))
    assert "d2t" in refusal(write_head(tmp_path / "head.gguf", tensors={"d2t": PROPOSED.astype(np.int64) + 5}))
