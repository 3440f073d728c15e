"""`gguf2ir inspect`."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

import gguf2ir
from gguf2ir import late
from gguf2ir.cli import options
from gguf2ir.cli.export import echo_export
from gguf2ir.cli.summary import describe_draft, describe_projector, describe_task, echo_backends, echo_notices
from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_json, echo_row, echo_table
from gguf2ir.errors import UnsupportedModelError
from gguf2ir.folder.manifest import MANIFEST_NAME, read_manifest
from gguf2ir.options import InspectOptions
from gguf2ir.pipeline.description import Description, size_of
from gguf2ir.results import Inspection
from gguf2ir.system.arguments import user_path
from gguf2ir.system.resources import format_bytes

_SIZE_PHRASES = {
    "num_hidden_layers": "{:,} layers",
    "hidden_size": "width {:,}",
    "num_experts": "{:,} experts",
    "num_experts_per_tok": "{:,} active per token",
    "vocab_size": "vocabulary of {:,}",
}


@click.command("inspect", short_help="Show whether and how a GGUF model will export, or describe an export.")
@click.argument("source")
@options.declared(InspectOptions)
@click.option("--graph", is_flag=True, help="Print the graph traced from llama.cpp instead.")
@options.json_option
def inspect_command(source: str, graph: bool, as_json: bool, **settings: Any) -> None:
    """Describe SOURCE, and show the size, weight layouts and backends that its export would have.

    The exit status is 1 if the model cannot be translated. The weights are not checked, so damaged weights or an f16
    overflow can still stop the export.

    SOURCE is as for `export`. For a Hugging Face file that is not cached, only the header is downloaded, to a
    temporary folder. llama.cpp reads a local file once, so a large one takes as long as the disk needs.

    If SOURCE is an exported folder, or its gguf2ir.json, describe that, and print the command that repeats it.
    """
    if folder := _exported_folder(user_path(source)):
        if graph or InspectOptions(**settings) != InspectOptions():
            raise click.UsageError(f"{source} is an export, for which the only option is --json.")
        _echo_folder(folder, as_json)
        return
    if graph and settings["compare"]:
        raise click.UsageError("--graph and --compare print different things; give one of them.")
    if graph:
        with ProgressDisplay() as display:
            text = late.inspect.graph_text(source, InspectOptions(progress=display, **settings))
        echo_json({"graph": text}) if as_json else echo(text)
        return
    with ProgressDisplay() as display:
        inspection = gguf2ir.inspect(source, progress=display, **settings)
    if as_json:
        echo_json(inspection.to_dict())
    else:
        _echo_source(inspection)
        _echo_profiles(inspection) if inspection.profiles else _echo_plan(inspection)
    if inspection.refusal:
        raise UnsupportedModelError(inspection.refusal)


def _exported_folder(path: Path) -> Path | None:
    """A folder that holds a GGUF too stands for the GGUF, as in the other commands."""
    if path.name == MANIFEST_NAME:
        return path.parent
    is_export = os.path.lexists(path / MANIFEST_NAME)
    return path if is_export and not any(file.suffix.lower() == ".gguf" for file in path.rglob("*")) else None


def _echo_folder(folder: Path, as_json: bool) -> None:
    manifest = read_manifest(folder)
    description, source = Description(folder.absolute(), manifest), manifest["source"]
    result, command = description.result(size_of(folder, manifest["files"])), description.export_command(folder)
    if missing := [name for name in manifest["files"] if not (folder / name).exists()]:
        result.notices.append(f"These files of the export are missing: {', '.join(missing)}.")
        result.notice_codes.append("missing-files")
    if as_json:
        more = {"sha256": source["sha256"], "revision": source["revision"], "libraries": manifest["libraries"]}
        echo_json(result.to_dict() | more | {"command": f"{command} --overwrite"})
        return
    rows = [
        ("Source", source["origin"]),
        ("Revision", source["revision"] or ""),
        *(("SHA-256", digest) for digest in source["sha256"] or ()),
        ("Made with", ", ".join(f"{name} {version}" for name, version in manifest["libraries"].items())),
        ("Repeat", f"{command} --overwrite"),
    ]
    echo(f"{folder} is an export of {'a model' if result.task else 'a tokenizer'}")
    echo_export(result, description, folder, [row for row in rows if row[1]])


def _echo_source(inspection: Inspection) -> None:
    echo(" ".join(inspection.source.splitlines()))
    echo_row("Model", f"{inspection.name} ({inspection.architecture}), {_count(inspection.parameters)} parameters")
    if sizes := [
        phrase.format(inspection.sizes[key]) for key, phrase in _SIZE_PHRASES.items() if key in inspection.sizes
    ]:
        echo_row("Shape", ", ".join(sizes))
    if inspection.task:
        echo_row("Task", describe_task(inspection.task, inspection.pooling, inspection.context_length))
    if projector := inspection.projector:
        echo_row("Images", describe_projector(projector))
        shape = f"{projector['layers']} layers, patches of {projector['patch_size']} pixels"
        echo_row(
            "", f"{_count(projector['parameters'])} parameters, {shape}; GenAI's model type {projector['model_type']}"
        )
    if inspection.draft:
        echo_row("Draft", describe_draft(inspection.draft))
    bits = 8 * inspection.source_bytes / max(inspection.parameters, 1)
    echo_row("Tensors", f"{format_bytes(inspection.source_bytes)}, {bits:.2f} bits per weight")
    for name, totals in inspection.tensor_types.items():
        echo_row("", f"{totals['tensors']:5} {name:8} {format_bytes(totals['bytes']):>9}")


def _echo_plan(inspection: Inspection) -> None:
    verdict = "will export" if inspection.exportable else "will not export"
    echo(f"It {verdict} for the {inspection.device}, with the profile {inspection.profile}")
    if inspection.size_bytes is not None:
        size = format_bytes(inspection.size_bytes)
        echo_row("Size", f"about {size}, {inspection.bits_per_weight:.2f} bits per weight")
        groups = defaultdict(list)
        for tensor in inspection.tensors:
            remarks = ", exact" * tensor["exact"] + " (fallback)" * bool(tensor["fallback"])
            groups[tensor["source_type"], tensor["layout"] + remarks].append(tensor["bytes"])
        for (source_type, layout), sizes in sorted(groups.items(), key=lambda group: -sum(group[1])):
            echo_row("", f"{len(sizes):5} {source_type:8} {format_bytes(sum(sizes)):>9}  as {layout}")
        echo_backends(inspection.backends)
    echo_notices(inspection.notices)


def _echo_profiles(inspection: Inspection) -> None:
    free = format_bytes(inspection.free_memory_bytes or 0)
    echo(f"\nEstimates for a context of {inspection.context_length:,} tokens; {free} of memory is free\n")
    rows, obstacles = [["Profile", "Device", "Size", "Bits", "Exact", "Cache", "Memory", "Fits"]], {}
    for each in inspection.profiles:
        longest = each["longest_context"]
        fits = "yes" if each["fits"] else f"up to {longest:,} tokens" if longest else "no"
        if each["obstacle"]:
            fits = obstacles[each["obstacle"]] = f"not for the {each['device']}"
        size, cache, memory = map(format_bytes, (each["size_bytes"], each["cache_bytes"], each["memory_bytes"]))
        bits, exact = f"{each['bits_per_weight']:.2f}", "yes" if each["exact"] else "no"
        rows.append([each["profile"], each["device"], size, bits, exact, cache, memory, fits])
    echo_table(rows)
    echo_notices([f"This model is {verdict}: {cause}." for cause, verdict in obstacles.items()] + inspection.notices)


def _count(number: int) -> str:
    if number >= 1e9:
        return f"{number / 1e9:.1f} billion"
    return f"{number / 1e6:.0f} million" if number >= 1e7 else f"{number:,}"
