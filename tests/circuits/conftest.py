"""Fits that the tests of circuits share."""

import pytest

from netinterp_captum import Text, fit_layers
from tests.circuits.plain_hooks import BERT
from tests.circuits.planted import (
    BY_NEURONS,
    planted_fits,
)


@pytest.fixture(scope="session")
def planted():
    return planted_fits(BY_NEURONS)


@pytest.fixture(scope="session")
def bert(example_names):
    names = example_names
    return fit_layers(names["model"], BERT, names["texts"], modality=Text(names["tokenizer"]))
