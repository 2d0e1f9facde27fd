"""Targets that are settled example by example, as one readout for each padded batch."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import stack_padded
from ..data.batch import Batch
from ..data.feed import Feed
from ..model.outputs import output_tensor
from .case import Fitted, cases
from .goals import Goal, Intact, Structured, Tag, Token, one_each
from .targets import Readout, as_readout
from .tasks import Margin

PREDICTION = object()  # As a target: each example's own prediction, as in ``compare``.
ONE_ROW = ("classes", "score", "similarity")


@torch.no_grad()
def _readout(fit: Fitted, part: Feed, batch: Batch, target: Any, n_examples: int) -> Readout:
    """For a batch whose ``origin`` gives its examples' places among all ``n_examples``."""
    model, local = fit.reader.tap.model, replace(batch, origin=torch.arange(len(batch)))
    is_own = any(
        isinstance(x, Tag | Token | Margin) for x in (target if isinstance(target, list) else [target])
    )
    if isinstance(target, Structured):
        readout = target.settle(Intact(None, local, model(local), fit.modality)).readout
    elif target is PREDICTION and model.facts.task in ONE_ROW:
        values = output_tensor(model(local))
        readout = as_readout(values.argmax(1) if values.ndim == 2 else None, len(values))
    elif target is PREDICTION or is_own:
        targets = one_each(None if target is PREDICTION else target, n_examples)
        readout = _each_goal([case.goal for case in cases(fit, part, [targets[i] for i in batch.origin])])
    else:
        return as_readout(target, n_examples)
    return lambda output, rows: readout(
        output, replace(rows, origin=torch.searchsorted(batch.origin, rows.origin))
    )


def _each_goal(goals: list[Goal]) -> Readout:
    def readout(output: Any, batch: Batch) -> Tensor:
        present, own = batch.origin.unique(return_inverse=True)
        alike = replace(batch, origin=torch.zeros_like(batch.origin))
        return torch.stack([goals[i].readout(output, alike) for i in present])[own, torch.arange(len(batch))]

    return readout


def by_batch(
    measure: Callable[[Feed, Batch, Readout], tuple[Tensor, ...]],
    fit: Fitted,
    feed: Feed,
    target: Any,
    baselines: Any,
) -> list[Tensor]:
    """Each of ``measure``'s results for all the examples, in their order.

    Baselines with a row for each example are shaped like one padded batch of them all, so then there is one.
    """
    count, found, order = len(feed.examples), [], []
    is_whole = isinstance(baselines, tuple | Mapping) or getattr(baselines, "ndim", 0) > 1
    for places, part in [(np.arange(count), feed)] if is_whole else feed.parts():
        batch = replace(part.whole(), origin=torch.from_numpy(places).long())
        found.append(measure(part, batch, _readout(fit, part, batch, target, count)))
        order.append(batch.origin)
    results = [stack_padded(list(parts))[torch.cat(order).argsort()] for parts in zip(*found, strict=True)]
    if not (finite := results[0].isfinite().flatten(1).all(1)).all():
        warnings.warn(
            f"{int((~finite).sum())} examples give NaN or infinity, first example {int(finite.int().argmin())}. "
            "Remove or repair them.",
            stacklevel=4,
        )
    return results
