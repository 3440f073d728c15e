"""Exports a tiny projector alone. libmtmd asks only that the language model be as wide, so one serves all kinds."""

from dataclasses import dataclass
from pathlib import Path

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.encoder import embed_image
from gguf2ir.source import open_gguf
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.embeddings import embedding_error, exported_embeddings
from gguf2ir.vision.encoder import Encoder, plan_encoder
from gguf2ir.vision.families import FAMILIES
from gguf2ir.vision.projector import Projector
from gguf2ir.weights import load_profile
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_projectors import write_tiny_projector

F32 = Backend("model").properties


@dataclass
class Exported:
    folder: Path
    projector: Projector
    encoder: Encoder
    llama: LlamaProcess

    def expected(self, pixels):
        return self.llama.call(embed_image, self.projector.file.paths[0], pixels, {})

    def error(self, pixels):
        found = exported_embeddings(self.folder, self.encoder.adapter, pixels, "CPU", F32)
        return embedding_error(self.expected(pixels), found)


def export_encoder(llama, folder, kind, profile="cpu", deepstack=0, **options):
    folder.mkdir(exist_ok=True)
    width = WIDTH // (1 + deepstack)
    path = write_tiny_projector(folder / "mmproj.gguf", kind, width=width, deepstack=deepstack, **options)
    projector = Projector(open_gguf(path), kind, next(iter(FAMILIES[kind].model_types.values())))
    encoder = plan_encoder(projector, llama, load_profile(profile), Reporter())
    encoder.save(folder, Reporter())
    return Exported(folder, projector, encoder, llama)
