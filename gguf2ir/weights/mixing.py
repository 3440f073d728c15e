"""Mix int4 and int8 for the least loss within a size.

The NPU compiles a repeated layer once, so the choice is made for a kind of matrix in all layers together.
"""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gguf2ir.results import TensorRecord
from gguf2ir.weights.profile import Profile, Role, Rule
from gguf2ir.weights.quirks import Quirk

_EXPERTS = "experts"  # one kind, as the plugins fuse a block of experts only if its matrices have one layout
_USUAL_GROUP, _NPU_GROUP = 32, 128


@dataclass(frozen=True)
class Option:
    """One way to store a kind of matrix."""

    bits: int | None  # None: as the profile has it
    size: int
    noise: float  # proportional to the squared rounding error, which each further bit quarters


def kind_of(tensor: str, roles: Collection[str]) -> str:
    """A pattern such as `blk.*.attn_v.weight`."""
    return _EXPERTS if Role.expert in roles else re.sub(r"\.\d+\.", ".*.", glob.escape(tensor))


def mixed_profile(base: Profile, bits: Mapping[str, int | None], name: str) -> Profile:
    """`base`, with so many bits for each kind. The kind `*` is all that are not experts."""
    rules = []
    for kind, count in sorted(bits.items(), key=lambda item: item[0] != _EXPERTS):
        if count is None:
            continue
        rule = _rule_for(base, f"int{count}")
        rules.append(replace(rule, roles=(Role.expert,)) if kind == _EXPERTS else replace(rule, names=(kind,)))
    description = f"{base.name}, with int4 and int8 chosen by measured sensitivity"
    mixed = len(rules) + base.mixed_rules
    return Profile(name, base.device, description, (*rules, *base.rules), base.runtime_options, mixed_rules=mixed)


def uniform_profile(base: Profile, bits: int) -> Profile:
    return mixed_profile(base, {_EXPERTS: bits, "*": bits}, base.name)


def options_by_kind(plans: Mapping[int | None, Iterable[TensorRecord]]) -> dict[str, list[Option]]:
    """From what becomes of the tensors under the profile itself, and under its uniform variants."""
    options = defaultdict(list)
    for bits, records in plans.items():
        kinds = defaultdict(list)
        for record in records:
            if Role.encoder not in record["roles"]:
                kinds[kind_of(record["made_of"][0]["tensor"], record["roles"])].append(record)
        for kind, members in kinds.items():
            options[kind].append(Option(bits, sum(each["bytes"] for each in members), sum(map(_noise, members))))
    return dict(options)


def least_loss(options: Mapping[str, Sequence[Option]], losses: Mapping[str, float], room: int) -> dict[str, Option]:
    """The best choice within `room` bytes, which the smallest must fit. `losses` were measured with 4 bits."""
    frontier: list[tuple[int, float, dict[str, Option]]] = [(0, 0.0, {})]
    for kind, choices in options.items():
        measured_at = next(option.noise for option in choices if option.bits == 4)
        weight = losses[kind] / measured_at if measured_at and losses.get(kind, 0) > 0 else 1e-12
        grown = [
            (size + option.size, loss + weight * option.noise, chosen | {kind: option})
            for size, loss, chosen in frontier
            for option in choices
            if size + option.size <= room
        ]
        frontier = []
        for entry in sorted(grown, key=lambda entry: entry[:2]):
            if not frontier or entry[1] < frontier[-1][1]:
                frontier.append(entry)
    return frontier[-1][2]


def _noise(record: TensorRecord) -> float:
    weights = math.prod(record["shape"])
    return 0 if record["exact"] else weights * 4.0 ** (-8 * record["bytes"] / weights)


def _rule_for(base: Profile, format_name: str) -> Rule:
    """The profile's own layout for that format, which suits its device, and without selectors."""
    rules = [rule for rule in base.rules if rule.format == format_name and Role.encoder not in rule.roles]
    general = [rule for rule in rules if not (rule.types or rule.roles or rule.names or rule.main_types)]
    if general or rules:
        rule = general[0] if general else rules[-1]
        return Rule(format_name, rule.group_size, rule.symmetric)
    if format_name == "int8":
        return Rule(format_name)
    return Rule(format_name, _NPU_GROUP if Quirk.NPU_UNPACKS_INT4_BY_64.holds_for(base.device) else _USUAL_GROUP)
