"""A latent without words is named after labels only as far as its examples bear that out."""

import pytest

from netinterp_captum.units.naming import latent_name


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        (["cat"] * 8 + ["dog", "cow", "hen", "owl"], "mostly on cat"),
        (["cat", "dog"] * 6, "mostly on cat / dog"),
        (["owl", *["cat", "dog"] * 4, "cow", "hen", "eel"], "shared, strongest on owl"),
        ([0.3, 0.1, 0.2], ""),
        ([], ""),
    ],
)
def test_a_name_from_labels(labels, name):
    assert latent_name([], list, lambda word: 1.0, labels) == name
