"""Read and check profiles: the TOML files that say how each matrix is stored."""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

from gguf2ir.errors import OptionError, ProfileError
from gguf2ir.results import Task
from gguf2ir.system.arguments import user_path
from gguf2ir.system.installation import PROFILE_FOLDER, profile_names
from gguf2ir.weights.blocks import FORMATS

VERSION = 1
DEVICES = ("CPU", "GPU", "NPU")
FORMAT_NAMES = ("exact", "f32", "f16", "int8", "int4")
TYPE_NAMES = ("F32", "F16", "BF16", "F8_E4M3", *FORMATS)
GROUP_SIZES = (16, 32, 64, 128, 256, "row")
_SELECTORS = ("types", "roles", "names", "main_types")
RUNTIME_OPTIONS: dict[str, tuple[str | int, ...] | None] = {
    "KV_CACHE_PRECISION": ("f32", "f16", "bf16", "u8", "i8", "u4"),
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": (0, 16, 32, 64, 128, 256),
    "ACTIVATIONS_SCALE_FACTOR": None,  # any positive number
}


class Role(StrEnum):
    """What a matrix does in the model. Profiles select by it."""

    embedding = "embedding"
    head = "head"
    attention = "attention"
    feed_forward = "feed_forward"
    expert = "expert"
    router = "router"
    other = "other"
    encoder = "encoder"  # any matrix of the image encoder


@dataclass(frozen=True)
class Rule:
    """A format for the matrices that pass all its selectors. An empty selector passes everything.

    The image encoder is an exception: it bears rounding badly, so only a rule that names its role selects it.
    """

    format: str = "exact"
    group_size: int | None = None  # None: one scale a row
    symmetric: bool = True
    types: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    names: tuple[str, ...] = ()
    main_types: tuple[str, ...] = ()  # The layers have most of their weights in one of these.

    def selects(self, name: str, type_name: str, roles: Collection[Role], main_type: str | None) -> bool:
        return (
            (not self.types or type_name in self.types)
            and (not self.main_types or main_type in self.main_types)
            and (any(role in self.roles for role in roles) if self.roles else Role.encoder not in roles)
            and (not self.names or any(fnmatchcase(name, pattern) for pattern in self.names))
        )

    def as_table(self) -> dict[str, Any]:
        table = {key: list(map(str, items)) for key in _SELECTORS if (items := getattr(self, key))}
        layout = {"group_size": self.group_size or "row", "symmetric": self.symmetric}
        return {**table, "format": self.format, **(layout if self.format.startswith("int") else {})}


@dataclass(frozen=True)
class Profile:
    name: str
    device: str
    description: str
    rules: tuple[Rule, ...]
    runtime_options: Mapping[str, str]
    base: "Profile | None" = field(default=None, compare=False)  # the one that it extends
    mixed_rules: int = 0  # how many of the first rules --max-size chose for one model's tensors

    @property
    def unmixed(self) -> "Profile":
        """Without the choices of --max-size, which do not carry over to another model, such as a draft."""
        return replace(self, rules=self.rules[self.mixed_rules :], mixed_rules=0)

    @property
    def exact(self) -> bool:
        """Whether every matrix keeps the source's values."""
        return all(rule.format in ("exact", "f32") for rule in self.rules)

    def rule_for(self, name: str, type_name: str, roles: Collection[Role], main_type: str | None = None) -> Rule:
        return next((rule for rule in self.rules if rule.selects(name, type_name, roles, main_type)), Rule())

    def for_device(self, device: str) -> "Profile":
        """The same rules in an export for `device` ("GPU", "GPU.1"), which gets its own scaling and workarounds."""
        own = profile_for_device(device)
        if own.device == self.device:
            return self
        base = self.base and self.base.for_device(device)
        return replace(
            self, device=own.device, runtime_options={**own.runtime_options, **self.runtime_options}, base=base
        )

    def as_table(self) -> dict[str, Any]:
        """What a TOML file with this profile would hold. It extends none, so later releases read it the same."""
        options = {key: value if RUNTIME_OPTIONS[key] else float(value) for key, value in self.runtime_options.items()}
        header = {"version": VERSION, "description": self.description, "device": self.device}
        header |= {"mixed_rules": self.mixed_rules} if self.mixed_rules else {}
        return header | {"runtime_options": options, "rule": [rule.as_table() for rule in self.rules]}


def profile_for_device(device: str, task: Task = "text-generation") -> Profile:
    """The default profile of a device, named as OpenVINO does ("GPU", "GPU.1"), in any case."""
    kind = device.upper().partition(".")[0]
    if kind not in DEVICES:
        raise OptionError(f"There is no device {device!r}; choose one of {', '.join(DEVICES)}.")
    # Embedders and rerankers are small, and int4 moves their vectors: MiniLM's to a cosine of 0.95.
    return load_profile("npu-int8" if kind == "NPU" and task != "text-generation" else kind.lower())


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A built-in profile by its name, a TOML file, or the manifest of an export with --max-size."""
    text = os.fspath(name_or_path)
    path = PROFILE_FOLDER / f"{text.lower()}.toml" if text.lower() in profile_names() else user_path(text)
    try:
        written, name = path.read_text("utf-8-sig"), path.stem
        name, content = _chosen_profile(written, path) if written.startswith("{") else (name, tomllib.loads(written))
        repr(content)  # Messages quote the values, so those that Python cannot print must fail here.
    except OSError as error:
        raise ProfileError(
            f"Cannot read profile {text} ({error.strerror}); give the path of a TOML file, "
            f"or one of {', '.join(profile_names())}."
        ) from error
    except UnicodeDecodeError as error:
        raise ProfileError(f"Profile {path} is not UTF-8 text; save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ProfileError(f"Profile {path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise ProfileError(f"Profile {path} is nested too deeply; a profile has only tables and lists.") from error
    except ValueError as error:
        raise ProfileError(f"Profile {path} holds a number with thousands of digits; correct it.") from error
    return _parse_profile(name, _Table(content, f"Profile {path}"))


def _chosen_profile(manifest: str, path: Path) -> tuple[str, dict[str, Any]]:
    with suppress(json.JSONDecodeError):
        match json.loads(manifest):
            case {"profile": str(name), "chosen_profile": dict(content)}:
                return name, content
    raise ProfileError(f"Profile {path} is not valid TOML, nor the gguf2ir.json of an export with --max-size.")


class _Table:
    """A TOML table whose getters name the key and the allowed values when they fail."""

    def __init__(self, content: dict[str, Any], place: str) -> None:
        self.content = content
        self.place = place

    def fail(self, key: str, allowed: str) -> NoReturn:
        found = f"cannot be {self.content[key]!r}" if key in self.content else "is missing"
        raise ProfileError(f"{self.place}: `{key}` {found}; it takes {allowed}.")

    def allow_only(self, *keys: str) -> None:
        for key in self.content:
            if key not in keys:
                hint = "".join(f" (did you mean `{near}`?)" for near in difflib.get_close_matches(key, keys, 1))
                raise ProfileError(f"{self.place}: unknown key `{key}`{hint}; the keys here are {', '.join(keys)}.")

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        match = _find(self.content.get(key, default), allowed)
        if match is None:
            self.fail(key, f"one of {_listed(allowed)}")
        return match

    def selector(self, key: str, allowed: Collection[str] | None = None) -> tuple[Any, ...]:
        if key not in self.content:
            return ()
        given = self.content[key]
        items = given if isinstance(given, list) else [given]
        if allowed is not None:
            items = [_find(item, allowed) for item in items]
        if not items or not all(isinstance(item, str) for item in items):
            self.fail(key, f"one or more of {_listed(allowed)}" if allowed else 'patterns such as "blk.0.*"')
        return tuple(items)


def _find(value: Any, allowed: Collection[Any]) -> Any:
    """The allowed value that `value` spells, whatever its case, and with `-` or `_`."""

    def spelling(item: Any) -> str:
        return str(item).lower().replace("-", "_")

    return next((item for item in allowed if spelling(item) == spelling(value)), None)


def _listed(allowed: Collection[Any]) -> str:
    return ", ".join(f'"{item}"' if isinstance(item, str) else str(item).lower() for item in allowed)


def _parse_profile(name: str, table: _Table) -> Profile:
    version = table.content.get("version")
    if type(version) is int and version > VERSION:
        table.fail("version", f"{VERSION}. This profile needs a newer gguf2ir")
    table.choice("version", [VERSION])
    table.allow_only("version", "description", "extends", "device", "runtime_options", "rule", "mixed_rules")
    base = load_profile(table.choice("extends", profile_names())) if "extends" in table.content else None
    description = table.content.get("description", "")
    if not isinstance(description, str):
        table.fail("description", "text")
    rules = table.content.get("rule", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        table.fail("rule", "tables that each begin with [[rule]]")
    options = table.content.get("runtime_options", {})
    if not isinstance(options, dict):
        table.fail("runtime_options", "a table that begins with [runtime_options]")
    own_rules = [_parse_rule(_Table(rule, f"{table.place}, rule {number}")) for number, rule in enumerate(rules, 1)]
    own_options = _parse_options(_Table(options, f"{table.place}, [runtime_options]"))
    return Profile(
        name,
        table.choice("device", DEVICES, base and base.device),
        description,
        (*own_rules, *(base.rules if base else ())),
        {**(base.runtime_options if base else {}), **own_options},
        base,
        table.choice("mixed_rules", range(len(rules) + 1), 0),
    )


def _parse_rule(table: _Table) -> Rule:
    table.allow_only(*_SELECTORS, "format", "group_size", "symmetric")
    format_name = table.choice("format", FORMAT_NAMES)
    group_size = None
    if format_name.startswith("int"):
        group_size = table.choice("group_size", GROUP_SIZES)
    else:
        table.allow_only(*_SELECTORS, "format")
    return Rule(
        format_name,
        None if group_size == "row" else group_size,
        table.choice("symmetric", (True, False), True),
        table.selector("types", TYPE_NAMES),
        table.selector("roles", [role for role in Role if role is not Role.router]),
        table.selector("names"),
        table.selector("main_types", TYPE_NAMES),
    )


def _parse_options(table: _Table) -> dict[str, str]:
    table.allow_only(*RUNTIME_OPTIONS)
    options = {}
    for key, value in table.content.items():
        allowed = RUNTIME_OPTIONS[key]
        if allowed is None and not (type(value) in (int, float) and 0 < value < 1e38):
            table.fail(key, "a positive number")
        options[key] = str(float(value) if allowed is None else table.choice(key, allowed))
    return options
