"""The tokenizer, the chat template and the generation config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf2ir.folder.config import token_ids
from gguf2ir.folder.manifest import TokenizerRecord
from gguf2ir.opened import Opened
from gguf2ir.options import Options
from gguf2ir.parts.part import Facts, Part, vocabulary_bytes
from gguf2ir.progress import PartReporter, Reporter
from gguf2ir.tokenizer.export import write_tokenizer

PART_NAME = "tokenizer"


@dataclass
class Tokenizer(Part):
    source: Opened
    options: Options
    task: str
    context_length: int | None
    image_tokens: Sequence[str] = ()
    record: TokenizerRecord | None = None  # once it is written

    def write(self, folder: Path, reporter: Reporter) -> None:
        self.record = write_tokenizer(
            self.source.model,
            folder,
            self.source.llama,
            PartReporter(reporter, PART_NAME),
            task=self.task,
            context_length=self.context_length,
            tokenizer=self.options.tokenizer,
            chat_template=self.options.chat_template,
            image_tokens=self.image_tokens,
        )

    def facts(self) -> Facts:
        return {"tokenizer": self.record}

    def config(self, so_far: Facts) -> Facts:
        ids = token_ids(self.record) if self.record else {}
        return so_far | ids | {key: so_far[key] | ids for key in so_far.keys() & {"text_config"}}

    def size(self) -> int:
        return vocabulary_bytes(self.source.model)
