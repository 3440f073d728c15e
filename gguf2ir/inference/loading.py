"""How `chat` and `bench` load an export: `plan_loading` chooses the device and properties, and `load_pipeline` loads.

On the NPU the model is sized for its prompt, and comes from a blob that fits or else through a cache.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai
import platformdirs

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import MODEL_NAME, Manifest, forbids_prefix_cache, model_name
from gguf2ir.inference.drafts import DraftLoading
from gguf2ir.npu import properties as npu
from gguf2ir.npu.compiling import Blob, listed_blobs, model_digest
from gguf2ir.npu.properties import DEFAULT_PROMPT, DEFAULT_RESPONSE, Properties
from gguf2ir.system.arguments import is_present, parse_device

Tell = Callable[[str], None]
ROOM_FOR_ANSWER = 512  # tokens
_PLACE_IN_SOURCE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:?")
# GenAI's advice to programmers comes before the template's own words, and excerpts of the template follow them.
_TEMPLATE_ERROR = re.compile(r"Minja's error: (.*?)(?: at row \d+, column \d+:|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Loading:
    folder: Path
    task: str
    device: str
    properties: Properties
    max_prompt: int | None = None  # on the NPU
    max_total: int | None = None  # with the answer
    is_vlm: bool = False  # for VLMPipeline
    forbids_prefix_cache: bool = False  # It corrupts recurrent layers, and makes an MTP head fail on a later prompt.
    draft: DraftLoading | None = None

    @property
    def stage(self) -> str:
        blob = self.properties.get("BLOB_PATH")
        return f"Loading {Path(blob).name}" if blob else f"Compiling the model for the {self.device}"


def choose_device(manifest: Manifest, asked: str | None, given: Properties, tell: Tell) -> str:
    """The one that was asked for, or else the export's own, with the CPU in its place if it cannot be used."""
    device = parse_device(asked or str(manifest.get("device", "CPU")))
    if device.startswith("NPU") and (obstacle := npu.npu_obstacle(manifest["task"], manifest["backends"])):
        tell(f"This model is not for the NPU: {obstacle}.{'' if asked else ' It runs on the CPU.'}")
        device = device if asked else "CPU"
    if device == "CPU" or "NPUW_DEVICES" in given:  # That tells the NPU pipeline to run on another device.
        return device
    if is_present(device, present := ov.Core().available_devices):
        return device
    if asked:
        raise OptionError(
            f"OpenVINO finds no {device}, only {', '.join(present)}; install its driver, or use --device CPU."
        )
    tell(f"OpenVINO finds no {device}, so the model runs on the CPU.")
    return "CPU"


def plan_loading(
    folder: Path,
    manifest: Manifest,
    device: str,
    given: Properties,
    tell: Tell,
    *,
    max_prompt: int | None = None,
    prompt_tokens: int = 0,
    new_tokens: int | None = None,
    draft: DraftLoading | None = None,
) -> Loading:
    """The user's own properties, `given`, override all others. Without `max_prompt`, the two counts size the NPU."""
    is_vlm, has_mtp = model_name(manifest) != MODEL_NAME, draft is not None and draft.kind == "mtp"
    is_uncached = not device.startswith("NPU") and (has_mtp or forbids_prefix_cache(manifest["backends"]))
    loading = Loading(
        folder, manifest["task"], device, given, is_vlm=is_vlm, forbids_prefix_cache=is_uncached, draft=draft
    )
    if not device.startswith("NPU") or loading.task != "text-generation":
        return loading
    try:
        digest = model_digest(folder)
    except OSError as error:
        raise _damaged(folder) from error
    if "MAX_PROMPT_LEN" in given:
        least = limit = npu.checked_limit(given["MAX_PROMPT_LEN"], 2**31)
    elif max_prompt is not None:
        least = limit = npu.checked_limit(max_prompt, manifest["context_length"])
    else:
        least = prompt_tokens
        with_answer = least + max((new_tokens or ROOM_FOR_ANSWER) - DEFAULT_RESPONSE, 0)
        limit = npu.rounded_limit(max(min(with_answer, manifest["context_length"]), DEFAULT_PROMPT))

    if draft:  # GenAI changes the model for its draft, so a blob or cache of the model alone would not fit.
        properties = npu.needed_by(manifest["backends"]) | {"MAX_PROMPT_LEN": limit} | given
        drafts = draft.npu_properties | {"MAX_PROMPT_LEN": limit} | given
        loading = replace(loading, draft=replace(draft, npu_properties=drafts))
    # A blob has its properties built in, and would ignore the user's.
    elif not given.keys() - {"MAX_PROMPT_LEN"} and (blob := _fitting_blob(folder, manifest, digest, least, tell)):
        properties, limit = blob.properties(folder), blob.max_prompt
    else:
        # Each model has a folder of its own, so that a new export never meets what was compiled from an old one.
        cache = platformdirs.user_cache_path("gguf2ir", appauthor=False) / "npu" / digest[:16]
        properties = npu.needed_by(manifest["backends"]) | {"MAX_PROMPT_LEN": limit, "CACHE_DIR": str(cache)} | given
    total = limit + int(given.get("MIN_RESPONSE_LEN", DEFAULT_RESPONSE))
    return replace(loading, properties=properties, max_prompt=limit, max_total=total)


def load_pipeline(loading: Loading, tokenizer: genai.Tokenizer | None = None, **options: Any) -> Any:
    """GenAI's pipeline for the task. A `tokenizer` that is already loaded spares loading it again."""
    folder, device, properties = loading.folder, loading.device, loading.properties | options
    try:
        if loading.task != "text-generation":
            kind = genai.TextRerankPipeline if loading.task == "rerank" else genai.TextEmbeddingPipeline
            return kind(folder, device, **properties)
        with ExitStack() as stack:
            blob = properties.get("BLOB_PATH")
            if blob and not blob.isascii():  # On Windows, GenAI does not find it by such a path.
                stack.enter_context(chdir(Path(blob).parent))
                properties["BLOB_PATH"] = Path(blob).name
            if loading.forbids_prefix_cache and properties.get("ATTENTION_BACKEND") != "SDPA":
                properties["scheduler_config"] = genai.SchedulerConfig()
            if draft := loading.draft:  # Off the NPU it has no properties, and so takes the model's.
                drafts = draft.npu_properties if device.startswith("NPU") else {}
                properties["draft_model"] = genai.draft_model(draft.folder, device, **drafts)
            if loading.is_vlm:
                return genai.VLMPipeline(folder, device, **npu.for_vlm(device, properties))
            return genai.LLMPipeline(folder, *([tokenizer] if tokenizer else []), device, **properties)
    except RuntimeError as error:
        raise OutputError(f"OpenVINO cannot load {folder} on the {device}: {cause_of(error)}.") from error


def load_tokenizer(folder: Path) -> genai.Tokenizer:
    try:
        return genai.Tokenizer(folder)
    except RuntimeError as error:
        raise _damaged(folder) from error


def cause_of(error: Exception) -> str:
    """All of OpenVINO's message on one line, without the places in its source that the error passed."""
    in_template = _TEMPLATE_ERROR.search(str(error))
    text = f"its chat template failed: {in_template[1]}" if in_template else str(error)
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    told = [line for line in lines if not _PLACE_IN_SOURCE.fullmatch(line)]
    return " ".join(dict.fromkeys(told or lines[-1:])).rstrip(".:") or "no reason given"


def _damaged(folder: Path) -> OutputError:
    return OutputError(f"A file of {folder} is missing or damaged; export again.")


def _fitting_blob(folder: Path, manifest: Manifest, digest: str, tokens: int, tell: Tell) -> Blob | None:
    """The largest of those that may be loaded here."""
    listed = sorted(listed_blobs(manifest), key=lambda blob: -blob.max_prompt)
    platform, objections = npu.present_platform() if listed else None, []
    for blob in listed:
        objection = blob.objection(folder, platform, ov.get_version(), digest)
        if objection is None and blob.max_prompt >= tokens:
            return blob
        objections.append(f"{blob.name} is not used, as {objection or f'it takes only {blob.max_prompt:,} tokens'}")
    for objection in objections:
        tell(f"{objection}; `gguf2ir compile` makes one that fits.")
    return None
