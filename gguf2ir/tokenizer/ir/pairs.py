"""The part of a reranker's tokenizer that joins each document to its query."""

from collections.abc import Callable

import numpy as np
import openvino as ov
import openvino.opset15 as op

from gguf2ir.tokenizer.ir.ops import (
    Encoder,
    Rows,
    Strings,
    byte_strings,
    counting,
    integers,
    joined,
    length,
    replaced,
    take,
)

NO_ROOM = "The query and the rerank template leave no room for a document; shorten the query, or raise max_length"
_QUERY, _DOCUMENT = "{query}", "{document}"


def query_and_document(inputs: list[ov.Node], encoder: Encoder) -> list[Rows]:
    begins, ends, ids = encoder(_parts([_QUERY, _DOCUMENT], *inputs))
    return [Rows(_every(begins, side, 2), _every(ends, side, 2), ids) for side in (0, 1)]


def filled_template(
    template: list[str], inputs: list[ov.Node], encoder: Encoder, truncated: Callable[[Rows, Rows], list[Rows]]
) -> list[Rows]:
    """Each row up to the end of its document, and the rest. Only the document is cut: the score is read at the end.

    The text is encoded whole, as in llama.cpp. What surrounds the document is encoded again only to count its tokens.
    """
    count = len(template)
    document = count - 1 - template[::-1].index(_DOCUMENT)
    starts, stops, data = _parts(template, *inputs)
    spans = [(0, count - 1), (0, document - 1), (document + 1, count - 1)]
    firsts = _interleaved([_every(starts, first, count) for first, _ in spans])
    lasts = _interleaved([_every(stops, last, count) for _, last in spans])
    begins, ends, ids = encoder(_in_a_row(Strings(firsts, lasts, data)))

    whole, opening, closing = (_every(op.subtract(ends, begins).output(0), at, 3) for at in range(3))
    begin = _every(begins, 0, 3)
    # Truncate writes to its inputs, so the two that hold the place of the cut are computed apart.
    body_end = op.add(begin, op.maximum(op.subtract(whole, closing), integers(0))).output(0)
    end = _every(ends, 0, 3)
    rest_begin = op.subtract(end, op.minimum(closing, whole)).output(0)
    body, rest = truncated(Rows(begin, body_end, ids), Rows(rest_begin, end, ids))

    body_size, rest_size = (op.subtract(rows.ends, rows.begins) for rows in (body, rest))
    is_cut = op.less(op.add(body_size, rest_size), whole)
    is_ruined = op.logical_and(is_cut, op.logical_or(op.less_equal(body_size, opening), op.less(rest_size, closing)))
    is_pair = op.minimum(length(inputs[1].output(0)), integers(1))
    fails = op.multiply(op.reduce_max(op.convert(is_ruined, "i32"), integers(0)), is_pair)
    return [body._replace(begins=op.add(body.begins, _zero_unless(fails)).output(0)), rest]


def _zero_unless(fails: ov.Node) -> ov.Node:
    """OpenVINO has no op that raises an error, but it names a node whose inputs differ in length."""
    zeros = op.multiply(counting(op.add(fails, integers(2))), integers([1, 0]), name=NO_ROOM)
    return op.reduce_sum(zeros, integers(0))


def _every(vector: ov.Output, first: int, step: int) -> ov.Output:
    return take(op.reshape(vector, integers([-1, step]), False), integers(first), axis=1)


def _interleaved(vectors: list[ov.Output]) -> ov.Output:
    columns = op.concat([op.unsqueeze(vector, integers(1)) for vector in vectors], 1)
    return op.reshape(columns, integers([-1]), False).output(0)


def _parts(parts: list[str], queries: ov.Node, documents: ov.Node) -> Strings:
    """`parts` once for each row, with "{query}" and "{document}" filled in.

    A lone query serves all documents. With no documents, which is how GenAI encodes single texts, a row is its query.
    GenAI could add the second input itself, but its graph overruns a buffer on a long query with many short documents.
    """
    query_count, document_count = length(queries.output(0)), length(documents.output(0))
    given = Strings(*op.string_tensor_unpack(op.concat([queries, documents], 0)).outputs())
    table = joined(byte_strings(part.encode() for part in (*parts, "")), given)
    nothing, first_query = integers(len(parts)), integers(len(parts) + 1)

    row = op.unsqueeze(counting(op.maximum(query_count, document_count)), integers(1))
    query = op.add(op.minimum(row, op.subtract(query_count, integers(1))), first_query)
    document = op.add(op.minimum(row, op.subtract(document_count, integers(1))), op.add(first_query, query_count))
    is_query, is_document = (np.array([[part == name for part in parts]]) for name in (_QUERY, _DOCUMENT))
    paired = op.select(is_query, query, op.select(is_document, document, integers(np.arange(len(parts))[None])))
    alone = op.select(np.arange(len(parts))[None] == 0, query, nothing)
    chosen = op.reshape(op.select(op.equal(document_count, integers(0)), alone, paired), integers([-1]), False)
    return _in_a_row(Strings(take(table.begins, chosen), take(table.ends, chosen), table.data))


def _in_a_row(texts: Strings) -> Strings:
    """Replacing nothing copies the texts, one after another."""
    return replaced(texts, "(?!)", " ")
