"""How the model of a folder marks up its replies."""

from gguf2ir.errors import OutputError
from gguf2ir.folder.manifest import TEMPLATE_NAME
from gguf2ir.runtime.export import Export
from gguf2ir.tokenizer.chat.markup.record import stored_syntax
from gguf2ir.tokenizer.chat.replies import ReplyFormat
from gguf2ir.tokenizer.chat.request import Written
from gguf2ir.tokenizer.chat.sandbox import UnusableError, learn_in_sandbox
from gguf2ir.tokenizer.huggingface import CONFIG_NAME, JSON_NAME


def reply_format(export: Export) -> ReplyFormat:
    """As stored at export. For an earlier folder or an edited template it is learnt now, in about a second."""
    if not (template := export.text(TEMPLATE_NAME)):
        return ReplyFormat()
    stored = stored_syntax(export.manifest["tokenizer"].get("reply_format"), template)
    try:
        return ReplyFormat(stored or learn_in_sandbox(_written(export, template)))
    except UnusableError as error:
        raise OutputError(f"{export.folder / TEMPLATE_NAME} is not usable ({error})", "correct it") from error


def _written(export: Export, template: str) -> Written:
    added, config = export.json(JSON_NAME).get("added_tokens", ()), export.json(CONFIG_NAME)
    ends, shown = export.generation.get("eos_token_id"), export.manifest["tokenizer"]["preserved_token_ids"]
    return Written(
        template,
        tokens={name: config[name] for name in ("bos_token", "eos_token", "pad_token") if name in config},
        stops=tuple(each["content"] for each in added if each["id"] in (ends if isinstance(ends, list) else [ends])),
        hidden=tuple(each["content"] for each in added if each["special"] and each["id"] not in shown),
    )
