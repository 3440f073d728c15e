import codecs
import json
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from gguf2ir import SourceError, UnsupportedModelError
from gguf2ir.source import header, open_gguf
from tests.support.gguf_bytes import ARRAY, LLAMA, STRING, U32, Raw, gguf_bytes, string

RICH = gguf_bytes(
    LLAMA | {"tokens": ["a", "", "日本"], "scores": np.ones(3, np.float32), "flag": True, "general.alignment": 16},
    {"plain": np.ones((2, 3), np.float32), "packed": ((2, 32), 8, bytes(68))},
)


def opened(tmp_path, data):
    path = tmp_path / "model.gguf"
    path.write_bytes(data)
    return open_gguf(path)


def write_with_gguf_package(path, alignment=32, endianness=gguf.GGUFEndian.LITTLE):
    writer = gguf.GGUFWriter(path, "llama", endianess=endianness)
    writer.add_custom_alignment(alignment)
    for kind in ("uint8", "uint16", "uint32", "uint64"):
        getattr(writer, f"add_{kind}")(kind, int(np.iinfo(kind).max))
    for kind in ("int8", "int16", "int32", "int64"):
        getattr(writer, f"add_{kind}")(kind, int(np.iinfo(kind).min))
    writer.add_float32("float32", 0.25)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_array("strings", ["é", "", "模型"])
    writer.add_array("numbers", [3, -4])
    values = np.random.default_rng(0).standard_normal((2, 3, 32), np.float32)
    writer.add_tensor("odd", values[0, 0, :5].astype(np.float16))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("stack", gguf.quantize(values, q8_0), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("alignment", [1, 8, 32, 4096])
def test_reads_what_the_gguf_package_reads(tmp_path, alignment):
    path = write_with_gguf_package(tmp_path / "model.gguf", alignment)
    model, peer = open_gguf(path), gguf.GGUFReader(path)
    metadata = {key: np.asarray(value).tolist() for key, value in model.metadata.items()}
    assert metadata == {key: field.contents() for key, field in peer.fields.items() if not key.startswith("GGUF.")}
    assert [(t.name, t.type_name, t.shape, t.offset) for t in model.tensors.values()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset) for t in peer.tensors
    ]
    for tensor in peer.tensors:
        assert model.tensor_bytes(tensor.name).tobytes() == tensor.data.tobytes()
        assert not model.tensor_bytes(tensor.name).flags.writeable


def test_version_2_is_read(tmp_path):
    assert opened(tmp_path, gguf_bytes(version=2)).tensors["weight"].shape == (2, 3)


def test_tokens_that_are_not_utf8_keep_their_bytes(tmp_path):
    (token,) = opened(tmp_path, gguf_bytes({"tokens": [b"\xe6\x97"]})).metadata["tokens"]
    assert token.encode("utf-8", "surrogateescape") == b"\xe6\x97"


def test_metadata_and_arrays_outlive_closing(tmp_path):
    with opened(tmp_path, RICH) as model:
        plain = model.tensor_bytes("plain")
    assert model.metadata["tokens"] == ["a", "", "日本"]
    assert plain.view(np.float32).tolist() == [1] * 6


SAFETENSORS_HEADER = json.dumps({"__metadata__": {"format": "pt"}}).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>\n<html>", "saved web page"),
        (codecs.BOM_UTF8 + b"\r\n<html lang=en>", "saved web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (struct.pack("<Q", len(SAFETENSORS_HEADER)) + SAFETENSORS_HEADER, "safetensors"),
        (struct.pack("<II", 0x67676A74, 3), "old GGML"),
        (struct.pack("<II", 0x67676D6C, 32000), "old GGML"),
        (struct.pack("<II", 0x6767736E, 9), "prompt cache"),
        (b"MZqFpD='\n", "llamafile"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (bytes(4096), "unfinished download"),
        (b"\x1b[2Jhello", r"not a GGUF file \(it begins with b'\\x1b"),
        (gguf_bytes(version=1), "version 1"),
        (gguf_bytes(version=0), "version is 0"),
        (gguf_bytes({"general.alignment": 24}), "power of two"),
        (gguf_bytes({"general.alignment": 0}), "power of two"),
        (gguf_bytes({"aa": 1, "ab": 2}).replace(b"ab", b"aa"), "key 'aa' twice"),
        (gguf_bytes({}, {"ta": np.ones(1, "f4"), "tb": np.ones(1, "f4")}).replace(b"tb", b"ta"), "tensor 'ta' twice"),
        (gguf_bytes({"key": Raw(struct.pack("<I", 77))}), "unknown value type 77"),
        (gguf_bytes(tensors={"weight": ((2, 33), 8, bytes(68))}), "not whole Q8_0 blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, data, cause):
    with pytest.raises(SourceError, match=cause) as refusal:
        opened(tmp_path, data)
    assert "\n" not in str(refusal.value)


def test_big_endian_is_refused(tmp_path):
    with pytest.raises(SourceError, match="big-endian"):
        open_gguf(write_with_gguf_package(tmp_path / "model.gguf", endianness=gguf.GGUFEndian.BIG))


def test_a_newer_version_says_what_to_upgrade(tmp_path):
    with pytest.raises(UnsupportedModelError, match="upgrade gguf2ir"):
        opened(tmp_path, gguf_bytes(version=4))


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (31, "Q4_0_4_4, which llama.cpp no longer reads; take another"),
        (36, "I2_S in bitnet.cpp"),
        (4, "Ollama's first gpt-oss"),
        (70, "upgrade gguf2ir"),
        (144, "ik_llama.cpp"),
        (2**32 - 1, "fork"),
    ],
)
def test_only_a_tensor_type_that_may_be_new_is_met_with_an_upgrade(tmp_path, number, cause):
    with pytest.raises(UnsupportedModelError, match=cause) as refusal:
        opened(tmp_path, gguf_bytes(tensors={"w": ((256,), number, bytes(256))}))
    assert ("upgrade" in str(refusal.value)) == (number == 70)


def test_a_file_cut_at_any_byte_is_refused():
    last_tensor = header.parse_header(RICH, Path("model.gguf")).tensors["packed"]
    for length in range(1, last_tensor.offset + last_tensor.nbytes):
        with pytest.raises(SourceError, match="cut short"):
            header.parse_header(RICH[:length], Path("model.gguf"))


HUGE = 2**63
ABSURD = {
    "tensors": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "keys": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "key length": b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, HUGE),
    "string length": gguf_bytes({"key": Raw(struct.pack("<IQ", STRING, 2**30))}),
    "numbers": gguf_bytes({"key": Raw(struct.pack("<IIQ", ARRAY, U32, 2**27))}),
    "strings": gguf_bytes({"key": Raw(struct.pack("<IIQ", ARRAY, STRING, 2**26))}),
    "string in an array": gguf_bytes({"key": Raw(struct.pack("<IIQQ", ARRAY, STRING, 2, 2**64 - 1))}),
    "nesting": gguf_bytes({"key": Raw(struct.pack("<I", ARRAY) + struct.pack("<IQ", ARRAY, 1) * 5000)}),
    "rank": b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + string("w") + struct.pack("<I", 2**31),
    "name": gguf_bytes(tensors={"w" * 2000: np.ones(1, np.float32)}),
    "shape": gguf_bytes(tensors={"w": ((HUGE,) * 4, 0, b"")}),
    "empty shape": gguf_bytes(tensors={"w": ((0, HUGE), 0, b"")}),
}


@pytest.mark.parametrize("claim", ABSURD)
def test_absurd_claims_are_refused_without_allocating(tmp_path, claim):
    path = tmp_path / "model.gguf"
    path.write_bytes(ABSURD[claim] + bytes(2**22))
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match=r"damaged|cut short"):
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_strings_are_limited_over_all_arrays_together(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "MAX_ARRAY_STRINGS", 5)
    with pytest.raises(SourceError, match="limit"):
        opened(tmp_path, gguf_bytes({"first": ["a"] * 3, "second": ["a"] * 3}))
