import numpy as np
import pytest

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.lower.rules.movement import Window, find_window


def embedded(*shape):
    return build.apply(ops.Lookup(ops.Rows("embedding")), build.token_ids(), shape=shape)


def test_a_chain_of_views_is_one_node():
    x = embedded(24)
    turned = build.rearrange(build.reshape(x, (4, 6)), build.places((4, 6)).T)
    column = build.rearrange(turned, build.places((6, 4))[2])
    assert column.inputs == (x,)
    assert column.op.index.tolist() == [2, 8, 14, 20]


def test_views_that_undo_each_other_leave_nothing():
    x = embedded(4, 6)
    assert build.rearrange(build.rearrange(x, build.places((4, 6)).T), build.places((6, 4)).T) is x


def test_the_head_of_a_full_sort_is_a_top_k():
    ranking = build.apply(ops.TopK(), embedded(64), integer=True)
    best = build.rearrange(ranking, np.arange(4))
    assert (best.op, best.shape) == (ops.TopK(), (4,))


def test_a_view_of_one_part_of_a_concatenation_reads_that_part():
    first, second = embedded(2, 3), embedded(2, 5)
    both = build.concat([first, second], 1)
    assert build.rearrange(both, build.places((2, 8))[:, 3:]) is second
    assert build.rearrange(both, build.places((2, 8))[:, 2:]).inputs == (both,)


def test_scales_merge():
    x = embedded(3)
    assert build.affine(build.affine(x, 2, 1), 3, 4).op == ops.Affine(6, 7)
    assert build.affine(build.affine(x, 2), 0.5) is x


def test_a_window_is_a_slice_a_transposition_and_a_repetition():
    index = build.places((4, 6))[1:3, 2:5].T.repeat(2, axis=1)
    assert find_window(index, 24) == Window((4, 6), (range(1, 3), range(2, 5)), (1, 0), (3, 2, 1), (1, 1, 2))


@pytest.mark.parametrize("index", [[3, 2, 1], [0, 1, 3], [0, 1, 1, 2], [3, 4, 5, 7, 8, 9]])
def test_other_tables_are_no_window(index):
    assert find_window(np.array(index), 12) is None


def test_the_text_form_has_a_line_for_each_node_and_no_control_characters():
    logits = build.apply(ops.Linear(ops.Rows("head\x1b[2J")), build.affine(embedded(8), 0.5), shape=(100,))
    logits.name = "result"
    assert str(Graph({"logits": logits}, "text-generation")).splitlines()[1:] == [
        "%0: int[*] = Input(name=input_ids)",
        "%1: f32[*, 8] = Lookup(%0, matrix=embedding)",
        "%2: f32[*, 8] = Affine(%1, scale=0.5)",
        r"%3: f32[*, 100] = Linear(%2, matrix='head\x1b[2J')  # result",
        "logits = %3",
    ]
