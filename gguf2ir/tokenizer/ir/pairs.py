"""The two inputs of a reranker's tokenizer.

GenAI can add a second input itself, but its graph overruns a buffer when one long query meets many short documents.
Here each row gets its own copy of the query.
"""

import numpy as np
import openvino as ov
import openvino.opset15 as op

from gguf2ir.tokenizer.ir.ops import Strings, byte_strings, counting, integers, joined, length, replaced, take


def pair_parts(parts: list[str], queries: ov.Node, documents: ov.Node) -> Strings:
    """`parts` once for each row, with "{query}" and "{document}" filled in.

    A lone query serves all documents. With no documents, which is how GenAI encodes single texts, a row is its query.
    """
    query_count, document_count = length(queries.output(0)), length(documents.output(0))
    given = Strings(*op.string_tensor_unpack(op.concat([queries, documents], 0)).outputs())
    table = joined(byte_strings(part.encode() for part in (*parts, "")), given)
    nothing, first_query = integers(len(parts)), integers(len(parts) + 1)

    row = op.unsqueeze(counting(op.maximum(query_count, document_count)), integers(1))
    query = op.add(op.minimum(row, op.subtract(query_count, integers(1))), first_query)
    document = op.add(op.minimum(row, op.subtract(document_count, integers(1))), op.add(first_query, query_count))
    is_query, is_document = (np.array([[part == name for part in parts]]) for name in ("{query}", "{document}"))
    paired = op.select(is_query, query, op.select(is_document, document, integers(np.arange(len(parts))[None])))
    alone = op.select(np.arange(len(parts))[None] == 0, query, nothing)
    chosen = op.reshape(op.select(op.equal(document_count, integers(0)), alone, paired), integers([-1]), False)

    # Replacing nothing copies the parts, one after another.
    return replaced(Strings(take(table.begins, chosen), take(table.ends, chosen), table.data), "(?!)", " ")
