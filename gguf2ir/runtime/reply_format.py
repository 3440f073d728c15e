"""How the model of a folder marks up its replies."""

from gguf2ir.folder.manifest import TEMPLATE_NAME
from gguf2ir.runtime.export import Export
from gguf2ir.tokenizer.chat.markup.syntax import Around, CallSyntax, Syntax
from gguf2ir.tokenizer.chat.replies import ReplyFormat

_CALLS = CallSyntax('<tool_call>\n{"name": "$NAME", "arguments": ', "}\n</tool_call>", separator="\n")


def reply_format(export: Export) -> ReplyFormat:
    if not export.text(TEMPLATE_NAME):
        return ReplyFormat()
    return ReplyFormat(Syntax((Around("<think>", "</think>"),), calls=(_CALLS,)))
