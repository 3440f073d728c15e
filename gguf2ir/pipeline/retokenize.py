"""Replace the tokenizer and the chat template of an export, and keep its weights and compiled blobs."""

import json
import shutil
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.config import CONFIG_NAME, token_ids
from gguf2ir.folder.manifest import (
    MANIFEST_NAME,
    Manifest,
    SourceRecord,
    TokenizerRecord,
    damage_explained,
    list_files,
    write_json,
)
from gguf2ir.pipeline.card import CARD_NAME
from gguf2ir.pipeline.record import Record
from gguf2ir.results import ExportResult
from gguf2ir.vision.families import CONTRACTS

_TOKENIZER_SETTINGS = ("tokenizer", "chat_template")
_REPLACED = (
    *(MANIFEST_NAME, CARD_NAME, CONFIG_NAME, "generation_config.json", "tokenizer*.json", "openvino_*tokenizer.*"),
    *("chat_template*.jinja", "additional_chat_templates/*"),
)

WriteTokenizer = Callable[[str, int, Sequence[str]], TokenizerRecord]  # of the task, context length and image tokens


def replace_tokenizer(record: Record, write_tokenizer: WriteTokenizer) -> ExportResult:
    staging, earlier = record.staging, record.staging.earlier_manifest()
    if others := [name for name in record.settings if name not in (*_TOKENIZER_SETTINGS, "tokenizer_only", "verify")]:
        raise OptionError(
            f"--tokenizer-only keeps the model in {staging.output} as it is; leave out --{others[0].replace('_', '-')}."
        )
    with damage_explained(staging.output):
        _require_same_source(earlier["source"], record.source(), staging.output)
        task, context_length = earlier["task"], earlier["context_length"]
        image_tokens = CONTRACTS[earlier["projector"]["model_type"]].tokens if "projector" in earlier else ()
        notices = set(earlier["notices"]) - set(earlier["tokenizer"].get("notices", ()))
    tokenizer = write_tokenizer(task, context_length, image_tokens)
    kept = _carry_over(earlier["files"], staging.output, staging.folder)
    staging.keep(staging.output / name for name in kept)
    _update_config(staging.output, staging.folder, token_ids(tokenizer))

    manifest: Manifest = earlier | {"tokenizer": tokenizer, "notices": sorted({*notices, *tokenizer["notices"]})}
    if "settings" in earlier:
        settings = {name: value for name, value in earlier["settings"].items() if name not in _TOKENIZER_SETTINGS}
        settings |= {name: value for name, value in record.settings.items() if name in _TOKENIZER_SETTINGS}
        manifest["settings"] = dict(sorted(settings.items()))
        for name in sorted(earlier["settings"].keys() - settings.keys()):
            option = f"--{name.replace('_', '-')} {earlier['settings'][name]}"
            record.reporter.notice(f"The export had {option}, and now has the GGUF's own; to keep it, give it again.")
    record.reporter.notice("The tokenizer and the chat template were replaced, and the weights were kept.")
    return record.write(manifest, kept)


def _require_same_source(recorded: SourceRecord, given: SourceRecord, folder: Path) -> None:
    keys = ["sha256"] if recorded.get("sha256") else ["name", "architecture", "tensor_bytes"]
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


def _update_config(old: Path, new: Path, ids: dict[str, int | None]) -> None:
    try:
        config = json.loads((old / CONFIG_NAME).read_bytes())
        for part in (config, config.get("text_config", {})):
            part.update(ids)
    except (OSError, ValueError, AttributeError) as error:
        raise OutputError(f"Cannot read {old / CONFIG_NAME} ({error}); export the whole model again.") from error
    write_json(new / CONFIG_NAME, config)
