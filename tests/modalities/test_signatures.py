"""A modality's constructor shows only what users pass."""

import inspect

import pytest

from netinterp_captum import BagOfWords, Images, Tabular, Text


@pytest.mark.parametrize(
    ("modality", "expected"),
    [
        (Text, ["tokenizer", "max_length", "split_into_words"]),
        (Images, ["preprocess", "mode", "regions"]),
        (Tabular, ["feature_names", "baseline"]),
        (BagOfWords, ["vectorizer"]),
    ],
)
def test_no_private_field_is_an_argument(modality, expected):
    assert list(inspect.signature(modality).parameters) == expected
