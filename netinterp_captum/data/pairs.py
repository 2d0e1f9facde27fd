"""Whether the last item of what a data set or an iterator yields is a label, or a part of the example."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from ..base.labels import number
from .columns import is_array

N_LOOKED_AT = 200
MAX_CLASSES = 50
REMEDY = (
    "If it is an input, pass a list of the tuples. If it is the label, use labels= or last_is_label=True."
)


def _is_one_list(item: Any) -> bool:
    """Words, token ids or a chat's messages."""
    kinds = (Number, Mapping, str) if len(item) > 3 else (Number, Mapping)
    return isinstance(item, list) and any(all(isinstance(part, kind) for part in item) for kind in kinds)


def _is_like_an_input(first: Any, last: Any) -> bool:
    """A second tensor of measurements, or an attention mask."""
    if not (is_array(first) and is_array(last) and first.shape == last.shape and last.shape != (1,)):
        return False
    values = torch.as_tensor(last).cpu()
    if values.is_floating_point():
        return True
    return bool(
        values.ndim == 1 and values.min() >= 0 and values[0] == 1 and (values.long().diff() <= 0).all()
    )


def ends_in_a_label(item_at: Callable[[int], Any], indices: np.ndarray, given: Sequence[Any] | None) -> bool:
    """``given`` are the labels that came apart from the data. Where it is not clear, a warning says so."""
    first = item_at(indices[0]) if len(indices) else None
    if not isinstance(first, tuple | list) or len(first) < 2:
        return True
    if _is_one_list(first):
        return False
    is_file = isinstance(first[0], str) and os.path.isfile(first[0])
    are_texts = len(first) == 2 and all(isinstance(part, str) for part in first) and not is_file
    if not (are_texts or _is_like_an_input(first[0], first[-1])):
        return True
    some = indices[:: 1 + len(indices) // (N_LOOKED_AT if are_texts else 8)]
    items = [item_at(index) for index in some]
    if not are_texts:
        if all(_is_like_an_input(item[0], item[-1]) for item in items):
            warnings.warn(
                f"Each tuple's last tensor was read as its label, and is not passed on. {REMEDY}",
                stacklevel=2,
            )
        return True
    lasts = [str(item[-1]) for item in items]
    if given is not None:
        return lasts == [str(given[index]) for index in some]
    repeat = len(set(lasts)) <= min(MAX_CLASSES, len(lasts) / 2)
    n_words = np.mean([len(last.split()) for last in lasts])
    if (repeat and n_words <= 2) or all(number(last) is not None for last in lasts):
        return True
    if not repeat and n_words > 2:
        return False
    warnings.warn(
        f"Each pair's second text, such as {lasts[0]!r:.40}, was read as its label. {REMEDY}", stacklevel=2
    )
    return True
