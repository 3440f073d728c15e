"""Put a model into a folder laid out as Ollama's store."""

import hashlib
import json

from tests.support.gguf_bytes import write_files


def add_ollama_model(store, place, **layers):
    """`place` is host/namespace/model/tag. A layer is bytes, or a value for JSON. Returns the manifest's path."""
    entries = []
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        write_files(store, {f"blobs/sha256-{digest}": data})
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    write_files(store, {f"manifests/{place}": json.dumps({"schemaVersion": 2, "layers": entries}).encode()})
    return store / "manifests" / place
