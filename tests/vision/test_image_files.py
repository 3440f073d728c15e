"""Images as people have them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from gguf2ir.errors import OptionError
from gguf2ir.runtime.images import read_image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
UPRIGHT = np.array([[RED] * 32] * 32 + [[BLUE] * 32] * 32, np.uint8)


@pytest.mark.parametrize(("suffix", "mode"), [("jpg", "RGB"), ("jpg", "CMYK"), ("webp", "RGB"), ("png", "P")])
def test_a_photo_that_is_stored_on_its_side(tmp_path, suffix, mode):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6  # A viewer turns it clockwise.
    Image.fromarray(np.rot90(UPRIGHT)).convert(mode).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    np.testing.assert_allclose(read_image(path)[8::48], UPRIGHT[8::48].astype(int), atol=8)


def test_transparency_lies_on_white(tmp_path):
    Image.fromarray(np.uint8([[[0, 0, 0, 0], [*RED, 255], [0, 0, 0, 51]]])).save(tmp_path / "logo.png")
    np.testing.assert_array_equal(read_image(tmp_path / "logo.png"), [[WHITE, RED, (204, 204, 204)]])


def test_grey_of_16_bits(tmp_path):
    Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])).save(tmp_path / "scan.png")
    np.testing.assert_array_equal(read_image(tmp_path / "scan.png")[0].T, [[0, 128, 255]] * 3)


@pytest.mark.parametrize(("kept", "cause"), [(slice(8, None), "is not an image"), (slice(80), "truncated")])
def test_a_damaged_file(tmp_path, kept, cause):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "photo.png")
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(OptionError, match=cause):
        read_image(path)
