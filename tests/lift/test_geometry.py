import pytest

from gguf2ir.lift.geometry import Geometry, Strided, UntranslatableError, fit_geometry, map_view

COUNTS = (7, 11, 13)


def fit(sizes):
    return fit_geometry(COUNTS, tuple(map(sizes, COUNTS)))


def test_the_token_axis_is_the_one_that_follows_the_count():
    assert fit(lambda n: (7, 11, n, 1)) == Geometry((1, 1, 11, 7), token_axis=1)
    assert fit(lambda n: (7, 11, 1, 1)) == Geometry((1, 1, 11, 7))


def test_an_axis_may_hold_several_rows_a_token_and_a_state():
    assert fit(lambda n: (8, 4 * n + 3, 1, 1)) == Geometry((1, 1, 4, 8), token_axis=2, extra=3)


@pytest.mark.parametrize("sizes", [lambda n: (n, n, 1, 1), lambda n: (n * n, 1, 1, 1), lambda n: (n // 4, 1, 1, 1)])
def test_sizes_that_mix_tokens_are_refused(sizes):
    with pytest.raises(UntranslatableError, match="mixes tokens"):
        fit(sizes)


def view_of_rows(strided, root_extra=0):
    """A view [tokens, 2] of a tensor [tokens, 6]."""
    root = Geometry((1, 1, 1, 6), token_axis=2, extra=root_extra)
    return map_view(COUNTS, tuple(map(strided, COUNTS)), Geometry((1, 1, 1, 2), token_axis=2), root, True)


def test_a_view_is_an_index_into_each_tokens_own_values():
    index, delay = view_of_rows(lambda n: Strided((0, 0, 6, 2), offset=1))
    assert (index.tolist(), delay) == ([1, 3], 0)


def test_a_view_that_starts_in_the_history_is_a_delay():
    index, delay = view_of_rows(lambda n: Strided((0, 0, 6, 1), offset=6), root_extra=3)
    assert (index.tolist(), delay) == ([0, 1], 2)


@pytest.mark.parametrize(
    "strided",
    [lambda n: Strided((0, 0, 2, 1), 0), lambda n: Strided((0, 0, 6, 6), 0), lambda n: Strided((0, 0, 6, 1), 6)],
    ids=["another stride", "two tokens", "the next token"],
)
def test_a_view_that_reads_other_tokens_is_refused(strided):
    with pytest.raises(UntranslatableError):
        view_of_rows(strided)
