"""Intel's NPU compiler, with no NPU: OpenVINO's wheel for Windows holds it, and elsewhere Wine runs that wheel.

It compiles and estimates latencies. It executes nothing. The estimates leave some ops out, so they only compare
two spellings of one model.

    python -m tools.npu_compiler FOLDER [--platform 4000] [--prompt 1024] [--old-driver] [--reuse]
"""

import argparse
import json
import platform as host
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import openvino as ov
import psutil

from gguf2ir.folder.manifest import MANIFEST_NAME, model_name
from gguf2ir.npu import prompts
from gguf2ir.npu.properties import for_absent_npu, needed_by, pipeline

_ROOT = Path(__file__).parents[1]
_STAGES = ("GENERATE", "PREFILL")
_COMPILE = """
import json, sys, time, openvino as ov
from gguf2ir.system.code_page import use_utf8_in_libraries
use_utf8_in_libraries()
core, properties = ov.Core(), json.loads(open(sys.argv[2]).read())
core.compile_model(core.read_model(sys.argv[1]), "NPU", properties)
print("Processor time:", time.process_time())
"""


@dataclass(frozen=True)
class Compiled:
    seconds: float  # of processor time, which other work on the machine hardly changes
    error: str = ""
    # For each distinct part: the estimate in microseconds, and how often it runs. Empty for a prompt in chunks.
    # With routed experts, only the prefill is empty.
    step: tuple[tuple[float, int], ...] = ()
    prefill: tuple[tuple[float, int], ...] = ()
    head: float = 0.0

    def whole(self, parts: tuple[tuple[float, int], ...]) -> float:
        return sum(estimate * calls for estimate, calls in parts) + self.head


def why_absent() -> str | None:
    if sys.platform == "win32":
        return None
    if sys.platform == "linux" and host.machine() == "x86_64" and shutil.which("wine") and shutil.which("micromamba"):
        return None
    return "the NPU's compiler needs Windows, or Wine and micromamba on x86-64 Linux"


def windows_python(*arguments: str | Path, timeout: float = 900) -> subprocess.CompletedProcess[str]:
    """Runs in the checkout, so that `-m gguf2ir` is found. Wine takes a Linux path as one on its current drive."""
    python = [sys.executable] if sys.platform == "win32" else ["bash", Path(__file__).with_name("windows-python")]
    pipe = subprocess.PIPE
    with psutil.Popen([*python, *arguments], cwd=_ROOT, stdout=pipe, stderr=pipe, text=True, errors="replace") as child:
        try:
            out, err = child.communicate(timeout=timeout)
        except BaseException:
            for process in (*child.children(recursive=True), child):
                process.kill()
            raise
    return subprocess.CompletedProcess(child.args, child.returncode, out, err)


def compile_for_npu(
    folder: Path,
    platform: str = "4000",
    prompt: int = 1024,
    old_driver: bool = False,
    timeout: float = 900,
    reuse: bool = False,
) -> Compiled:
    """As `LLMPipeline` would on that NPU, with the properties that the folder's manifest asks for, if it has one.

    With `reuse`, as `gguf2ir.load` would: in the short chunks that its prefix cache needs.
    """
    manifest = folder / MANIFEST_NAME
    recorded = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    needed = needed_by(recorded.get("backends", {}))
    properties = pipeline(prompt) | for_absent_npu(platform, compressed_weights=not old_driver) | needed
    properties |= prompts.reuse(recorded, prompt, platform) if reuse else {}
    with tempfile.TemporaryDirectory() as scratch:
        plans = [Path(scratch, f"{stage}.xml") for stage in _STAGES]
        for stage, plan in zip(_STAGES, plans, strict=True):
            properties[f"++NPUW_LLM_{stage}_CONFIG"] = {"NPUW_ONLINE_DUMP_PLAN": str(plan)}
        Path(scratch, "properties").write_text(json.dumps(properties | {"LOG_LEVEL": "LOG_INFO"}), encoding="ascii")
        try:
            model = folder.resolve() / model_name(recorded)
            done = windows_python("-c", _COMPILE, model, Path(scratch, "properties"), timeout=timeout)
        except subprocess.TimeoutExpired:
            return Compiled(timeout, f"no end in {timeout:.0f} s")
        if done.returncode:
            logged = [line for line in done.stdout.splitlines() if "ERROR" in line][:1]
            cause = " ".join(" ".join([*logged, *done.stderr.strip().splitlines()[-1:]]).split())
            return Compiled(0, cause[:500] or f"exit status {done.returncode}")
        step, prefill = map(_calls, plans)
        has_routed_experts = any(group.get("tag") == "expert" for group in ElementTree.parse(plans[1]).iter("group"))
    seconds = _seconds(done.stdout)
    estimates = [float(x) for x in re.findall(r"Estimated inference latency: ([\d.]+) ?us", done.stdout)]
    if has_routed_experts:  # A prefill's experts are compiled for several counts of tokens, and run as often as chosen.
        return Compiled(seconds, "", tuple(zip(estimates, step, strict=False)), (), estimates[-1])
    rest = estimates[len(step) + len(prefill) :]
    if len(estimates) < len(step) + len(prefill) or len(rest) > 1:
        return Compiled(seconds)
    parts = tuple(zip(estimates, step + prefill, strict=False))
    return Compiled(seconds, "", parts[: len(step)], parts[len(step) :], sum(rest))


def seconds_to_compile(model: ov.Model) -> float:
    """Of a bare graph, without the pipeline."""
    with tempfile.TemporaryDirectory() as scratch:
        ov.save_model(model, path := Path(scratch, "model.xml"))
        (properties := Path(scratch, "properties")).write_text(json.dumps(for_absent_npu("4000", False)), "ascii")
        done = windows_python("-c", _COMPILE, path, properties)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    return _seconds(done.stdout)


def _seconds(output: str) -> float:
    return float(re.findall(r"Processor time: ([\d.]+)", output)[-1])


def _calls(plan: Path) -> list[int]:
    """How often each distinct part runs, in the order in which they are compiled."""
    groups = ElementTree.parse(plan).iter("group")
    return list(Counter(group.get("repeated") or group.get("id") for group in groups).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--platform", default="4000")
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--old-driver", action="store_true", help="the pipeline unpacks the weights, not the compiler")
    parser.add_argument("--reuse", action="store_true", help="with the prefix cache, as gguf2ir.load compiles it")
    print(compile_for_npu(**vars(parser.parse_args())))
