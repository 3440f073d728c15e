"""`--max-size`: the parts with the least loss whose folder has no more than so many bytes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import openvino as ov

from gguf2ir.calibrate import remote
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.folder.manifest import write_json
from gguf2ir.parts.plan import Parts
from gguf2ir.progress import Reporter
from gguf2ir.weights import mixing

_LOSSES = "losses.json"
_SMALL_FILES = 20_000  # config.json, and what the manifest and the model card say of any model
_PLACEHOLDER_BYTES = 128  # its offset and size in the XML, and its alignment in the .bin file


def within_size(parts: Parts, max_size: int, reporter: Reporter) -> tuple[Parts, int]:
    """And the most that their folder can take, unless a matrix turns out to need f32 scales."""
    reporter.progress("Measuring the folder")
    base = parts.language.store.profile
    variants = {bits: parts.for_profile(mixing.uniform_profile(base, bits) if bits else base) for bits in (None, 4, 8)}
    options = mixing.options_by_kind({bits: each.facts()["tensors"] for bits, each in variants.items()})
    other_bytes = parts.weight_bytes() - sum(choices[0].size for choices in options.values()) + _card_bytes(parts)
    copies = 1 + sum(part.follows_tokenizer for part in parts)  # at the most
    other_bytes += copies * _bytes_written(partial(parts.tokenizer.write, reporter=Reporter()))
    other_bytes += max(map(_graph_bytes, variants.values()))

    smallest = other_bytes + sum(min(option.size for option in choices) for choices in options.values())
    if smallest > max_size:
        raise OptionError(
            f"This model does not fit in {max_size / 1e6:g}MB with the profile {base.name}; "
            f"the smallest size that can be met is --max-size {math.ceil(smallest / 1e4) / 100:g}MB."
        )
    chosen = {kind: min(choices, key=lambda each: (each.noise, each.size)) for kind, choices in options.items()}
    if other_bytes + sum(option.size for option in chosen.values()) > max_size:
        chosen = mixing.least_loss(options, _losses(variants[4], reporter), max_size - other_bytes)
    bits = {kind: option.bits for kind, option in chosen.items()}
    fitted = parts.for_profile(mixing.mixed_profile(base, bits, f"{base.name}-mixed"))
    return fitted, other_bytes + sum(option.size for option in chosen.values())


def _losses(int4: Parts, reporter: Reporter) -> dict[str, float]:
    groups = defaultdict(list)
    for store in (store for part in int4 for store in part.mixable()):
        for job in store.jobs():
            groups[mixing.kind_of(job.matrix.tensor, job.roles)].append(job)
    keeping, contents = int4.language.translation.keeping, [s.contents() for part in int4 for s in part.mixable()]
    place = keeping.place("sensitivity", reporter, contents) if keeping else None
    losses: dict[str, float] = {}
    if place:
        with suppress(FileNotFoundError, ValueError):  # A write was cut short.
            losses = json.loads((place / _LOSSES).read_bytes())
    missing = {kind: jobs for kind, jobs in groups.items() if kind not in losses}
    try:
        for kind, loss in remote.run(int4.language.setup, reporter, remote.measure_losses, missing) if missing else ():
            losses[kind] = loss
            if place:
                write_json(place / _LOSSES, losses)
    except UnsupportedModelError as error:  # Its advice is about --quality, which would not help here.
        advice = "leave out --max-size, and choose a profile that fits"
        raise UnsupportedModelError(error.cause.rstrip("."), advice) from error
    return losses


def _card_bytes(parts: Parts) -> int:
    """The most that the model card takes from the source: its tags, languages, licence and base models."""
    metadata = parts.language.store.model.metadata
    general = [metadata[key] for key in metadata if key.startswith("general.")]
    return len(json.dumps(general, default=str))


def _graph_bytes(parts: Parts) -> int:
    """All that grows with the number of layers, other than the weights."""
    models = [model for part in parts for model in part.models()]
    graphs = sum(_bytes_written(partial(_serialize, model)) for model in models)
    placeholders = sum(len(model.get_parameters()) for model in models)
    return graphs + len(json.dumps(parts.facts(), indent=2)) + _PLACEHOLDER_BYTES * placeholders + _SMALL_FILES


def _serialize(model: ov.Model, folder: Path) -> None:
    ov.serialize(model, folder / "graph.xml", folder / "graph.bin")


def _bytes_written(write: Callable[[Path], object]) -> int:
    with TemporaryDirectory(prefix="gguf2ir-") as folder:
        write(Path(folder))
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
