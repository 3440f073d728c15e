"""Export each kind of folder, load it as a user would, and look for anything but llama.cpp's answer or a clear error.

    python -m tests.plain.sweep [KIND ...] [--exports CPU GPU NPU] [--devices CPU GPU NPU] [--releases 2026.3 ...]

The GPU is `tests/devices/gpu-run`, and the NPU is its pipeline on the CPU. There is a letter for each request:

    .  llama.cpp's answer        W  a wrong answer             C  a crash
    -  an error with its cause   U  an error without a cause   N  no answer where the folder must give one
"""

import argparse
import functools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from tests.plain.kinds import KINDS, LIMIT, Drafted, Request
from tests.plain.releases import INSTALLED, OLDER, search_path

DEVICES = ("CPU", "GPU", "NPU")
FAULTS = "WUCN"
_CURRENT = (INSTALLED, OLDER[0])
_GPU_RUN = ("bash", Path(__file__).parents[1] / "devices" / "gpu-run")
_ON_CPU = {"NPUW_DEVICES": "CPU"}
_CAUSES = re.compile(
    r"\[(This|The) [^\]]*\.\]"  # the names of the export's own nodes
    r"|model input \(shape=\[\?,\.\.\d+\]\)|shape: \{0 - \?, 0 - \d+\}"  # the bounds of an export for the GPU
    r"|may only process prompts|up to \d+ tokens"  # GenAI's own limit on the NPU
    r"|undeclared parameters: (?s:.*)attention_mask"  # An export for the NPU, or an old release, lacks PagedAttention.
    r"|DEVICE_PROPERTIES. got unsupported type"  # An old release cannot put a VLM's NPU pipeline on the CPU.
    r"|type must be number, but is string"  # preprocessor_config.json holds the cause, for an old release.
    r"|Chunking is not implemented for Gemma"  # 2026.3 names the property that its NPU pipeline needs.
    r"|Unsupported '\w+' VLM model type"
)


@dataclass(frozen=True)
class Row:
    kind: str
    export: str
    device: str
    load: str
    release: str
    letters: str
    error: str  # the first that is a fault

    @property
    def has_fault(self) -> bool:
        return any(letter in FAULTS for letter in self.letters)

    def __str__(self) -> str:
        place = f"{self.kind:18}for {self.export} on {self.device} {self.load:10}{self.release:10}"
        return f"{place}{self.letters:8}{self.error}"


def sweep(
    kind: str,
    export: str,
    devices: Sequence[str],
    releases: Sequence[str],
    folder: Path,
    seed: int = 0,
    only: str | None = None,
) -> Iterator[Row]:
    """`only` names the one way to load the folder."""
    made = KINDS[kind]
    try:
        result = made.export(
            folder, seed, device=export, quality="fast", verify=False, **_weights(kind, export, folder)
        )
    except UnsupportedModelError:
        yield Row(kind, export, export, "export", INSTALLED, "N" if export == "CPU" else "-", "")
        return
    requests, is_vlm = made.requests(folder, np.random.default_rng(seed)), made.pipeline == "VLMPipeline"
    with LlamaProcess([folder / "model.gguf"]) as llama:

        @functools.cache
        def is_right(number: int, answer: str) -> bool:
            return made.is_right(folder, llama, requests[number].arguments, json.loads(answer))

        for device, release in ((device, release) for device in devices for release in releases):
            loads = {name: each for name, each in _loads(made, folder / "out", device).items() if only in (None, name)}
            jobs = [(made.pipeline, str(folder / "out"), device, properties) for properties in loads.values()]
            for load, outcomes in zip(loads, _run(jobs, requests, device, release), strict=True):
                is_promised = load != "scheduler" or (result.backends["pa"]["supported"] and not is_vlm)
                must_work = device == export != "NPU" and is_promised and release in _CURRENT
                letters = [
                    ".W"[not is_right(number, json.dumps(outcome["answer"]))]
                    if "answer" in outcome
                    else _failure(outcome, must_work and request.must_answer)
                    for number, (request, outcome) in enumerate(zip(requests, outcomes, strict=True))
                ]
                errors = (each.get("error", "") for each, mark in zip(outcomes, letters, strict=True) if mark in FAULTS)
                yield Row(
                    kind, export, device, load, release, "".join(letters), " ".join(next(errors, "").split())[-300:]
                )


def _weights(kind: str, export: str, folder: Path) -> dict:
    """Four bits would change the answers of random weights, and eight which few keys sparse attention selects."""
    if kind == "sparse":
        (path := folder / "unrounded.toml").write_text(f'version = 1\nextends = "cpu"\ndevice = "{export}"\n')
        return {"profile": path}
    return {"profile": "npu-int8"} if export == "NPU" else {}


def _failure(outcome: dict, must_answer: bool) -> str:
    if "error" not in outcome:
        return "C"
    return "N" if must_answer else "-" if _CAUSES.search(outcome["error"]) else "U"


def _loads(made, folder: Path, device: str) -> dict[str, dict]:
    """The properties of each way to load the folder."""
    if made.pipeline.startswith("Text"):
        return {} if device == "NPU" else {"plain": {}}
    if device == "NPU":
        loads = {"plain": _ON_CPU, "short": _ON_CPU | {"MAX_PROMPT_LEN": LIMIT - 64, "MIN_RESPONSE_LEN": 64}}
        if made.pipeline == "VLMPipeline":
            loads["long"] = _ON_CPU | {"MAX_PROMPT_LEN": 2048}
            return {name: {"DEVICE_PROPERTIES": {"NPU": properties}} for name, properties in loads.items()}
    else:
        # With images, also Model Server's prefix cache, which keeps what a failed step has written.
        chunks = {"max_num_batched_tokens": 32, "enable_prefix_caching": made.pipeline == "VLMPipeline"}
        scheduler = {"scheduler_config": chunks}
        loads = {"plain": {}, "stateful": {"ATTENTION_BACKEND": "SDPA"}, "scheduler": scheduler}
    if isinstance(made, Drafted):
        loads.pop("stateful", None)
        own = {name: properties if device == "NPU" else {} for name, properties in loads.items()}
        return {name: loads[name] | {"draft_model": (str(folder / "draft"), own[name])} for name in loads}
    return loads


def _run(jobs: list[tuple], requests: list[Request], device: str, release: str) -> list[list[dict]]:
    """Each job's outcomes. Those that a crash has taken are empty."""
    done: list[list[dict]] = []
    with tempfile.TemporaryDirectory() as scratch:
        parcel, lines = Path(scratch, "jobs"), Path(scratch, "outcomes")
        command = [
            *_GPU_RUN * (device == "GPU"),
            sys.executable,
            "-P",
            Path(__file__).with_name("user.py"),
            parcel,
            lines,
        ]
        environment = os.environ | {"PYTHONPATH": search_path(release)}
        while left := jobs[len(done) :]:
            parcel.write_bytes(pickle.dumps([(job, [each.arguments for each in requests]) for job in left]))
            lines.write_bytes(b"")
            subprocess.run(command, env=environment, capture_output=True, check=False, timeout=1800)
            outcomes = [json.loads(line) for line in lines.read_text("utf-8").splitlines()]
            if len(outcomes) < len(left) * len(requests):
                outcomes += [{}] * (len(requests) - len(outcomes) % len(requests))
            done += [outcomes[start : start + len(requests)] for start in range(0, len(outcomes), len(requests))]
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--exports", nargs="+", choices=DEVICES, default=DEVICES, help="what to export for")
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=DEVICES, help="what to load on")
    parser.add_argument("--releases", nargs="+", default=(INSTALLED, *OLDER))
    parser.add_argument("--seed", type=int, default=0)
    given, letters = parser.parse_args(), Counter()
    for kind in given.kinds:
        for export in given.exports:
            with tempfile.TemporaryDirectory() as scratch:
                for row in sweep(kind, export, given.devices, given.releases, Path(scratch), given.seed):
                    print(row, flush=True)
                    letters.update(row.letters)
    faults = sum(letters[letter] for letter in FAULTS)
    print(f"{letters.total()} requests: {letters['.']} right, {letters['-']} refused, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
