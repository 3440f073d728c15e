"""What becomes of each matrix, for the manifest, the summary and `inspect`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import cast

from gguf2ir.results import TensorRecord
from gguf2ir.source import GgufModel
from gguf2ir.weights.blocks import FORMATS
from gguf2ir.weights.layout import Shift, suits_npu
from gguf2ir.weights.profile import Profile, Role
from gguf2ir.weights.stored import Stored

# Intel advises one scale a row on the NPU above 4 to 5 billion parameters.
_NPU_GROUPS_UP_TO = 4.5e9


@dataclass(frozen=True)
class Origin:
    tensor: str
    rows: str | None  # None: all, in their order


@dataclass(frozen=True)
class TensorPlan:
    name: str
    made_of: tuple[Origin, ...]  # If there are two, their rows take turns.
    source_type: str
    shape: tuple[int, ...]
    roles: tuple[str, ...]
    layout: str
    bits: int  # of an integer code; 16 for floats
    group: int  # the weights that share a scale; 0 for a whole row
    has_offsets: bool
    bytes: int
    exact: bool
    fallback: str  # why the layout is not the profile's first choice; empty if it is


@dataclass(frozen=True)
class Plan:
    tensors: tuple[TensorPlan, ...]
    weights: int
    total_bytes: int
    bits_per_weight: float
    exact: bool
    suits_npu: bool  # the NPU pipeline can load every layout
    notices: tuple[str, ...]

    def records(self) -> list[TensorRecord]:
        """As JSON would give them back."""
        entries = map(asdict, self.tensors)
        lists = [{key: list(x) if isinstance(x, tuple) else x for key, x in entry.items()} for entry in entries]
        return cast(list[TensorRecord], lists)


def make_plan(matrices: Sequence[Stored], profile: Profile, model: GgufModel, differs_from_base: bool) -> Plan:
    tensors = tuple(map(_tensor_plan, matrices))
    weights, total = _weights(matrices), sum(tensor.bytes for tensor in tensors)
    notices = _fallback_notices(tensors)
    if profile.device == "NPU":
        notices += _npu_advice(matrices, model)
    base, is_encoder = profile.base, any(Role.encoder in stored.roles for stored in matrices)
    if (
        base
        and not (differs_from_base or is_encoder)
        and (base.device, base.runtime_options) == (profile.device, profile.runtime_options)
    ):
        notices.append(f"The profile {profile.name} changes nothing for this file: {base.name} gives the same model.")
    if any(s.rows.deltas and s.choice.layout.bits == 16 and s.rows.info.type_name in FORMATS for s in matrices):
        notices.append(
            "Matrices with a merged adapter no longer fit their quantized type, and are stored as f16. "
            "The cpu-fast profile gives a smaller and faster model."
        )
    exact = all(tensor.exact for tensor in tensors)
    for_npu = all(suits_npu(s.choice.layout, s.rows.columns, len(s.shape) == 3) for s in matrices)
    return Plan(tensors, weights, total, 8 * total / max(weights, 1), exact, for_npu, tuple(notices))


def _tensor_plan(stored: Stored) -> TensorPlan:
    layout, columns = stored.choice.layout, stored.rows.columns
    return TensorPlan(
        name=stored.name,
        made_of=tuple(Origin(each.tensor, describe_rows(each.rows) if each.rows else None) for each in stored.matrices),
        source_type=stored.rows.info.type_name,
        shape=stored.shape,
        roles=tuple(sorted(role.value for role in stored.roles)),
        layout=layout.describe(columns),
        bits=layout.bits if layout.element[0] in "iu" else 16,
        group=0 if layout.group == columns else layout.group,
        has_offsets=layout.shift is Shift.offsets,
        bytes=stored.nbytes,
        exact=stored.choice.exact,
        fallback=stored.choice.fallback,
    )


def _weights(matrices: Iterable[Stored]) -> int:
    return sum(stored.rows.count * stored.rows.columns for stored in matrices)


def _npu_advice(matrices: Sequence[Stored], model: GgufModel) -> Iterator[str]:
    narrow = [stored for stored in matrices if stored.choice.layout.bits == 4]
    if _weights(matrices) > _NPU_GROUPS_UP_TO and any(s.choice.layout.group < s.rows.columns for s in narrow):
        yield (
            f"This model has {_weights(matrices) / 1e9:.1f} billion parameters. Above 4 to 5 billion, Intel advises "
            "one scale a row on the NPU: try --profile npu-cw."
        )
    rounded = narrow or [stored for stored in matrices if stored.choice.layout.group]
    twice = [s for s in rounded if not s.choice.exact and 8 * s.rows.info.nbytes <= 5 * math.prod(s.rows.info.shape)]
    # Models are published in MXFP4, and their other files then hold the same values.
    if 2 * _weights(s for s in twice if s.rows.type_name == "MXFP4") > _weights(rounded):
        if narrow:
            yield (
                "The source is in MXFP4, and int4 changes those weights by a tenth or more. "
                "--profile npu-int8 keeps them within 1%, at twice the size."
            )
    elif 2 * _weights(twice) > _weights(rounded):
        better = [PurePath(each.origin) for each in model.companions("Q8_0")]
        # A local file is named without its folder, as notices go into the manifest.
        named = "".join(f": take {each.name if each.is_absolute() else each.as_posix()}" for each in better[:1])
        yield (
            "The source has 4 bits a weight or fewer, and the NPU's layout rounds it a second time. "
            f"A Q8_0 file of this model gives a better model of the same size{named}."
        )


def _fallback_notices(tensors: Sequence[TensorPlan]) -> list[str]:
    names = defaultdict(list)
    for tensor in tensors:
        if tensor.fallback:
            names[tensor.layout, tensor.fallback].append(tensor.name)
    return [
        f"{first}{f' and {len(others)} more are' if others else ' is'} stored as {layout}: {reason}."
        for (layout, reason), (first, *others) in names.items()
    ]


@lru_cache  # Most layers have the same order.
def describe_rows(order: tuple[int, ...]) -> str:
    """As text for the manifest: "0:63:2 1:64:2" is the even rows below 64, and then the odd ones."""
    ranges, start = [], 0
    while start < len(order):
        end = start + 1
        step = (order[end] - order[start] if end < len(order) else 1) or 1
        while end < len(order) and order[end] - order[end - 1] == step:
            end += 1
        ranges.append(f"{order[start]}:{order[end - 1] + (1 if step > 0 else -1)}:{step}")
        start = end
    return " ".join(ranges)


def parse_rows(text: str) -> list[range]:
    return [range(*map(int, each.split(":", 2))) for each in text.split()]
