"""Replace the tokenizer and the chat template of an export, and keep its weights and compiled blobs."""

import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.config import CONFIG_NAME
from gguf2ir.folder.manifest import CARD_NAME, GENERATION_NAME, MANIFEST_NAME, SourceRecord, list_files, write_json
from gguf2ir.options import flag_of
from gguf2ir.parts.tokenizer import PART_NAME, Tokenizer
from gguf2ir.pipeline.record import Record, notice_keys
from gguf2ir.results import ExportResult
from gguf2ir.runtime.export import Export
from gguf2ir.vision.families import CONTRACTS

_TOKENIZER_SETTINGS = ("tokenizer", "chat_template")
_REPLACED = (
    *(MANIFEST_NAME, CARD_NAME, CONFIG_NAME, GENERATION_NAME, "tokenizer*.json", "openvino_*tokenizer.*"),
    *("chat_template*.jinja", "additional_chat_templates/*"),
)


def replace_tokenizer(record: Record) -> ExportResult:
    staging, reporter, given = record.staging, record.source.reporter, record.options.settings()
    export = Export.open(staging.output, needed="openvino_model")
    earlier = export.manifest
    if others := given.keys() - {*_TOKENIZER_SETTINGS, "tokenizer_only", "verify"}:
        cause = f"--tokenizer-only keeps the model in {staging.output} as it is"
        raise OptionError(cause, f"leave out {flag_of(min(others))}")
    for name in (earlier["settings"].keys() - given.keys()) & {*_TOKENIZER_SETTINGS}:
        raise OptionError(
            f"The export was made with {flag_of(name)} {earlier['settings'][name]}",
            "give that option again, or export the whole model to return to the GGUF's own",
        )
    _require_same_source(earlier["source"], record.source_record(), staging.output)
    image_tokens = CONTRACTS[earlier["projector"]["model_type"]].tokens if export.takes_images else ()
    tokenizer = Tokenizer(record.source, record.options, export.task, export.context_length, image_tokens)
    staging.require_room(2 * tokenizer.size())
    tokenizer.write(staging.folder, reporter)
    kept = _carry_over(earlier["files"], staging.output, staging.folder)
    staging.keep(staging.output / name for name in kept)
    write_json(staging.folder / CONFIG_NAME, tokenizer.config(export.json(CONFIG_NAME)))

    codes = dict(zip(earlier["notices"], earlier["notice_codes"], strict=False))
    codes = {text: code for text, code in codes.items() if not code.startswith(f"{PART_NAME}.")}
    codes |= {text: code for text, code in reporter.codes.items() if code.startswith(f"{PART_NAME}.")}
    settings = earlier["settings"] | {name: given[name] for name in _TOKENIZER_SETTINGS if name in given}
    changes = tokenizer.facts() | notice_keys(codes) | {"settings": dict(sorted(settings.items()))}
    reporter.notice("The tokenizer and the chat template were replaced, and the weights were kept.", code="retokenized")
    return record.write(earlier | changes, kept)  # type: ignore[arg-type]


def _require_same_source(recorded: SourceRecord, given: SourceRecord, folder: Path) -> None:
    keys = ["sha256"] if recorded["sha256"] else ["name", "architecture", "tensor_bytes"]
    if any(recorded.get(key) != given.get(key) for key in keys):
        raise OutputError(
            f"The model in {folder} was exported from {recorded['origin']}, and this source is another file; give that "
            "one, with --tokenizer or --chat-template for what should change, or choose another folder."
        )


def _carry_over(names: Sequence[str], old: Path, new: Path) -> list[str]:
    """Returns the files that stay. A draft's subfolder has copies of tokenizer files, which are renewed."""
    written, kept = list_files(new), []
    for name in names:
        if any(fnmatchcase(name, pattern) for pattern in _REPLACED):
            continue
        if (own_name := Path(name).name) in written:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(new / own_name, new / name)
        else:
            kept.append(name)
    return kept
