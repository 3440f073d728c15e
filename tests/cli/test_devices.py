"""`devices`, `--device auto`, and what is said before the download."""

import json
import os
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import openvino as ov
import pytest

import gguf2ir
from gguf2ir import api
from gguf2ir.cli.models import open_model
from gguf2ir.options import Options
from gguf2ir.pipeline import advice, placement
from gguf2ir.system import hardware
from tests.support.command import invoke, refuse, succeed
from tests.support.gguf_bytes import edited, write_files
from tests.support.tiny_models import write_tiny_model

TYPES = ov.properties.device.Type


def gpu(name, units, memory=8e9, kind=TYPES.INTEGRATED, xmx=False, vendor="0x8086"):
    return {
        "FULL_DEVICE_NAME": name,
        "DEVICE_TYPE": kind,
        "DEVICE_ARCHITECTURE": f"GPU: vendor={vendor} arch=v12.0.0",
        "GPU_DEVICE_TOTAL_MEM_SIZE": int(memory),
        "GPU_EXECUTION_UNITS_COUNT": units,
        "GPU_DEVICE_ID": "0x9a49",
        "OPTIMIZATION_CAPABILITIES": ["FP16", *["GPU_HW_MATMUL"] * xmx],
    }


IRIS, UHD, ARC = gpu("Iris Xe", 96), gpu("UHD", 32), gpu("Arc B580", 160, 12e9, TYPES.DISCRETE, xmx=True)
GEFORCE = gpu("GeForce", 128, 24e9, TYPES.DISCRETE, vendor="0x10de")
NPU = {"FULL_DEVICE_NAME": "AI Boost", "NPU_DEVICE_TOTAL_MEM_SIZE": 2**32, "NPU_DRIVER_VERSION": 1003104}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("GGUF2IR_STORE", str(tmp_path / "store"))

    def have(devices, processor="Intel(R) Core(TM) i7", chips=()):
        facts = {"CPU": {"FULL_DEVICE_NAME": processor}} | devices

        def get_property(device, name):
            if facts[device] is None:
                raise RuntimeError("Exception from src/core.cpp:1:\nZE_RESULT_ERROR_UNINITIALIZED\n")
            return facts[device][name]

        core = SimpleNamespace(available_devices=list(facts), get_property=get_property)
        monkeypatch.setattr("gguf2ir.runtime.devices.late", SimpleNamespace(ov=SimpleNamespace(Core=lambda: core)))
        monkeypatch.setattr(hardware, "chips", lambda: list(chips))

    return have


@pytest.fixture
def tiny_counts_as_large(monkeypatch):
    monkeypatch.setattr(placement, "_SMALL", 0)
    monkeypatch.setattr(placement, "_NPU_WEIGHTS", (0, 1e9))


def test_this_machine():
    cpu, *_ = json.loads(succeed("devices", "--json").stdout)["devices"]
    assert cpu["name"].split() == ov.Core().get_property("CPU", "FULL_DEVICE_NAME").split()


def test_names_memory_and_drivers(machine):
    machine({"GPU.0": IRIS, "GPU.1": GEFORCE, "NPU": NPU}, chips=[hardware.Chip("GPU", 0x9A49, "32.0.101", "")])
    text = " ".join(succeed("devices").stdout.split())
    assert re.search(r"GPU.0 Iris Xe 96 execution units, up to [\d.]+ GB of the CPU's memory, driver 32.0.101", text)
    assert re.search("GPU.1 GeForce Not Intel's.* NPU AI Boost up to .* driver 1003104", text)
    assert "Not available" not in text


@pytest.mark.parametrize(
    ("processor", "devices", "chips", "causes"),
    [
        ("Intel(R) Core(TM) i7-1165G7", {}, [], {}),
        ("Intel(R) Core(TM) Ultra 7 258V", {"GPU": IRIS}, [], {"NPU": "BIOS"}),
        ("Intel(R) Core(TM) Ultra 7 265KF", {}, [], {"NPU": "BIOS"}),
        ("Intel(R) Core(TM) Ultra 7 155H", {"GPU": GEFORCE, "NPU": None}, [], {"GPU": "BIOS", "NPU": "UNINITIALIZED"}),
        ("Intel(R) Core(TM) Ultra 7 155H", {"GPU": IRIS}, [("NPU", 1, None, "it is off")], {"NPU": "but it is off"}),
    ],
)
def test_why_one_is_missing(machine, processor, devices, chips, causes):
    machine(devices, processor, [hardware.Chip(*each) for each in chips])
    found = {each["kind"]: each["cause"] for each in json.loads(succeed("devices", "--json").stdout)["missing"]}
    assert found.keys() == causes.keys()
    assert all(causes[kind] in found[kind] for kind in causes)


@pytest.mark.skipif(os.name == "nt", reason="It is laid out as Linux's /sys")
def test_chips_on_linux(tmp_path, monkeypatch):
    cards = {"a": (0x8086, 0x7D55, 0x030000), "b": (0x8086, 0x7D1D, 0x120000), "c": (0x10DE, 1, 0x030000)}
    for place, numbers in (cards | {"d": (0x8086, 0x7E28, 0x040100)}).items():
        files = {name: b"%#x\n" % x for name, x in zip(("vendor", "device", "class"), numbers, strict=True)}
        write_files(tmp_path / "sys/bus/pci/devices" / place, files)
    card = write_files(tmp_path / "sys/bus/pci/devices/a", {"drm/renderD128/dev": b""})
    (card / "driver").symlink_to(write_files(tmp_path / "i915", {"bind": b""}))
    graphics, npu = hardware.linux_chips(tmp_path)
    assert (graphics.kind, graphics.driver.split()[0], npu.kind, npu.driver) == ("GPU", "i915", "NPU", None)
    assert "container" in graphics.obstacle
    assert "newer kernel" in npu.obstacle
    write_files(tmp_path, {"dev/dri/renderD128": b""})
    assert "intel-opencl-icd" in next(hardware.linux_chips(tmp_path)).obstacle
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert "usermod -aG render" in next(hardware.linux_chips(tmp_path)).obstacle


def test_chips_on_windows():
    display = {"CompatibleIDs": ["PCI\\VEN_8086", "PCI\\CC_030000", "PCI\\CC_0300"]}
    instances = {
        "VEN_8086&DEV_64A0&REV_04": display | {"Driver": "{a}\\0000"},
        "VEN_8086&DEV_E20B": display | {"Driver": "{a}\\0001"},
        "VEN_8086&DEV_643E": {"ConfigFlags": 1},
        "VEN_8086&DEV_A828": {"CompatibleIDs": ["PCI\\CC_0401"]},
        "VEN_10DE&DEV_2860": display,
    }
    drivers = {
        "0000": {"ProviderName": "Intel Corporation", "DriverVersion": "32.0.101"},
        "0001": {"ProviderName": "Microsoft", "DriverVersion": "10.0"},
    }
    tree = {"Enum": {"PCI": {k: {"3&1": x} for k, x in instances.items()}}, "Control": {"Class": {"{a}": drivers}}}

    def look_up(key, path):
        for name in path.split("\\"):
            if (key := key.get(name)) is None:
                raise FileNotFoundError(path)
        return key

    registry = SimpleNamespace(
        HKEY_LOCAL_MACHINE={"SYSTEM": {"CurrentControlSet": tree}},
        OpenKey=lambda key, path: nullcontext(look_up(key, path)),
        QueryInfoKey=lambda key: (len(key),),
        EnumKey=lambda key, place: list(key)[place],
        QueryValueEx=lambda key, name: (look_up(key, name), 0),
    )
    found = [(chip.kind, chip.driver, chip.obstacle.split("; ")[1][:6]) for chip in hardware.windows_chips(registry)]
    assert found == [("GPU", "32.0.101", "update"), ("GPU", None, "instal"), ("NPU", None, "enable")]


@pytest.mark.parametrize(
    ("kind", "file_type", "devices", "chosen", "reason"),
    [
        ("llama", "F32", {"GPU": GEFORCE}, "CPU", "no Intel GPU or NPU"),
        ("llama", "F32", {"GPU.0": IRIS, "GPU.1": ARC, "NPU": NPU}, "GPU.1", "of its 12.00 GB"),
        ("llama", "F32", {"GPU.0": IRIS, "GPU.1": ARC | {"GPU_DEVICE_TOTAL_MEM_SIZE": 10**6}}, "GPU.0", "has 1.0 MB"),
        ("llama", "F32", {"GPU": UHD, "NPU": NPU}, "NPU", "too few execution units"),
        ("llama", "Q4_0", {"NPU": NPU}, "CPU", "take Q8_0"),
        ("qwen3moe", "F32", {"GPU": IRIS, "NPU": NPU}, "CPU", "every expert"),
        ("qwen3moe", "F32", {"GPU": ARC}, "GPU", "Arc B580"),
        ("mamba", "F32", {"GPU": ARC, "NPU": NPU}, "CPU", "token by token, and the NPU cannot run"),
        ("bert", "F32", {"NPU": NPU}, "CPU", "one text at a time"),
    ],
)
def test_the_choice(machine, tiny_counts_as_large, tmp_path, kind, file_type, devices, chosen, reason):
    machine(devices)
    choice = placement.choose_device(write_tiny_model(tmp_path / "m.gguf", kind, file_type), Options())
    assert choice.device == chosen
    assert reason in choice.reason


def test_export_takes_auto_and_keeps_its_default(machine, tiny_gguf, tmp_path, monkeypatch):
    machine({"GPU": ARC})
    assert gguf2ir.inspect(tiny_gguf, device="auto").device == "CPU"  # It is small.
    monkeypatch.setattr(placement, "_SMALL", 0)
    assert "The GPU is used" in succeed("export", tiny_gguf, tmp_path / "out", "-d", "Auto", "--no-verify").stderr
    assert "--device GPU" in json.loads(succeed("inspect", tmp_path / "out", "--json").stdout)["command"]
    assert gguf2ir.inspect(tiny_gguf).device == gguf2ir.inspect(tiny_gguf, device="auto", profile="cpu").device == "CPU"


def test_the_store_falls_back_and_chooses_again_for_new_devices(machine, tiny_counts_as_large, tiny_gguf, monkeypatch):
    tried = []

    def run_export(source, output, options, purpose, run=api.run_export):
        tried.append(options.device)
        if options.device == "GPU":
            raise gguf2ir.UnsupportedModelError("It overflows f16")
        return run(source, output, Options(device=options.device, verify=False), purpose)

    monkeypatch.setattr(api, "run_export", run_export)
    machine({"GPU": IRIS})
    assert [open_model(str(tiny_gguf), None)[0].device for _ in "12"] == ["CPU", "CPU"]
    machine({"GPU.0": IRIS, "GPU.1": ARC})
    assert open_model(str(tiny_gguf), "auto")[0].device == "GPU.1"
    assert tried == ["GPU", "CPU", "GPU.1"]


def downloaded():
    return list(Path(os.environ["HF_HUB_CACHE"]).rglob("*.gguf"))


def test_advice_comes_before_the_download_and_before_the_calibration(hub, tmp_path, monkeypatch):
    source = write_tiny_model(tmp_path / "m.gguf", file_type="Q4_0")
    hub.add("org/repo", {"m-Q4_0.gguf": source.read_bytes(), "m-Q8_0.gguf": b""})
    monkeypatch.setattr(advice, "total_memory", lambda: 10**6)

    def said_before(last, source):
        said = []

        def listen(progress):
            if progress.stage.startswith(last):
                raise KeyboardInterrupt
            said.append(progress.stage)

        with pytest.raises(KeyboardInterrupt):
            gguf2ir.export(source, tmp_path / "out", device="NPU", progress=listen)
        return " ".join(said)

    said = said_before("Downloading", "org/repo:Q4_0")
    assert "take org/repo/m-Q8_0.gguf" in said
    assert "and this machine has 1.0 MB" in said
    assert re.search(r"The download is [\d.]+ [kM]B\. Then the export takes about 10 seconds", said)
    assert not downloaded()
    assert "A Q8_0 file of this model" in said_before(("Calibrat", "Writing"), source)


def test_a_gpu_without_a_matrix_engine_is_told_of_experts_before_the_work(machine, tmp_path):
    source = write_tiny_model(tmp_path / "m.gguf", "qwen3moe", "Q4_0")

    def said(devices, purpose="export"):
        machine(devices)
        stages, options = [], Options(device="GPU", progress=lambda progress: stages.append(progress.stage))
        with advice.previewed(source, options) as opened, advice.planned(opened, options) as (parts, _):
            advice.advise(parts, options, purpose)
            return " ".join(stages), advice.needed_memory(parts, None)

    assert "Iris Xe has no XMX, so it runs every expert" in said({"GPU": IRIS})[0]
    assert "A GPU without XMX" in said({})[0]
    text, compressed = said({"GPU": ARC})
    assert "expert" not in text
    said({"GPU": gpu("Arc", 128, compressed, xmx=True)}, "chat")
    with pytest.raises(gguf2ir.OptionError, match="--device CPU, which does not expand the experts"):
        said({"GPU": gpu("Iris Xe", 96, compressed)}, "chat")


def test_refusals_come_before_the_download(hub, machine, tiny_gguf, tmp_path, monkeypatch):
    files = {"new.gguf": edited(tiny_gguf, {"general.architecture": "llama9"}), "m.gguf": tiny_gguf.read_bytes()}
    files |= {f"{kind}.gguf": write_tiny_model(tmp_path / "m.gguf", kind).read_bytes() for kind in ("mamba", "bert")}
    hub.add("org/repo", files)
    machine({"NPU": NPU})
    assert "llama9" in refuse("export", "org/repo/new.gguf", tmp_path / "out")
    assert "cannot chat" in refuse("chat", "org/repo/bert.gguf", "--device", "CPU")
    assert "--mmproj auto" in refuse("chat", "org/repo/m.gguf", "--image", "photo.jpg")
    assert "The NPU cannot run this model" in refuse("chat", "org/repo/mamba.gguf", "--device", "NPU")
    with monkeypatch.context() as patch:
        patch.setattr("gguf2ir.verification.driver.free_memory", lambda: 10**6)
        assert "Checking this export takes" in refuse("export", "org/repo/m.gguf", tmp_path / "out")
    monkeypatch.setattr(advice, "total_memory", lambda: 10**6)
    assert "and this machine has 1.0 MB" in refuse("chat", "org/repo/m.gguf", "--device", "CPU")
    assert not downloaded()
    assert invoke(("export", "org/repo/m.gguf", tmp_path / "out", "--no-verify"), None).exit_code == 0  # for elsewhere
