"""Small models with a published one's width, for what the NPU pipeline does only from a certain width on."""

from unittest import mock

from benchmarks import published


def write_two_wide_tables(path):
    """As Gemma 4 E4B and Gemma 3n have them: of 2,048 columns or more, for tokens and for layers."""
    model = published.MODELS["gemma4-e2b"]
    sizes = {"embedding_length": 2048, "feed_forward_length": 256, "attention.head_count": 2}
    small = model | {"metadata": model["metadata"] | sizes, "vocabulary": 512}
    with mock.patch.dict(published.MODELS, small=small):
        return published.write("small", path, layers=10)
