"""A Hugging Face tokenizer in place of the GGUF's own. Only this module uses transformers, which is slow to import."""

import json
import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino_tokenizers import convert_tokenizer
from openvino_tokenizers.tokenizer_pipeline import TokenizerPipeline

from gguf2ir import late
from gguf2ir.errors import OptionError
from gguf2ir.llama.vocabulary import TokenRoles
from gguf2ir.source import find_files
from gguf2ir.tokenizer.huggingface import CONFIG_NAME, JSON_NAME
from gguf2ir.tokenizer.ir.graphs import detokenizer_model, save_models, tokenizer_model
from gguf2ir.tokenizer.ir.ops import Rows, Strings, but_last, joined, strings
from gguf2ir.tokenizer.recipe import wordpiece_spelling
from gguf2ir.tokenizer.vocabulary import BYTE_TOKENS, SPACE_MARK, Attribute, Framing, Kind, Vocabulary

_ADVICE = "give the tokenizer of the model that this GGUF was made from"
_FILES = (
    *(JSON_NAME, CONFIG_NAME, "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)


class SuppliedTokenizer:
    def __init__(self, name: str) -> None:
        logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())
        self._name = name
        with tempfile.TemporaryDirectory(prefix="gguf2ir-") as scratch:
            for path in find_files(name, _FILES, "--tokenizer"):
                Path(scratch, path.name).write_bytes(path.read_bytes() if path.suffix == ".model" else _plain(path))
            # AutoTokenizer would put its own splitting in the place of tokenizer.json's.
            loader: Any = (
                late.transformers.PreTrainedTokenizerFast
                if Path(scratch, JSON_NAME).exists()
                else late.transformers.AutoTokenizer
            )
            try:
                self._tokenizer: Any = loader.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
            except Exception as error:  # transformers lets through whatever its parsers raise.
                raise OptionError(
                    f"Cannot load a tokenizer from {name} ({_first_line(error).replace(scratch, name)})",
                    "give a folder or a Hub repository that has tokenizer.json",
                ) from error

    def matched(self, own: Vocabulary) -> Vocabulary:
        """The vocabulary to go by: the GGUF's, if it has one. Each id must mean the same in both."""
        theirs = {number: text for text, number in self._tokenizer.get_vocab().items()}
        size = len(own.roles.attributes)
        added = self._tokenizer.added_tokens_decoder
        if beyond := [number for number in theirs if number >= size > 0 and number not in added]:
            raise OptionError(f"{self._name} has {max(beyond) + 1:,} tokens and the model {size:,}; {_ADVICE}.")
        if not own.tokens:
            return self._vocabulary(own, [theirs.get(number, "") for number in range(size or max(theirs) + 1)])

        spellings = wordpiece_spelling(own) if own.kind is Kind.WORDPIECE else own.tokens
        in_use = own.having(Attribute.NORMAL | Attribute.BYTE | Attribute.CONTROL)
        for number in sorted({*in_use, *(number for number in theirs if number < size)}):
            text = theirs.get(number)
            # llama.cpp's converter writes the spaces in an added token plainly.
            if text is None or {text, text.replace(SPACE_MARK, " ")}.isdisjoint(
                (own.tokens[number], spellings[number])
            ):
                found = "missing" if text is None else repr(text)
                raise OptionError(
                    f"The vocabulary of {self._name} does not match the model's: token {number} is {found} there and "
                    f"{own.tokens[number]!r} in the GGUF; {_ADVICE}."
                )
        return own

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    def framed(self, framing: Framing) -> Framing:
        """With the tokens that this tokenizer puts around a text, for a GGUF that names none."""
        if framing.takes_pairs:
            return framing
        encoding = self._tokenizer.backend_tokenizer.encode("a")
        first, stop = encoding.special_tokens_mask.index(0), -encoding.special_tokens_mask[::-1].index(0)
        return replace(framing, before=encoding.ids[:first], after=encoding.ids[stop:] if stop else [])

    def write(self, folder: Path, vocabulary: Vocabulary, framing: Framing, pieces: list[bytes]) -> None:
        """`pieces` is what llama.cpp decodes each token to, if the GGUF has a vocabulary."""
        tokenizer = self._tokenizer
        tokenizer.pad_token_id = vocabulary.pad
        tokenizer.chat_template = None  # In the IR, it would override the GGUF's.
        try:
            tokenizer.backend_tokenizer.save(str(folder / JSON_NAME))
            # The converter would join patterns that must cut one after another into a single alternation.
            with mock.patch.object(TokenizerPipeline, "merge_regex_split_steps"):
                converted, decoder = convert_tokenizer(
                    tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False
                )
        except Exception as error:  # It has no error type of its own.
            raise OptionError(f"openvino-tokenizers cannot convert {self._name} ({_first_line(error)}).") from error
        _hide_unreachable(converted, json.loads(tokenizer.backend_tokenizer.to_str()))
        encoder = tokenizer_model(partial(_rewired, converted), framing, vocabulary.pad)
        save_models(encoder, detokenizer_model(vocabulary, pieces) if pieces else decoder, folder, vocabulary)

    def _vocabulary(self, own: Vocabulary, tokens: list[str]) -> Vocabulary:
        """This tokenizer as llama.cpp would describe it."""
        tokenizer = self._tokenizer
        attributes = np.full(len(tokens), Attribute.NORMAL.value)
        for number, token in tokenizer.added_tokens_decoder.items():
            attributes[number : number + 1] = Attribute.CONTROL if token.special else Attribute.USER_DEFINED
        bos, eos, frame = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.encode("")
        roles = TokenRoles(
            attributes,
            end_of_generation=() if eos is None else (eos,),
            bos=bos,
            eos=eos,
            sep=tokenizer.sep_token_id,
            pad=tokenizer.pad_token_id,
            add_bos=frame[:1] == [bos],
            add_eos=frame[-1:] == [eos],
            add_sep=False,
        )
        return Vocabulary({**own.metadata, "tokenizer.ggml.tokens": tokens}, roles)


def _plain(path: Path) -> bytes:
    """Without the byte order mark and the line ends of Windows."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix == ".json":
            json.loads(text)  # transformers would not say which file is broken.
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text", "save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not JSON ({_first_line(error)})", "mend it, or download it again") from error
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}", "check its permissions") from error
    return text.encode()


def _hide_unreachable(converted: ov.Model, description: dict[str, Any]) -> None:
    """OpenVINO's BPE starts from the longest tokens that no merge makes, where BPE starts from characters."""
    model = description["model"]
    if model["type"] != "BPE" or model.get("ignore_merges") or model.get("end_of_word_suffix"):
        return
    kept = {*map("".join, model["merges"]), *BYTE_TOKENS, model["unk_token"]}
    kept |= {token["content"] for token in description["added_tokens"]}
    hidden = [token for text, token in model["vocab"].items() if len(text) > 1 and text not in kept]
    (node,) = (node for node in converted.get_ops() if node.get_type_name() == "BPETokenizer")
    begins, ends = node.input_value(5), node.input_value(6)
    is_hidden = np.isin(np.arange(ends.get_shape()[0]), hidden)
    node.input(6).replace_source_output(op.select(is_hidden, begins, ends).output(0))


def _rewired(converted: ov.Model, texts: Strings) -> Rows:
    """Only the converter's encoding is used. Its truncation crashes GenAI before 2026.4, and it has no pairs."""
    nodes = {node.get_type_name(): node for node in converted.get_ordered_ops()}
    # Several ops go wrong when all texts are empty, so a dummy text is added, and dropped at the end.
    for old, new in zip(nodes["StringTensorUnpack"].outputs(), joined(texts, strings(["a"])), strict=True):
        old.replace(new)
    begins, ends, ids = nodes["Truncate"].input_values()[:3]
    return Rows(but_last(begins), but_last(ends), ids)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(" .:")
