"""`--max-size`: the conversion with the least loss whose folder has no more than so many bytes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import openvino as ov

from gguf2ir.calibrate import remote
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.pipeline.conversion import Conversion
from gguf2ir.progress import Reporter
from gguf2ir.weights import mixing

_SMALL_FILES = 20_000  # config.json, and what the manifest and the model card say of any model
_PLACEHOLDER_BYTES = 128  # its offset and size in the XML, and its alignment in the .bin file


def within_size(
    conversion: Conversion, max_size: int, write_tokenizer: Callable[[Path], object], reporter: Reporter
) -> tuple[Conversion, int]:
    """And the most that its folder can take, unless a matrix turns out to need f32 scales."""
    reporter.progress("Measuring the folder")
    base = conversion.store.profile
    variants = {None: conversion} | {
        bits: conversion.for_profile(mixing.uniform_profile(base, bits)) for bits in (4, 8)
    }
    options = mixing.options_by_kind({bits: each.records(each.store.plan()) for bits, each in variants.items()})
    own_bytes = sum(choices[0].size for choices in options.values())
    other_bytes = conversion.weight_bytes - own_bytes + _bytes_written(write_tokenizer) + _card_bytes(conversion)
    other_bytes += max(_graph_bytes(conversion.for_profile(base)), _graph_bytes(variants[4]), _graph_bytes(variants[8]))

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
    fitted = conversion.for_profile(mixing.mixed_profile(base, bits, f"{base.name}-mixed"))
    return fitted, other_bytes + sum(option.size for option in chosen.values())


def _losses(int4: Conversion, reporter: Reporter) -> dict[str, float]:
    groups = defaultdict(list)
    for store in (int4.store, *(store for store, _ in (int4.vision.tables.values() if int4.vision else ()))):
        for job in store.jobs():
            groups[mixing.kind_of(job.matrix.tensor, job.roles)].append(job)
    try:
        return dict(remote.run(int4.setup(), reporter, remote.measure_losses, dict(groups)))
    except UnsupportedModelError as error:  # Its advice is about --quality, which would not help here.
        cause = str(error).partition("; ")[0].rstrip(".")
        raise UnsupportedModelError(f"{cause}; leave out --max-size, and choose a profile that fits.") from error


def _card_bytes(conversion: Conversion) -> int:
    """The most that the model card takes from the source: its tags, languages, licence and base models."""
    metadata = conversion.store.model.metadata
    general = [metadata[key] for key in metadata if key.startswith("general.")]
    return len(json.dumps(general, default=str))


def _graph_bytes(conversion: Conversion) -> int:
    """All that grows with the number of layers, other than the weights."""
    graph = _bytes_written(lambda folder: ov.serialize(conversion.model, folder / "graph.xml", folder / "graph.bin"))
    records = conversion.records(conversion.store.plan())
    listed = json.dumps({"tensors": records, "divisors": conversion.activation_divisors}, indent=2)
    return graph + len(listed) + _PLACEHOLDER_BYTES * len(conversion.store.placeholders) + _SMALL_FILES


def _bytes_written(write: Callable[[Path], object]) -> int:
    with TemporaryDirectory(prefix="gguf2ir-") as folder:
        write(Path(folder))
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
