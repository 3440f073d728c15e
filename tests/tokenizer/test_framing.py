"""Padding, truncation and pairs, as the embedding and rerank pipelines ask for them."""

import json

import openvino as ov
import openvino_genai
import pytest

from gguf2ir.folder.config import token_ids
from gguf2ir.tokenizer.check import unpadded
from tests.tokenizer.vocabularies import BOS, EOS, SEP, bpe, unigram, wordpiece

QUERY, DOCUMENTS = "the dog", ["a lazy fox, 12", "", "see </s> or [SEP] <think> {query}"]


@pytest.mark.parametrize(("task", "mask"), [("text-generation", [0, 0, 1]), ("embedding", [1, 0, 0])])
def test_the_side_of_the_padding_follows_the_task(task, mask, oracle, export):
    exported = export(oracle(bpe()), task=task)
    assert exported.genai.encode(["<s>", "<s><s><s>"]).attention_mask.data[0].tolist() == mask
    assert (exported.folder / "generation_config.json").exists() == (task == "text-generation")


def test_truncation_keeps_the_frame_and_happens_only_on_request(oracle, export):
    exported, text = export(oracle(wordpiece()), task="embedding", context_length=8), "a b " * 20
    (whole,) = exported.llama.encode([text], True)
    assert exported.encode([text]) == [whole]
    assert exported.encode([text], truncation=True) == [[*whole[:7], SEP]]
    assert exported.encode([text], truncation=True, max_length=5) == [[*whole[:4], SEP]]
    assert exported.genai.encode(["a"], max_length=6, pad_to_max_length=True).input_ids.shape == [1, 6]


def test_genai_before_2026_4_finds_a_constant_limit_that_cuts_no_prompt(oracle, export):
    model = ov.Core().read_model(export(oracle(bpe()), context_length=8).folder / "openvino_tokenizer.xml")
    (truncate,) = (node for node in model.get_ops() if node.get_type_name() == "Truncate")
    assert truncate.input_value(3).get_node().data > 2**30


@pytest.mark.parametrize(
    ("vocabulary", "flags", "between", "end"),
    [
        (wordpiece, {"add_eos_token": True, "add_sep_token": False}, [SEP], [SEP]),  # As BERT is converted.
        (wordpiece, {}, [SEP], []),
        (unigram, {"add_bos_token": True, "add_sep_token": True, "seperator_token_id": EOS}, [EOS, EOS], [EOS]),
    ],
)
def test_a_pair_is_joined_as_by_the_server_of_llama_cpp(vocabulary, flags, between, end, oracle, export):
    exported = export(oracle(vocabulary(), **flags), task="rerank")
    query, *documents = exported.llama.encode([QUERY, *DOCUMENTS], parse_control=False)
    expected = [[BOS, *query, *between, *document, *end] for document in documents]
    pairs = openvino_genai.Tokenizer(exported.folder, add_second_input=True)
    assert exported.notices == []
    assert unpadded(pairs.encode([QUERY], DOCUMENTS)) == expected
    assert exported.encode_with_transformers([QUERY], text_pair=DOCUMENTS[:1]) == expected[:1]

    long_query, short_documents = "a b " * 30, ["c"] * 50
    assert unpadded(pairs.encode([long_query], short_documents)) == unpadded(pairs.encode([long_query], ["c"])) * 50
    assert exported.encode([QUERY]) == [query]  # Model Server frames the parts itself.
    (cut,) = unpadded(pairs.encode([QUERY], ["a b " * 99], truncation=True))
    assert (len(cut), cut[: len(query) + 2], cut[len(cut) - len(end) :]) == (64, [BOS, *query, between[0]], end)


def test_a_rerank_template_is_filled_in(oracle, export):
    template = "<s>Q: {query}\nD: {document}<|im_end|>{query}?"
    exported = export(oracle(bpe(), **{"tokenizer.chat_template.rerank": template}), task="rerank")
    prompts = [f"<s>Q: {QUERY}\nD: {document}<|im_end|>{QUERY}?" for document in DOCUMENTS]
    pairs = openvino_genai.Tokenizer(exported.folder, add_second_input=True)
    assert exported.notices == []
    assert unpadded(pairs.encode([QUERY], DOCUMENTS)) == exported.llama.encode(prompts)
    assert exported.encode(prompts) == exported.llama.encode(prompts)


@pytest.mark.parametrize("limit", [{}, {"max_length": 33}])
def test_a_long_document_is_cut_and_the_end_of_the_template_is_not(limit, oracle, export):
    template = "<s>Q: {query}\nD: {document}<|im_end|>yes or no?"
    exported = export(oracle(bpe(), **{"tokenizer.chat_template.rerank": template}), task="rerank")
    documents, size = ["a fox", "a b " * 99], limit.get("max_length", 64)
    *prompts, ending = [*(template.format(query=QUERY, document=x) for x in documents), "<|im_end|>yes or no?"]
    short, long, end = exported.llama.encode([*prompts, ending])
    pairs = openvino_genai.Tokenizer(exported.folder, add_second_input=True)
    with pytest.raises(RuntimeError, match="no room for a document"):
        pairs.encode([QUERY * 40], documents, truncation=True, **limit)
    assert unpadded(pairs.encode([QUERY], documents, truncation=True, **limit)) == [
        short,
        long[: size - len(end)] + end,
    ]


def as_model_server_joins(exported, query, document):
    """The server asks for no special tokens when it loads the tokenizer, where GenAI ignores that."""
    tokenizer = openvino_genai.Tokenizer(exported.folder, add_special_tokens=False)
    if json.loads((exported.folder / "tokenizer_config.json").read_bytes()).get("add_bos_token") is False:
        return unpadded(tokenizer.encode([query + document]))
    ids, (first, second) = token_ids(exported.report), unpadded(tokenizer.encode([query, document]))
    return [[ids["bos_token_id"], *first, ids["eos_token_id"], ids["sep_token_id"], *second, ids["eos_token_id"]]]


@pytest.mark.parametrize(
    ("vocabulary", "flags", "verdict"),
    [
        (unigram, {"add_bos_token": True, "add_sep_token": True, "seperator_token_id": EOS}, "same"),
        (wordpiece, {"add_eos_token": True, "add_sep_token": True}, "same"),
        (wordpiece, {"add_eos_token": True, "add_sep_token": False}, "different"),
    ],
)
def test_the_record_says_whether_model_server_joins_a_pair_alike(vocabulary, flags, verdict, oracle, export):
    exported = export(oracle(vocabulary(), **flags), task="rerank")
    pair = unpadded(openvino_genai.Tokenizer(exported.folder, add_second_input=True).encode([QUERY], DOCUMENTS[:1]))
    assert exported.report["served_pairs"] == verdict
    assert (as_model_server_joins(exported, QUERY, DOCUMENTS[0]) == pair) is (verdict == "same")


def test_model_server_adds_nothing_to_a_template_that_the_client_has_filled_in(oracle, export):
    exported = export(oracle(bpe(), **{"tokenizer.chat_template.rerank": "<s>{query}: {document}"}), task="rerank")
    assert as_model_server_joins(exported, "<s>the dog: ", "a fox") == exported.llama.encode(["<s>the dog: a fox"])
    assert exported.encode_with_transformers(["<s>a fox"]) == exported.llama.encode(["<s>a fox"])
