"""Image files, as the RGB bytes that VLMPipeline takes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gguf2ir.errors import OptionError


def read_image(path: Path) -> np.ndarray:
    """[height, width, 3], as a viewer shows it: upright, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Converting would clip it.
                image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except Image.UnidentifiedImageError as error:
        raise OptionError(f"{path} is not an image that Pillow reads; save it as JPEG, PNG or WebP.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OptionError(f"Cannot read the image {path}: {str(error).rstrip('.')}.") from error
    return np.array(on_white.convert("RGB"))
