"""Put a model into a folder laid out as Ollama's store."""

import hashlib
import json

from tests.support.gguf_bytes import write_files

MANIFEST_LIST = "application/vnd.ollama.manifest.list.v2+json"


def add_blob(store, content):
    """`content` is bytes, or a value for JSON. Returns the digest."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(data).hexdigest()
    write_files(store, {f"blobs/sha256-{digest}": data})
    return f"sha256:{digest}"


def manifest_of(store, config=None, **layers):
    entries = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": add_blob(store, content)}
        for kind, content in layers.items()
    ]
    return {"schemaVersion": 2, "config": {"digest": add_blob(store, config or {})}, "layers": entries}


def add_manifest(store, place, manifest, folder="manifests"):
    """`place` is host/namespace/model/tag. Returns the manifest's path."""
    return write_files(store, {f"{folder}/{place}": json.dumps(manifest).encode()}) / folder / place


def add_ollama_model(store, place, **layers):
    return add_manifest(store, place, manifest_of(store, **layers))
