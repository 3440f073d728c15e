"""`gguf2ir devices`."""

from dataclasses import asdict

import click

from gguf2ir.cli import options
from gguf2ir.cli.terminal import echo, echo_json
from gguf2ir.runtime.devices import Device, survey
from gguf2ir.system.installation import check_installation
from gguf2ir.system.resources import format_bytes, free_memory


@click.command("devices", short_help="List this machine's CPU, GPUs and NPU.")
@options.json_option
def devices_command(as_json: bool) -> None:
    """List the devices that OpenVINO finds, and say why it does not find one that the machine has."""
    check_installation()
    devices, missing = survey()
    if as_json:
        echo_json({"devices": list(map(asdict, devices)), "missing": list(map(asdict, missing))})
        return
    for kind in ("CPU", "GPU", "NPU"):
        rows = [(each.device, each.name, _details(each)) for each in devices if each.kind == kind]
        rows += [(kind, "Not available", each.cause) for each in missing if each.kind == kind]
        for label, name, details in rows or [(kind, f"This machine shows no Intel {kind}", "")]:
            echo(f"{label:7}{name}" + f"\n{'':7}{details}" * bool(details))


def _details(device: Device) -> str:
    memory = format_bytes(device.memory_bytes)
    if not device.is_supported:
        return "Not Intel's, so exports are not made for it"
    if device.kind == "CPU":
        return f"{device.units} core{'s' * (device.units != 1)}, {memory} of memory, {format_bytes(free_memory())} free"
    parts = [f"{device.units} execution units{' with XMX' * device.has_xmx}"] if device.units else []
    parts.append(f"{memory} of its own memory" if device.is_discrete else f"up to {memory} of the CPU's memory")
    return ", ".join([*parts, f"driver {device.driver or 'unknown'}"])
