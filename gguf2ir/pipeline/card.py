"""README.md: a model card for the Hugging Face Hub. Text from the GGUF is never read as YAML, Markdown or HTML."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from gguf2ir.folder.manifest import SourceRecord
from gguf2ir.pipeline.description import Description
from gguf2ir.results import ExportResult
from gguf2ir.source import GgufModel
from gguf2ir.source.names import model_stem

_FOLDER = Path("FOLDER")  # The same export gives the same bytes, wherever it is written.
_PIPELINE_TAGS = {"text-generation": "text-generation", "embedding": "feature-extraction", "rerank": "text-ranking"}
_REPOSITORY = re.compile(r"https://huggingface\.co/(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_MOST_ITEMS, _LONGEST_ITEM = 200, 200
# Tags for the source's formats, runtimes and types, and for tasks and inputs, which an export may have left out.
_NOT_OF_THE_EXPORT = re.compile(
    r"gg(uf|ml).*|llama[.-]?cpp|imatrix|ollama|(sentence-)?transformers(\.js)?|pytorch|safetensors|tf|jax|onnx|mlx|vllm"
    r"|peft|gptq|awq|bitsandbytes|\d+-?bit|(i?q\d|b?fp?\d)\w*|text-(generation|ranking|embeddings).*|feature-extraction"
    r"|[a-z-]+-to-[a-z-]+|multimodal|vision|audio|video|automatic-speech-recognition",
    re.IGNORECASE,
)
# A converter names a model after its folder, which may be a commit's or a working folder.
_NO_NAME = re.compile(r"([0-9a-f]{32,}|hf|models?|output|merged|checkpoint[ \d]*|tmp\w*|\W*)", re.IGNORECASE)


def model_card(model: GgufModel, description: Description) -> str:
    result, recipe = description.result(size_bytes=0), description.recipe
    # JSON is YAML, and its quotes keep Norwegian ("no") from being false.
    front = [
        f"{key}: {json.dumps(x, ensure_ascii=False)}"
        for key, x in _front_matter(model, description, result).items()
        if x
    ]
    facts = list(_facts(description.manifest["source"], result))
    if recipe and recipe.max_prompt:
        facts.append(("Prompts on the NPU", f"up to {recipe.max_prompt:,} tokens, unless `MAX_PROMPT_LEN` is given"))
    facts += [("Note", _code(notice)) for notice in (*result.notices, *(recipe.remarks if recipe else ()))]
    title = model_stem(Path(result.source).name) if _NO_NAME.fullmatch(result.name) else result.name
    content = "model" if result.task else "tokenizer"
    blocks = [
        "\n".join(["---", *front, "---"]),
        f"# {_text(title)} for OpenVINO",
        f"This {content} was exported from a GGUF file to OpenVINO IR with gguf2ir. The source's licence applies.",
        "\n".join(f"- **{label}:** {text}" for label, text in facts),
        "## Load it",
        f"Install `openvino-genai` {result.oldest_genai} or later, and download these files to a folder. "
        f"Below, `{_FOLDER}` stands for it.",
        _fenced("python", description.python(_FOLDER).splitlines()),
    ]
    if result.serving and (command := description.serve_command(_FOLDER)):
        note = f" Note that {result.serving['note']}." if result.serving["note"] else ""
        text = f"Run `{description.command('serve', _FOLDER)}`, or this command of OpenVINO Model Server.{note}"
        blocks += ["## Serve it", text, _fenced("sh", [command])]
    blocks += [
        "## Make it again",
        _fenced("sh", [description.export_command(_FOLDER)]),
        "`gguf2ir.json` has the library versions and all other details.",
    ]
    return "\n\n".join(blocks) + "\n"


def _front_matter(
    model: GgufModel, description: Description, result: ExportResult
) -> dict[str, str | list[str] | None]:
    own_tags = [tag for tag in _texts(model, "general.tags") if not _NOT_OF_THE_EXPORT.fullmatch(tag)]
    languages = [code for code in _texts(model, "general.languages") if re.fullmatch("[a-z]{2,3}|multilingual", code)]
    return {
        **_licence(model),
        **_base_model(model, "finetune" if description.manifest.get("adapters") else "quantized"),
        "language": languages,
        "library_name": "openvino",
        "pipeline_tag": "image-text-to-text" if result.projector else _PIPELINE_TAGS.get(result.task or ""),
        "tags": list(dict.fromkeys(["openvino", "gguf2ir", *own_tags])),
    }


def _licence(model: GgufModel) -> dict[str, str]:
    """The Hub takes an identifier such as apache-2.0, or else "other" with a name in the same style and a link."""
    given, name, link = (model.text(f"general.license{key}").strip() for key in ("", ".name", ".link"))
    is_identifier = re.fullmatch(r"[a-z0-9][a-z0-9.+_-]{0,50}", given.lower())
    name = "-".join(re.findall(r"[a-z0-9.]+", (name or ("" if is_identifier else given)).lower()))[:_LONGEST_ITEM]
    return {
        "license": given.lower() if is_identifier else "other" if given or name else "",
        "license_name": name,
        "license_link": link if re.fullmatch(r"https://[\w.~:/?#@&+=%-]{1,500}", link, re.ASCII) else "",
    }


def _base_model(model: GgufModel, relation: str) -> dict[str, str | list[str]]:
    """`general.base_model` names what the source was trained from, so the source's own repository comes first."""
    if own := _REPOSITORY.fullmatch(model.text("general.source.repo_url")):
        return {"base_model": [own[1]], "base_model_relation": relation}
    if pinned := model.provenance.pinned_origin:
        return {"base_model": [pinned.partition("@")[0]], "base_model_relation": relation}
    count = min(model.integer("general.base_model.count") or 0, _MOST_ITEMS)
    found = (_REPOSITORY.fullmatch(model.text(f"general.base_model.{number}.repo_url")) for number in range(count))
    return {"base_model": [match[1] for match in found if match]}


def _texts(model: GgufModel, key: str) -> list[str]:
    values = model.metadata.get(key)
    texts = [x for x in values if isinstance(x, str)] if isinstance(values, list | tuple) else []
    return [text for text in texts if text.isprintable() and 0 < len(text) <= _LONGEST_ITEM][:_MOST_ITEMS]


def _facts(source: SourceRecord, result: ExportResult) -> Iterator[tuple[str, str]]:
    yield "Source", _code(source["origin"])
    if revision := source["revision"]:
        yield "Revision", _code(revision)
    if digests := source["sha256"]:
        yield "SHA-256 of the source", ", ".join(map(_code, digests))
    yield "Architecture", _code(result.architecture)
    if result.task:
        yield "Made for", f"the {result.device}, with the profile {_code(str(result.profile))}"
        yield "Weights", f"{result.bits_per_weight:.2f} bits each"
        yield "Context", f"{result.context_length:,} tokens"
        loss = result.verification["summary"] if result.verification else "not measured"
        yield "Loss against the source in llama.cpp", loss


def _text(text: str) -> str:
    return text if re.fullmatch(r"([A-Za-z0-9 -]|(?<=\d)\.(?=\d))+", text) else _code(text)


def _code(text: str) -> str:
    fence = _fence(text, shortest=1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{_one_line(text)}{padding}{fence}"


def _fenced(language: str, lines: list[str]) -> str:
    fence = _fence(" ".join(lines), shortest=3)
    return "\n".join([fence + language, *map(_one_line, lines), fence])


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
