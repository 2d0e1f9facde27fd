"""Highlights and heat maps land where the scores are."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from netinterp_captum import Excerpt
from netinterp_captum.units.excerpts import Prototype
from netinterp_captum.viz.examples import drawable, unit_prototypes
from netinterp_captum.viz.highlights import HighlightedText, highlight
from netinterp_captum.viz.style import shorten


def test_pictures_are_cropped_as_the_model_saw_them(spots):
    for unit in spots.units:
        for prototype, shown in unit_prototypes(unit, unit.prototypes):
            seen = np.asarray(spots.modality.picture(prototype.example), float)
            assert abs(np.asarray(shown.image) - seen).mean() < 8
            left, top, right, bottom = np.multiply(shown.peak, 96).astype(int)
            assert seen[top:bottom, left:right, unit.index].mean() > 140
            veil = np.asarray(shown.heat_map)[..., 3]
            assert np.unravel_index(veil.argmin(), veil.shape) == prototype.position


@pytest.mark.parametrize("n_prefix", [0, 1, 5])
def test_a_vision_transformers_class_and_register_tokens_are_skipped(n_prefix):
    weights = np.concatenate([np.full(n_prefix, np.nan), np.eye(16)[6]])
    prototype = Prototype(
        0, 1.0, Image.new("RGB", (120, 80)), n_prefix + 6, None, Excerpt(box=(60, 20, 80, 40), kind="picture")
    )
    shown = drawable(prototype, weights)
    assert shown.peak == (0.5, 0.25, 0.75, 0.5) and shown.image.size == (80, 80)


@pytest.mark.parametrize(("rows", "columns"), [(2, 8), (8, 2), (3, 5)])
def test_a_grid_of_patches_follows_from_the_box_of_one(rows, columns):
    """Oblong patches lie on a square picture, and leave its last pixels unread."""
    across, down, last = 120 // columns, 120 // rows, rows * columns
    box = (120 - across, 120 - down, 120, 120)
    prototype = Prototype(0, 1.0, Image.new("RGB", (127, 127)), last, None, Excerpt(box=box, kind="picture"))
    shown = drawable(prototype, np.r_[np.nan, np.eye(last)[-1]])
    assert shown.heat_map.size == (columns, rows) and shown.image.size == (120, 120)


def test_a_units_box_holds_the_cells_around_its_peak_that_are_nearly_as_high():
    weights = np.array([[0.9, 0, 0, 0], [0, 0, 0.8, 1], [0, 0.2, 0.9, 0], [0, 0, 0, 0]])
    prototype = Prototype(0, 1.0, Image.new("RGB", (80, 80)), (1, 3), excerpt=Excerpt(kind="picture"))
    assert drawable(prototype, weights).peak == (0.5, 0.25, 1, 0.75)


def test_an_image_file_is_shown_until_it_moves(spots, tmp_path):
    unit, path = spots.units[0], tmp_path / "spot.PNG"
    best = unit.prototypes[0]
    best.example.save(path)
    on_disk = replace(best, example=str(path), excerpt=replace(best.excerpt, text=path.name))
    assert unit_prototypes(unit, [on_disk])[0][1].image.size == (96, 96)
    path.unlink()
    assert drawable(on_disk) == HighlightedText(after=[("spot.PNG", 0)])


def test_wide_characters_count_twice_when_a_name_is_shortened():
    assert [shorten(name, 7) for name in ("a  b\nc", "abcdefg", "abcdefgh", "日本語の名前")] == [
        "a b c",
        "abcdefg",
        "abcdef…",
        "日本語…",
    ]


def test_a_long_text_is_cut_between_words_around_its_peak():
    text = "alpha " * 500 + "PEAK" + " omega" * 500
    shown = highlight(text, [((3000, 3004), 9)], (3000, 3004))
    words = "".join(run for run, _ in (*shown.before, *shown.peak, *shown.after)).split()
    assert shown.peak == [("PEAK", 9)] and len(words) < 70
    assert set(words[1:-1]) == {"alpha", "PEAK", "omega"} and words[0] == words[-1] == "…"


@pytest.mark.parametrize("glyph", ["👩‍🔬", "👍🏽", "e\N{COMBINING ACUTE ACCENT}"])
def test_a_glyph_of_several_tokens_is_not_split(glyph):
    marks = [((2 + at, 3 + at), 9 - 4 * at) for at in range(len(glyph))]
    assert highlight(f"a {glyph} b", marks, (2, 3)).peak == [(glyph, 9)]
