"""The whole tokenizer and detokenizer, in the shapes into which OpenVINO GenAI splices its options."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as op
import openvino_tokenizers

from gguf2ir.tokenizer.ir.encoder import encode
from gguf2ir.tokenizer.ir.ops import (
    Rows,
    Strings,
    blob,
    byte_strings,
    counting,
    extension,
    integers,
    joined,
    length,
    named,
    replaced,
    take,
    text_input,
)
from gguf2ir.tokenizer.recipe import Recipe
from gguf2ir.tokenizer.vocabulary import HIDDEN, Framing, Vocabulary

_UNLIMITED = 2**31 - 65  # The largest i32 that survives the CPU plugin's conversion to f32 and back.


def tokenizer_model(vocabulary: Vocabulary, recipe: Recipe, framing: Framing) -> ov.Model:
    inputs = [text_input(name) for name in (("queries", "documents") if framing.takes_pairs else ("string_input",))]
    specials = [token for token in vocabulary.special_tokens if framing.parses_control or not token.hidden]
    texts = _rows_of_each_text(inputs, framing, lambda strings: encode(strings, vocabulary, recipe, specials))

    # GenAI turns this constant into its `max_length` option, and before 2026.4 it crashes on anything else.
    room = min(framing.cut_at or _UNLIMITED, _UNLIMITED) - len(framing.before + framing.between + framing.after)
    kept = extension("Truncate", *chain(*texts), integers(room), blob("right"), blob("longest_first"))

    # A reranker frames only pairs: OpenVINO Model Server encodes query and document apart, and frames them itself.
    framed = op.minimum(length(inputs[1].output(0)), integers(1)) if framing.takes_pairs else integers(1)
    segments = [*_fixed(framing.before, framed), *kept[:3]]
    if len(texts) == 2:
        segments += [*_fixed(framing.between, framed), *kept[3:]]
    segments += _fixed(framing.after, framed)
    rows = Rows(*extension("CombineSegments", *segments, integers([0] * (len(segments) // 3)))[:3])

    width = op.reduce_max(op.subtract(rows.ends, rows.begins), integers(0))
    options = {"pad_right": framing.pad_right, "pad_max_length": False}
    ids, mask = extension("RaggedToDense", *rows, width, integers(vocabulary.pad), **options)
    outputs = [named(op.convert(ids, "i64"), "input_ids"), named(op.convert(mask, "i64"), "attention_mask")]
    return ov.Model(outputs, inputs, "tokenizer")


def _rows_of_each_text(inputs: list[ov.Node], framing: Framing, encoder: Callable[[Strings], Rows]) -> list[Rows]:
    if not framing.takes_pairs:
        return [encoder(Strings(*op.string_tensor_unpack(inputs[0]).outputs()))]
    if framing.pair_template:
        begins, ends, data = _pair_parts(framing.pair_template, *inputs)
        count = len(framing.pair_template)
        return [encoder(Strings(_every(begins, 0, count), _every(ends, count - 1, count), data))]
    begins, ends, ids = encoder(_pair_parts(["{query}", "{document}"], *inputs))
    return [Rows(_every(begins, side, 2), _every(ends, side, 2), ids) for side in (0, 1)]


def _every(vector: ov.Output, first: int, step: int) -> ov.Output:
    return take(op.reshape(vector, integers([-1, step]), False), integers(first), axis=1)


def _fixed(tokens: list[int], count: ov.Output | ov.Node) -> list[ov.Output | ov.Node]:
    """The inputs of CombineSegments that put each token `count` times, 0 or 1, into every row."""
    return [value for token in tokens for value in (integers(0), count, integers([token]))]


def detokenizer_model(vocabulary: Vocabulary, pieces: list[bytes]) -> ov.Model:
    """A space that starts the text stays, as in llama.cpp's server: GenAI's streamer decodes each line on its own."""
    ids = op.parameter([-1, -1], ov.Type.i64, "input_ids")
    hidden = integers(vocabulary.having(HIDDEN) or [-1])
    skipped = op.slice(hidden, integers([0]), integers([2**31 - 1]), integers([1]))
    *bounds, data = extension("VocabDecoder", op.convert(ids, "i32"), *byte_strings(pieces), skipped)
    # GenAI's streamer holds text back while it ends in U+FFFD, so a character split over tokens arrives whole.
    texts = Strings(*extension("UTF8Validate", *extension("FuzeRagged", *bounds), data, replace_mode=True))
    return ov.Model([named(op.string_tensor_pack(*texts), "string_output")], [ids], "detokenizer")


def save_models(tokenizer: ov.Model, detokenizer: ov.Model, folder: Path, vocabulary: Vocabulary) -> None:
    facts = {"openvino_tokenizers_version": openvino_tokenizers.__version__, **vocabulary.role_ids}
    for name, model in (("tokenizer", tokenizer), ("detokenizer", detokenizer)):
        for key, value in facts.items():  # GenAI prefers these to what any other file says.
            model.set_rt_info(value, key)
        # OpenVINO's own names count all the nodes of the process, and the same input should give the same bytes.
        for number, node in enumerate(model.get_ordered_ops()):
            node.friendly_name = f"{node.get_type_name()}_{number}"
        for number, port in enumerate(model.inputs):
            if port.get_any_name().startswith("Parameter_"):
                port.set_names({f"input_{number}"})
        ov.save_model(model, folder / f"openvino_{name}.xml", compress_to_fp16=False)


def _pair_parts(parts: list[str], queries: ov.Node, documents: ov.Node) -> Strings:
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
    is_query, is_document = (np.array([[part == name for part in parts]]) for name in ("{query}", "{document}"))
    paired = op.select(is_query, query, op.select(is_document, document, integers(np.arange(len(parts))[None])))
    alone = op.select(np.arange(len(parts))[None] == 0, query, nothing)
    chosen = op.reshape(op.select(op.equal(document_count, integers(0)), alone, paired), integers([-1]), False)

    # Replacing nothing copies the parts, one after another.
    return replaced(Strings(take(table.begins, chosen), take(table.ends, chosen), table.data), "(?!)", " ")
