"""Pictures of any mode keep what they show."""

import numpy as np
import pytest
from PIL import Image

from netinterp_captum.base.pictures import converted, open_picture

RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "levels", [(257 * RAMP).astype("u2"), (257 * RAMP).astype("i4"), (RAMP / 255).astype("f4")]
)
def test_standard_depths(levels):
    np.testing.assert_array_equal(converted(Image.fromarray(levels), "L"), RAMP)


@pytest.mark.parametrize(
    "levels", [RAMP.astype("u2"), (1000 * RAMP - 5000).astype("i4"), (RAMP / 64 - 2).astype("f4")]
)
def test_other_ranges_are_scaled_with_a_warning(levels):
    with pytest.warns(UserWarning, match="standard range"):
        np.testing.assert_allclose(converted(Image.fromarray(levels), "L"), RAMP, atol=1)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_ink_on_a_transparent_ground(mode, ink, ground):
    pixels = np.full((4, 4, len(mode)), ink, "u1")
    pixels[..., -1] = 255 * np.eye(4)
    np.testing.assert_array_equal(converted(Image.fromarray(pixels), "L"), np.where(np.eye(4), ink, ground))


def test_a_damaged_file_is_named_and_lost_frames_are_mentioned(tmp_path):
    (noise := Image.effect_noise((64, 64), 60)).save(path := tmp_path / "half.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"half\.jpg"):
        open_picture(path)
    noise.save(tmp_path / "two.tif", save_all=True, append_images=[noise])
    with pytest.warns(UserWarning, match="several frames"):
        open_picture(tmp_path / "two.tif")
