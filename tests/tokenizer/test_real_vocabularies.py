"""llama.cpp's own test vocabularies, where a copy lies beside the checkout."""

from pathlib import Path

import pytest

from tests.tokenizer.harness import Oracle, mismatches
from tests.tokenizer.random_text import random_texts

FILES = sorted((Path(__file__).parents[3] / "shared" / "vocab").glob("*.gguf"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_ids_and_text_equal_llama_cpp(path, llama_process, export):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    exported = export(Oracle(llama_process, path))
    assert exported.notices == []
    assert mismatches(texts, exported.encode(texts, add_special_tokens=False), expected) == []
    assert mismatches(texts, exported.encode_with_transformers(texts, add_special_tokens=False), expected) == []

    decoded = [exported.genai.decode(row) if row else "" for row in expected]
    assert decoded == exported.llama.decode(expected)
    assert ["".join(exported.stream(row)) for row in expected] == decoded

    texts = [text.replace("▁", "") for text in random_texts(300)]
    assert mismatches(texts, exported.encode(texts), exported.llama.encode(texts, True)) == []
