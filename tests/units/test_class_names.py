"""What has no words is named after classes only as far as its examples bear that out."""

import pytest

from netinterp_captum.units.class_names import class_terms, names_of_labels


@pytest.mark.parametrize(
    ("classes", "n_classes", "expected"),
    [
        (["cat"] * 8 + ["dog", "cow", "hen", "owl"], 9, (["cat"], "")),
        (["cat", "dog"] * 6, 9, (["cat", "dog"], "")),
        (["cat", "dog"] * 6, 2, ([], "shared across classes")),
        (["owl", *["cat", "dog"] * 4, "cow", "hen", "eel"], 9, ([], "shared across classes")),
        (["cat"] * 9, 1, ([], "")),
        (["cat", None, None], 9, ([], "")),
        ([0.3, 0.1, 0.2], 9, ([], "")),
    ],
)
def test_a_name_from_classes(classes, n_classes, expected):
    assert class_terms(classes, n_classes) == expected


def test_labels_take_the_models_names_only_if_they_agree_with_its_predictions():
    names, predictions = {0: "tench", 1: "goldfish", 7: "cat", 8: "dog"}, {0: "cat", 1: "dog", 2: "dog"}
    assert names_of_labels({0: 7, 1: 8, 2: 7, 3: -1}, predictions, names) == {7: "cat", 8: "dog"}
    assert names_of_labels({0: 0, 1: 1, 2: 0}, predictions, names) == {}
    assert names_of_labels({0: "n01", 1: "n02", 2: "n01"}, predictions, names) == {}
    assert names_of_labels({0: 0, 1: 5}, {}, names) == {}
