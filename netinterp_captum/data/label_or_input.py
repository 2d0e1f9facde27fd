"""Whether the last item of what a data set or an iterator yields is a label, or a part of the example."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.labels import number, plain
from ..base.sampling import subsample
from .columns import is_array, with_arrays
from .examples import Examples
from .intake import BatchEncoder

N_TEXTS, N_ARRAYS = 200, 32  # How many examples are looked at.
MAX_CLASSES = 50
LABEL_NAME = re.compile(r"label|target|tag|^y(_|$)")
PER_POSITION_NAME = re.compile(r"mask|_ids$|_embeds$|^past")


def _unclear(last: Any) -> ValueError:
    shown = f"an array of shape {tuple(last.shape)}" if is_array(last) else f"{last!r:.40}"
    return ValueError(
        f"It is not clear whether the last item of each tuple, such as {shown}, is a label or an input of the "
        "model. Tell fit with last_is_label=True or False. In any call, you can pass a list that holds only the "
        "model's inputs, and give the labels separately."
    )


def _is_one_list(item: Any) -> bool:
    """Words, token ids or a chat's messages."""
    kinds = (Number, Mapping, str) if len(item) > 3 else (Number, Mapping)
    return isinstance(item, list) and any(all(isinstance(part, kind) for part in item) for kind in kinds)


def _are_the_labels(lasts: Sequence[Any], labels: Sequence[Any]) -> bool:
    """Whether the last items are the given labels, perhaps under other names."""
    pairs = set(zip(map(plain, lasts), labels, strict=True))
    is_one_to_one = len(pairs) == len({last for last, _ in pairs}) == len(set(labels))
    return all(last == label for last, label in pairs) or (is_one_to_one and len(pairs) < len(labels))


def _is_mask(first: Any, last: Any) -> bool:
    """Zeros and ones for the positions of ``first``, with all the zeros at one end."""
    if not (is_array(first) and is_array(last) and last.ndim == 1 and len(last) > 1):
        return False
    if len(last) not in (first.shape[0], first.shape[-1]) or getattr(last.dtype, "kind", "b") not in "biuf":
        return False
    values = torch.as_tensor(last).double()
    return bool(((values == 0) | (values == 1)).all() and values.diff().abs().sum() <= 1)


def _has_token_types(item: Sequence[Any]) -> bool:
    """Whether the item is ids, a mask, and types that go from 0 to 1 at most once."""
    if len(item) != 3 or not _is_mask(item[0], item[1]) or getattr(item[2], "shape", None) != item[1].shape:
        return False
    types = torch.as_tensor(item[2])[torch.as_tensor(item[1]).bool()].tolist()
    return set(types) <= {0, 1} and types == sorted(types) and types[:1] == [0]


def _text_is_label(lasts: Sequence[str], labels: Sequence[Any] | None, takes_it: bool) -> bool:
    repeats = len(set(lasts)) <= min(MAX_CLASSES, len(lasts) / 2)
    is_short = np.mean([len(last.split()) for last in lasts]) <= 2
    looks_like_a_label = (repeats and is_short) or all(number(last) is not None for last in lasts)
    if labels is not None and list(lasts) == list(map(str, labels)):
        return True
    if looks_like_a_label:
        if labels is None or not takes_it or _are_the_labels(lasts, labels):
            return True
    elif labels is not None or not (repeats or is_short):
        return False
    elif not takes_it:
        return True
    raise _unclear(lasts[0])


def _array_is_label(items: Sequence[Any], labels: Sequence[Any] | None, parameter: str | None) -> bool:
    """``parameter`` is the model's optional one that the last item would fill, if its name is known."""
    first, last, lasts = items[0][0], items[0][-1], [item[-1] for item in items]
    if labels is not None and list(map(plain, lasts)) == list(labels):
        return True
    if all(_is_mask(item[0], item[-1]) for item in items):
        return False
    if all(map(_has_token_types, items)) and (parameter is None or re.search("type|segment", parameter)):
        return False
    if is_array(first) and is_array(last) and first.shape == last.shape != (1,):
        is_copy = all(plain(item[0]) == plain(item[-1]) for item in items[:2])
        are_tags = not torch.as_tensor(last).is_floating_point() and (
            labels is None or isinstance(labels[0], tuple)
        )
        is_clear = is_copy or are_tags
    elif parameter is None or PER_POSITION_NAME.search(parameter):
        is_clear = True
    elif labels is not None:
        is_clear = _are_the_labels(lasts, labels)
    else:
        is_clear = "len" not in parameter or is_array(last) or 0 in lasts
    if not is_clear:
        raise _unclear(last)
    return True


def _can_encode(modality: BatchEncoder, example: Any) -> bool:
    try:
        modality.encode([example])
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
    return True


def ends_in_a_label(examples: Examples, modality: BatchEncoder, n_extra: int) -> bool:
    """Decide by what the model takes beside its ``n_extra`` additional arguments and then by the values, or refuse."""
    item = with_arrays(next(iter(examples)))
    if not isinstance(item, tuple | list) or len(item) < 2:
        return True
    if _is_one_list(item):
        return False
    intake, parameter = modality.direct_intake(), None
    if intake is not None:  # The tuple's items are the model's arguments.
        if len(item) + n_extra <= intake.n_required:
            return False
        if len(item) + n_extra <= len(intake.positional):
            parameter = intake.positional[len(item) - 1]
        has_room = intake.takes_more if parameter is None else not LABEL_NAME.search(parameter)
        if not has_room:
            return True
    are_texts = all(isinstance(part, str) for part in item) and not os.path.isfile(item[0])
    may_be_an_input = is_array(item[-1]) or (parameter is not None and isinstance(item[-1], Number | Tensor))
    if not (are_texts or (may_be_an_input and _can_encode(modality, tuple(item)))):
        return True
    indices = subsample(examples.indices, N_TEXTS if are_texts else N_ARRAYS)
    items = [with_arrays(examples[index]) for index in indices]
    labels = None if examples.labels is None else list(map(examples.given_label, indices))
    if are_texts:
        return _text_is_label([str(item[-1]) for item in items], labels, _can_encode(modality, tuple(item)))
    return _array_is_label(items, labels, parameter)
