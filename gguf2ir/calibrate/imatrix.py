"""Importance matrices as `llama-imatrix` writes them: GGUF, or the older `.dat` format."""

import math
import struct
from pathlib import Path

import numpy as np

from gguf2ir.calibrate.importance import Importance
from gguf2ir.errors import OptionError, SourceError, UnsupportedModelError
from gguf2ir.source import GgufModel, open_gguf

_SQUARES, _COUNTS = ".in_sum2", ".counts"
# The older format counts chunks, not tokens, and does not record their size. This is llama-imatrix's default.
_CHUNK_TOKENS = 512

# The sum of squares for each column, of each matrix of a stack in turn; one count of tokens, or one for each matrix.
_Sums = tuple[np.ndarray, np.ndarray]


@np.errstate(all="ignore")  # Damaged numbers are refused, once they have been read.
def read_imatrix(path: Path, model: GgufModel) -> dict[str, Importance]:
    """Refuses a file that was made for another model, as far as names and sizes can show it."""
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        entries = _read_gguf(path) if is_gguf else _read_dat(path)
    except OSError as error:
        raise OptionError(f"Cannot read the importance matrix {path}: {error.strerror}.") from error
    except (SourceError, UnsupportedModelError) as error:
        raise OptionError(f"Cannot read the importance matrix: {error}") from error
    shared = [name for name in entries if name in model.tensors]
    if not shared:
        raise OptionError(f"The importance matrix {path} names no tensor of this model; it was made for another.")
    return {name: _importance(path, name, model.tensors[name].shape, *entries[name]) for name in shared}


def _importance(path: Path, name: str, shape: tuple[int, ...], squares: np.ndarray, tokens: np.ndarray) -> Importance:
    matrices, columns = math.prod(shape[:-2]), shape[-1]
    if squares.size != matrices * columns or tokens.size not in (1, matrices):
        raise OptionError(
            f"The importance matrix {path} was made for another model: it has {squares.size} values "
            f"for {name}, which needs {matrices * columns}."
        )
    if not all(((numbers >= 0) & (numbers <= np.finfo(np.float32).max)).all() for numbers in (squares, tokens)):
        raise OptionError(f"The importance matrix {path} is damaged: {name} has negative or non-finite values.")
    squares = squares.reshape(matrices, columns)
    # The older format gives all columns one value for an expert that saw no token.
    tokens = np.where(np.ptp(squares, axis=1) > 0, tokens, 0)
    return Importance((squares / np.maximum(tokens, 1)[:, None]).astype(np.float32), tokens)


def _read_gguf(path: Path) -> dict[str, _Sums]:
    with open_gguf(path) as file:

        def numbers(name: str) -> np.ndarray:
            if name not in file.tensors or file.tensors[name].type_name != "F32":
                raise OptionError(f"The importance matrix {path} is damaged: {name} is missing, or is not F32.")
            return file.tensor_bytes(name).view("<f4").copy()

        names = [name.removesuffix(_SQUARES) for name in file.tensors if name.endswith(_SQUARES)]
        if not names:
            raise OptionError(f"{path} is a GGUF file, but not an importance matrix; llama-imatrix writes those.")
        return {name: (numbers(name + _SQUARES), numbers(name + _COUNTS)) for name in names}


def _read_dat(path: Path) -> dict[str, _Sums]:
    """i32 entries; for each: i32 length, name, i32 chunks, i32 values, and f32 values (mean square times chunks)."""
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(count: int) -> bytes:
            if not 0 < count <= size - file.tell():
                raise OptionError(f"{path} is not an importance matrix from llama-imatrix, or it is cut short.")
            return file.read(count)

        entries = {}
        for _ in range(*struct.unpack("<i", take(4))):
            name = take(*struct.unpack("<i", take(4))).decode(errors="replace")
            chunks, count = struct.unpack("<2i", take(8))
            squares = np.frombuffer(take(4 * count), "<f4").astype(np.float64)
            entries[name] = squares * _CHUNK_TOKENS, np.array([(chunks or 1) * _CHUNK_TOKENS])
    return entries
