"""Pictures of any mode keep what they show."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from netinterp_captum.base.pictures import converted, for_model, open_picture

RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("darker", [1, 8])
@pytest.mark.parametrize(
    ("white", "dtype"), [(65535, "u2"), (65535, ">u2"), (65535, "i4"), (255, "u2"), (255, "f4"), (1, "f4")]
)
def test_standard_ranges_keep_their_brightness(white, dtype, darker):
    levels = (RAMP // darker * white / 255).astype(dtype)
    np.testing.assert_array_equal(for_model(Image.fromarray(levels), "L"), RAMP // darker)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 1023, "u2"),
        (0, 4095, "u2"),
        (0, 16383, "i4"),
        (-1000, 3000, "i4"),
        (0, 4095, "f4"),
        (0, 1.2, "f4"),
        (-2, 2, "f4"),
    ],
)
def test_other_ranges_are_stretched_or_kept_as_floats(low, high, dtype):
    levels = (low + RAMP / 255 * (high - low)).astype(dtype)
    with pytest.warns(UserWarning, match="no standard range"):
        np.testing.assert_array_equal(for_model(Image.fromarray(levels), "L"), RAMP)
    np.testing.assert_array_equal(for_model(Image.fromarray(levels), "F"), levels)


def test_a_mode_that_would_lose_values_is_refused():
    with pytest.raises(ValueError, match='mode="F"'):
        for_model(Image.fromarray((RAMP / 255).astype("f4")), "I")


def test_twelve_bit_colours_are_refused(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    for name, white in (("twelve.png", 4095), ("sixteen.png", 65535)):
        header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
        pixels = b"IDAT" + zlib.compress(b"\0" + struct.pack(">HHH", white, 0, white))
        (tmp_path / name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND"))))
    assert for_model(tmp_path / "sixteen.png", "RGB").getpixel((0, 0)) == (255, 0, 255)
    with pytest.raises(ValueError, match=r"twelve\.png has 12-bit colours"):
        for_model(tmp_path / "twelve.png", "RGB")


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(2, np.fliplr), (3, np.flip), (6, lambda x: np.rot90(x, -1))]
)
def test_a_photo_is_turned_upright_once(tmp_path, suffix, orientation, turn):
    stored, exif = RAMP[:8].astype("u1"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(stored).convert("RGB").save(path, exif=exif, lossless=True)
    with Image.open(path) as opened:
        forms = [
            path,
            opened,
            opened,
            opened.convert("L"),
            ImageOps.exif_transpose(opened),
            open_picture(path),
        ]
        for form in forms:
            np.testing.assert_array_equal(converted(for_model(form, "RGB"), "L"), turn(stored))


def test_a_photo_that_was_turned_by_hand_stays(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ExifImageWidth: 16, ExifTags.Base.ExifImageHeight: 8}
    path = tmp_path / "photo.jpg"
    Image.fromarray(RAMP[:8].astype("u1")).save(path, exif=exif)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(for_model(opened.rotate(-90, expand=True), "L"), for_model(path, "L"))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_ink_on_a_transparent_ground(mode, ink, ground):
    pixels = np.full((4, 4, len(mode)), ink, "u1")
    pixels[..., -1] = 255 * np.eye(4)
    np.testing.assert_array_equal(converted(Image.fromarray(pixels), "L"), np.where(np.eye(4), ink, ground))


def test_a_damaged_file_is_named(tmp_path):
    path = tmp_path / "half.jpg"
    Image.effect_noise((64, 64), 60).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"half\.jpg"):
        open_picture(path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_several_frames_are_refused_until_one_is_chosen(tmp_path, suffix):
    first, second = (Image.new("L", (4, 4), level) for level in (10, 200))
    path = tmp_path / f"two.{suffix}"
    first.save(path, save_all=True, append_images=[second])
    with Image.open(path) as opened:
        for form in (path, opened):
            with pytest.raises(ValueError, match=rf"two\.{suffix} holds 2 frames"):
                for_model(form, "L")
        assert for_model(opened.copy(), "L").getpixel((0, 0)) == 10
        opened.seek(1)
        assert for_model(opened, "L").getpixel((0, 0)) == 200
    first.save(path)
    with Image.open(path) as closed:
        closed.load()
    assert for_model(closed, "L").getpixel((0, 0)) == 10
