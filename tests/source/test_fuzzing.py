"""Whatever a header or a manifest holds, it is read, or refused with one of gguf2ir's own errors."""

import copy
import json
import shutil
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gguf2ir import Gguf2irError
from gguf2ir.progress import Reporter
from gguf2ir.source import make_loadable, plain_projector, resolve
from tests.source.ollama_layouts import PROJECTORS, TEXT_MODELS
from tests.support.fuzzing import damaged, fuzzed
from tests.support.gguf_bytes import LLAMA, gguf_bytes, write_files
from tests.support.ollama_store import MANIFEST_LIST, add_blob, add_manifest, manifest_of

LAYOUTS = st.sampled_from([given for given, _ in (*TEXT_MODELS.values(), *PROJECTORS.values())])
VALUES = st.sampled_from(
    [0, 2**32 - 1, np.int32(-1), -1.5, float("nan"), True, "", "é", b"\xff", [], ["a"], [b"\xff"]]
    + [np.array(values, kind) for values in ([], [-1], [1, 2, 3, 4, 5]) for kind in (np.int32, np.float32, bool)]
)
TENSORS = st.sampled_from(
    [
        np.ones(shape, np.float32)
        for shape in [(0,), (1,), (0, 3), (9, 3), (3, 0), (2, 2, 2), (3, 2, 1, 1), (0, 2, 1, 1)]
    ]
    + [((3, 32), 8, bytes(102)), ((3, 4), 26, bytes(48))]
)


@st.composite
def with_odd_entries(draw, layout):
    """A sound container, in which some values and tensors are missing or of another type or shape."""
    metadata, tensors = layout.whole_metadata(), dict(layout.tensors)
    for entries, others in ((metadata, VALUES), (tensors, TENSORS)):
        for name in draw(st.lists(st.sampled_from(list(entries)), max_size=2, unique=True)):
            entries[name] = draw(st.none() | others)
    return gguf_bytes(
        *({name: item for name, item in part.items() if item is not None} for part in (metadata, tensors))
    )


@fuzzed
@given(LAYOUTS.flatmap(lambda layout: damaged(layout.to_bytes()) | with_odd_entries(layout)), st.booleans())
def test_a_damaged_header(tmp_path, data, preview):
    shutil.rmtree(tmp_path, ignore_errors=True)
    path = write_files(tmp_path, {"blob": data}) / "blob"
    with suppress(Gguf2irError):
        plain_projector(path, tmp_path, Reporter(), preview=preview)
    with (
        suppress(Gguf2irError),
        resolve(path) as source,
        make_loadable(source, tmp_path, Reporter(), preview=preview) as model,
    ):
        assert len(list(model.metadata.values())) == len(model.metadata)
        assert all(len(model.tensor_bytes(name)) == tensor.nbytes for name, tensor in model.tensors.items())


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.just(10**400)
    | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["digest", "layers"]), inner),
    max_leaves=3,
)


@st.composite
def with_odd_value(draw, document):
    """The JSON document with any other value in one place."""
    if not isinstance(document, dict | list) or not draw(st.integers(0, 5)):
        return draw(JSON)
    document = copy.copy(document)
    place = draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    document[place] = draw(with_odd_value(document[place]))
    return document


@fuzzed
@given(st.data(), st.sampled_from(["params", "config", "template", "manifest", "list"]))
def test_a_damaged_ollama_store(tmp_path, monkeypatch, data, victim):
    def perhaps_damaged(name, document):
        if name != victim:
            return document
        return data.draw(with_odd_value(document) | damaged(json.dumps(document).encode()))

    shutil.rmtree(tmp_path, ignore_errors=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest = manifest_of(
        tmp_path,
        model=gguf_bytes(LLAMA | {"llama.context_length": 2048}),
        params=perhaps_damaged("params", {"stop": ["end"], "temperature": 0.5, "top_k": 4, "num_ctx": 512}),
        config=perhaps_damaged("config", {"renderer": "qwen3.5"}),
        template=perhaps_damaged("template", "[INST] {{ .Prompt }} [/INST]"),
        system=b"Be brief.",
        projector=b"eyes",
    )
    entry = {"runner": "llamacpp", "digest": add_blob(tmp_path, perhaps_damaged("manifest", manifest))}
    listed = perhaps_damaged("list", {"mediaType": MANIFEST_LIST, "manifests": [entry]})
    path = add_manifest(tmp_path, "ollama.com/library/fuzzed/latest", {}, "manifests-v2")
    path.write_bytes(listed if isinstance(listed, bytes) else json.dumps(listed).encode())
    with suppress(Gguf2irError), resolve("ollama:fuzzed") as model:
        assert json.dumps(model.generation_overrides, allow_nan=False, ensure_ascii=False).encode()
        assert 0 < (model.default_context_length or 1) <= 2048
        assert all(each.fetch().is_relative_to(tmp_path) for each in model.companions("projector"))
