"""Images as people have them."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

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


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [*((mode, "tiff") for mode in ("L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB")), ("1", "png")],
)
def test_every_mode_of_8_bits_or_fewer(tmp_path, mode, suffix):
    steps = np.uint8([[0, 255] if mode == "1" else [0, 102, 204, 255]])
    grey = Image.fromarray(steps).convert("RGB")
    (grey.convert("P").convert(mode) if mode == "PA" else grey.convert(mode)).save(path := tmp_path / f"steps.{suffix}")
    np.testing.assert_allclose(read_image(path)[0].T, steps.repeat(3, 0).astype(int), atol=2)


def test_a_16_bit_pgm_and_a_16_bit_png_with_a_transparent_value(tmp_path):
    (tmp_path / "scan.pgm").write_bytes(b"P2 3 1 1023 0 512 1023")
    np.testing.assert_array_equal(read_image(tmp_path / "scan.pgm")[0, :, 0], [0, 128, 255])
    Image.fromarray(np.uint16([[0, 1, 0x8000]])).save(tmp_path / "scan.png", transparency=1)
    np.testing.assert_array_equal(read_image(tmp_path / "scan.png")[0, :, 0], [0, 255, 128])


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (1, 1), RED).save(tmp_path / "photo.png", icc_profile=swapped)
    np.testing.assert_allclose(read_image(tmp_path / "photo.png")[0, 0], BLUE, atol=2)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_values_without_a_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "data.tiff")
    with pytest.raises(OptionError, match="no fixed range"):
        read_image(tmp_path / "data.tiff")


@pytest.mark.parametrize(("kept", "cause"), [(slice(8, None), "is not an image"), (slice(80), "truncated")])
def test_a_damaged_file(tmp_path, kept, cause):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "photo.png")
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(OptionError, match=cause):
        read_image(path)
