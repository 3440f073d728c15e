"""Other kinds of folder, and what a cache must not change."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import openvino as ov
import openvino_genai as genai
import pytest
from PIL import Image
from scipy.special import expit

import gguf2ir
from gguf2ir.generation.jobs import image_tag
from tests.ecosystem.pooled import llama_embeddings, llama_scores
from tests.lower.harness import EXACT
from tests.server.harness import HELLO, running
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model
from tests.vision.pairs import write_pair

TEXTS = ["a bad cafe", "had a big beach", "cab"]
STATEFUL = {"ATTENTION_BACKEND": "SDPA"}
BRIEFLY = {"temperature": 0, "max_tokens": 8}


def test_embeddings_are_llama_cpps(tmp_path):
    source = write_tiny_encoder(tmp_path / "m.gguf", EMBEDDERS["bert"])
    expected = llama_embeddings(source, TEXTS, EMBEDDERS["bert"].pooling)
    with running(gguf2ir.export(source, tmp_path / "out", verify=False).output, EXACT) as server:
        embed = server.openai.embeddings.create
        for encoding in ({}, {"encoding_format": "float"}):
            vectors = [each.embedding for each in embed(model="any", input=TEXTS, **encoding).data]
            np.testing.assert_allclose(vectors, expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-3)
        for fields, cause in (
            ({"input": "a " * 9000}, "too long"),
            ({"input": [[1]]}, "no token ids"),
            ({"dimensions": 3}, "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                embed(**{"model": "any", "input": "a"} | fields)
        with pytest.raises(openai.BadRequestError, match="is for /v1/embeddings"):
            server.chat()


def test_ranks_are_llama_cpps(tmp_path):
    source = write_tiny_encoder(tmp_path / "m.gguf", RERANKERS["xlm-roberta-reranker"])
    expected = expit(llama_scores(source, "face", TEXTS))
    with running(gguf2ir.export(source, tmp_path / "out", verify=False).output, EXACT) as server:
        asked = {"query": "face", "documents": TEXTS, "top_n": 2, "return_documents": True}
        results = server.http.post("/v1/rerank", json=asked).json()["results"]
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in np.argsort(-expected)[:2]]
    np.testing.assert_allclose([each["relevance_score"] for each in results], np.sort(expected)[:0:-1], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "properties"),
    [("llama", {}, {}), ("gemma3", {}, STATEFUL), ("qwen35", {}, {}), ("lfm2", {"paged_attention": True}, {})],
)
def test_a_history_that_is_resent_edited_or_repeated_gets_the_answer_of_an_empty_cache(
    tmp_path, kind, options, properties
):
    folder = gguf2ir.export(
        write_tiny_model(tmp_path / "m.gguf", kind), tmp_path / "out", verify=False, **options
    ).output
    alone = genai.LLMPipeline(folder, "CPU", **EXACT, **STATEFUL)
    first = [{"role": "user", "content": "x y " * 30}]
    with running(folder, EXACT | properties) as server:
        second = [*first, {"role": "assistant", "content": server.says(first, **BRIEFLY)}, *HELLO]
        edited = [*first, {"role": "assistant", "content": "No"}, *HELLO]
        for history in (second, edited, edited, first, HELLO):
            prompt = alone.get_tokenizer().apply_chat_template(history, True)
            ids = alone.get_tokenizer().encode(prompt, add_special_tokens=False).input_ids
            expected = alone.get_tokenizer().decode(alone.generate(ids, max_new_tokens=8).tokens[0])
            assert server.says(history, **BRIEFLY) == expected


def alike_to_genai(pair):
    """Two images that differ everywhere but in the bytes by which GenAI knows an image of this size."""
    first, second = (np.array(Image.fromarray(pair.image(number)).resize((192, 192))) for number in (0, 1))
    second.reshape(-1, 64)[:, :8], second.reshape(-1)[-8:] = first.reshape(-1, 64)[:, :8], first.reshape(-1)[-8:]
    return [first, second]


def as_part(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


@pytest.mark.parametrize(("family", "properties"), [("gemma3", {}), ("qwen3-vl", {}), ("gemma3", STATEFUL)])
def test_images_reach_the_model_in_their_places(tmp_path, family, properties):
    pair = write_pair(tmp_path, family)
    folder = pair.export(verify=False).output
    alone, large = genai.VLMPipeline(folder, "CPU", **EXACT, **STATEFUL), alike_to_genai(pair)
    images = large if family == "gemma3" else [pair.image(0), pair.image(1)]
    cases = [images, images[::-1], images[:1], []]
    expected = [
        alone.generate(
            "Look" + "".join(map(image_tag, range(len(case)))), images=list(map(ov.Tensor, case)), max_new_tokens=8
        )
        for case in cases
    ]
    with running(folder, EXACT | properties) as server, ThreadPoolExecutor(4) as pool:

        def ask(case, text="Look", **fields):
            content = [{"type": "text", "text": text}, *map(as_part, case)]
            return server.chat([{"role": "user", "content": content}], **BRIEFLY | fields)

        with pytest.raises(openai.BadRequestError, match="holds a tag"):
            ask(images, image_tag(0))
        with pytest.raises(openai.BadRequestError, match="too long"):
            ask(images, "x" * server.generator.recipe.max_total)
        if family == "qwen3-vl":  # Its images take more tokens the larger they are.
            with pytest.raises(openai.BadRequestError, match="too long: with its images"):
                ask(large)
        for answer, result in zip(pool.map(ask, cases), expected, strict=True):
            assert answer.choices[0].message.content == result.texts[0]
            assert answer.usage.prompt_tokens == result.perf_metrics.get_num_input_tokens()
