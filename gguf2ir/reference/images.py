"""An image as libmtmd gives it to the language model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gguf2ir import late

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


@dataclass(frozen=True, eq=False)
class Image:
    embeddings: np.ndarray  # a row for each token; deepstack features follow the embedding
    positions: np.ndarray  # [4, tokens], from 0: time, row, column and an unused one
    span: int  # the positions that it takes up, which with M-RoPE are fewer than its tokens
    two_way: bool  # its tokens attend to each other in both directions
    start: int = 0  # the number of tokens before it

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)

    def positions_of(self, length: int) -> np.ndarray:
        """[4, length], for all tokens of the prompt that holds the image."""
        rows = np.tile(np.arange(length), (4, 1))
        rows[:, self.start : self.end] = self.start + self.positions
        rows[:, self.end :] += self.span - len(self.embeddings)
        rows[3] = 0
        return rows


def lay_out(session: "Session", projector: Path, pixels: np.ndarray, embeddings: np.ndarray) -> Image:
    """Asks libmtmd how it would decode these embeddings of the image. This runs in the child."""
    with late.mtmd.Mtmd(session, projector) as mtmd:
        chunk, positions = mtmd.chunk(pixels), np.tile(np.arange(len(embeddings)), (4, 1))
        if late.mtmd_cpp.mtmd_decode_use_mrope(mtmd.handle):
            places = (late.mtmd_cpp.mtmd_decoder_pos * len(embeddings))()
            late.mtmd_cpp.mtmd_helper_image_get_decoder_pos(
                late.mtmd_cpp.mtmd_input_chunk_get_tokens_image(chunk), 0, places
            )
            positions = np.array([(place.t, place.y, place.x, place.z) for place in places]).T
        two_way = late.mtmd_cpp.mtmd_decode_use_non_causal(mtmd.handle, chunk)
        return Image(embeddings, positions, late.mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk), two_way)


def cuts_outside(image: Image | None, cuts: Iterable[int]) -> list[int]:
    """Of the places where a prompt is cut into pieces, those that leave the image whole."""
    return [cut for cut in cuts if image is None or not image.start < cut < image.end]
