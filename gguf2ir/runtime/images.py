"""Image files, as the RGB bytes that VLMPipeline takes."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from gguf2ir.errors import OptionError

# Pillow hands some others to programs such as Ghostscript.
_WEB_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def read_image(path: Path) -> np.ndarray:
    """[height, width, 3], as a viewer shows it: upright, and on white where it is transparent."""
    return _read(path, str(path), None, math.inf)


def decode_image(data: bytes, name: str, most_pixels: int) -> np.ndarray:
    """The same for an image from a stranger."""
    return _read(io.BytesIO(data), name, _WEB_FORMATS, most_pixels)


def _read(file: Path | io.BytesIO, name: str, formats: tuple[str, ...] | None, most_pixels: float) -> np.ndarray:
    try:
        with Image.open(file, formats=formats) as stored:
            if stored.width * stored.height > most_pixels:
                raise ValueError(f"it has {stored.width * stored.height:,} pixels, and {most_pixels:,} are allowed")
            image = _in_srgb(_in_8_bits(ImageOps.exif_transpose(stored), stored.format))
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    except Image.UnidentifiedImageError as error:
        raise OptionError(f"{name} is not an image that Pillow reads; save it as JPEG, PNG or WebP.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise OptionError(f"Cannot read the image {name}: {str(error).rstrip('.')}.") from error
    return np.array(on_white.convert("RGB"))


def _in_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """Pillow's own conversion would clip the others. It opens a 16-bit PGM as 32 bits."""
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format == "PPM"):
        values = np.array(image)
        opaque = values != image.info.get("transparency", -1)
        return Image.fromarray(np.dstack([values >> 8, 255 * opaque]).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range, so save it with 8 or 16 bits")
    return image


def _in_srgb(image: Image.Image) -> Image.Image:
    """With alpha."""
    plain = image.convert("RGBA")
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        assert converted
        converted.putalpha(plain.getchannel("A"))
        return converted
    return plain
