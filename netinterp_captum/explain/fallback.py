"""What stands in for a gradient that would miss part of the model."""

import numpy as np

from . import surrogates
from .case import Case
from .findings import Finding

FLAG = "no usable gradient, so scored by omission"


def has_gradient(case: Case, at_layer: bool = False) -> bool:
    facts = case.tap.model.facts
    has_cells = not case.n_features or bool((case.features.index >= 0).any())
    return facts.layer_gradient if at_layer else facts.input_gradient and has_cells


def by_omission(case: Case, signed: bool = True) -> Finding:
    scores = surrogates.omission(case.feature_game()) if case.n_features else np.zeros(0)
    return Finding(scores if signed else abs(scores), flags=(FLAG,))
