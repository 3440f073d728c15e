"""The whole tokenizer and detokenizer, in the shapes into which OpenVINO GenAI splices its options."""

from itertools import chain
from pathlib import Path

import openvino as ov
import openvino.opset15 as op
import openvino_tokenizers

from gguf2ir.tokenizer.ir.ops import (
    Encoder,
    Rows,
    Strings,
    blob,
    byte_strings,
    extension,
    integers,
    length,
    named,
    text_input,
)
from gguf2ir.tokenizer.ir.pairs import NO_ROOM, filled_template, query_and_document
from gguf2ir.tokenizer.vocabulary import HIDDEN, Framing, Vocabulary

_UNLIMITED = 2**31 - 65  # The largest i32 that survives the CPU plugin's conversion to f32 and back.


def tokenizer_model(encoder: Encoder, framing: Framing, pad: int) -> ov.Model:
    inputs = [text_input(name) for name in (("queries", "documents") if framing.takes_pairs else ("string_input",))]

    def truncated(*texts: Rows) -> list[Rows]:
        # GenAI turns this constant into its `max_length` option, and before 2026.4 it crashes on anything else.
        room = min(framing.cut_at or _UNLIMITED, _UNLIMITED) - len(framing.before + framing.between + framing.after)
        kept = extension("Truncate", *chain(*texts), integers(room), blob("right"), blob("longest_first"))
        return [Rows(*kept[at : at + 3]) for at in range(0, len(kept), 3)]

    if not framing.takes_pairs:
        texts = truncated(encoder(Strings(*op.string_tensor_unpack(inputs[0]).outputs())))
    elif framing.pair_template:
        texts = filled_template(framing.pair_template, inputs, encoder, truncated)
    else:
        texts = truncated(*query_and_document(inputs, encoder))

    # A reranker frames only pairs: OpenVINO Model Server encodes query and document apart, and frames them itself.
    framed = op.minimum(length(inputs[1].output(0)), integers(1)) if framing.takes_pairs else integers(1)
    segments = [*_fixed(framing.before, framed), *texts[0]]
    if len(texts) == 2:
        segments += [*_fixed(framing.between, framed), *texts[1]]
    segments += _fixed(framing.after, framed)
    rows = Rows(*extension("CombineSegments", *segments, integers([0] * (len(segments) // 3)))[:3])

    width = op.reduce_max(op.subtract(rows.ends, rows.begins), integers(0))
    options = {"pad_right": framing.pad_right, "pad_max_length": False}
    ids, mask = extension("RaggedToDense", *rows, width, integers(pad), **options)
    outputs = [named(op.convert(ids, "i64"), "input_ids"), named(op.convert(mask, "i64"), "attention_mask")]
    return ov.Model(outputs, inputs, "tokenizer")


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
            if node.friendly_name != NO_ROOM:
                node.friendly_name = f"{node.get_type_name()}_{number}"
        for number, port in enumerate(model.inputs):
            if port.get_any_name().startswith("Parameter_"):
                port.set_names({f"input_{number}"})
        ov.save_model(model, folder / f"openvino_{name}.xml", compress_to_fp16=False)
