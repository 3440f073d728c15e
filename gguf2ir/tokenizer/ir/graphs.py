"""Whole tokenizer models, in the shapes into which OpenVINO GenAI splices its options."""

import json
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as op
import openvino_tokenizers

from gguf2ir.tokenizer.framing import Framing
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
from gguf2ir.tokenizer.vocabulary import HIDDEN, Vocabulary

_UNLIMITED = 2**31 - 65  # The largest that survives the CPU plugin's trip through f32.
_TEXT = -1  # Stands for a text among the ids of GenAI's description of a pair.


def tokenizer_model(vocabulary: Vocabulary, recipe: Recipe, framing: Framing) -> ov.Model:
    if framing.pair_template is None:
        inputs = [text_input("string_input")]
        texts = Strings(*op.string_tensor_unpack(inputs[0]).outputs())
    else:
        inputs = [text_input("string_input_1"), text_input("string_input_2")]
        texts = _fill_in(framing.pair_template, *inputs)
    specials = [token for token in vocabulary.special_tokens if framing.parses_control or not token.hidden]
    rows = encode(texts, vocabulary, recipe, specials)

    truncates = op.read_value(op.constant(np.array(False)), "truncation", ov.Type.boolean, ov.PartialShape([]))
    room = min(framing.max_length or _UNLIMITED, _UNLIMITED) - len(framing.before) - len(framing.after)
    limit = op.select(truncates, integers(room), integers(_UNLIMITED))
    rows = Rows(*extension("Truncate", *rows, limit, blob("right"), blob("longest_first")))

    single = [*framing.before, _TEXT, *framing.after]
    segments = [rows if token == _TEXT else (integers(0), integers(1), integers([token])) for token in single]
    flat = [value for segment in segments for value in segment]
    rows = Rows(*extension("CombineSegments", *flat, integers([0] * len(single)))[:3])

    width = op.reduce_max(op.subtract(rows.ends, rows.begins), integers(0))
    options = {"pad_right": framing.pad_right, "pad_max_length": False}
    ids, mask = extension("RaggedToDense", *rows, width, integers(vocabulary.pad), **options)
    outputs = [named(op.convert(ids, "i64"), "input_ids"), named(op.convert(mask, "i64"), "attention_mask")]
    model = ov.Model(outputs, inputs, "tokenizer")
    model.add_sinks([op.assign(truncates, "truncation")])
    if framing.pair_template is None:
        pair = [*framing.before, _TEXT, *framing.between, _TEXT, *framing.after_pair]
        forms = {"single": {"ids": single}, "pair": {"ids": pair, "type_ids": [0] * len(pair)}}
        model.set_rt_info(json.dumps(forms), "processed_post_processor_template")
    return model


def _fill_in(parts: list[str], queries: ov.Node, documents: ov.Node) -> Strings:
    """The template with each pair put in. A lone query serves all documents; with no documents, it stands alone."""
    query_count, document_count = length(queries.output(0)), length(documents.output(0))
    given = Strings(*op.string_tensor_unpack(op.concat([queries, documents], 0)).outputs())
    table = joined(byte_strings(part.encode() for part in (*parts, "")), given)

    row = op.unsqueeze(counting(op.maximum(query_count, document_count)), integers(1))
    query = op.add(op.minimum(row, op.subtract(query_count, integers(1))), integers(len(parts) + 1))
    document = op.add(op.minimum(row, op.subtract(document_count, integers(1))), integers(len(parts) + 1))
    is_query, is_document = (np.array([[part == name for part in parts]]) for name in ("{query}", "{document}"))
    filled = op.select(is_document, op.add(document, query_count), integers(np.arange(len(parts))[None]))
    filled = op.select(op.equal(document_count, integers(0)), integers(len(parts)), filled)
    chosen = op.reshape(op.select(is_query, query, filled), integers([-1]), False)

    copied = replaced(Strings(take(table.begins, chosen), take(table.ends, chosen), table.data), "(?!)", " ")
    begins, ends = (op.reshape(bounds, integers([-1, len(parts)]), False) for bounds in copied[:2])
    return Strings(take(begins, integers(0), axis=1), take(ends, integers(len(parts) - 1), axis=1), copied.data)


def detokenizer_model(vocabulary: Vocabulary, recipe: Recipe) -> ov.Model:
    ids = op.parameter([-1, -1], ov.Type.i64, "input_ids")
    hidden = integers(vocabulary.having(HIDDEN) or [-1])
    skipped = op.slice(hidden, integers([0]), integers([2**31 - 1]), integers([1]))
    pieces = byte_strings(vocabulary.pieces(recipe.byte_level))
    *bounds, data = extension("VocabDecoder", op.convert(ids, "i32"), *pieces, skipped)
    # GenAI's streamer holds text back while it ends in U+FFFD, so a character split over tokens arrives whole.
    texts = Strings(*extension("UTF8Validate", *extension("FuzeRagged", *bounds), data, replace_mode=True))
    if recipe.strips_first_space:
        texts = replaced(texts, r"\A ", "")
    return ov.Model([named(op.string_tensor_pack(*texts), "string_output")], [ids], "detokenizer")


def save_models(tokenizer: ov.Model, detokenizer: ov.Model, folder: Path, vocabulary: Vocabulary) -> None:
    facts = {"openvino_tokenizers_version": openvino_tokenizers.__version__, **vocabulary.role_ids}
    for name, model in (("tokenizer", tokenizer), ("detokenizer", detokenizer)):
        for key, value in facts.items():  # GenAI prefers these to what any other file says.
            if value is not None:
                model.set_rt_info(value, key)
        # OpenVINO's own names count all the nodes of the process, and the same input should give the same bytes.
        for number, node in enumerate(model.get_ordered_ops()):
            node.friendly_name = f"{node.get_type_name()}_{number}"
        for number, port in enumerate(model.inputs):
            if port.get_any_name().startswith("Parameter_"):
                port.set_names({f"input_{number}"})
        ov.save_model(model, folder / f"openvino_{name}.xml", compress_to_fp16=False)
