"""Targets that are settled example by example, as one readout for a padded batch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..attribution.goals import Intact, Margin, Structured, Tag, Token
from ..attribution.targets import Readout, as_readout, output_tensor
from ..data.batch import Batch
from ..data.feed import Feed
from .case import Fitted, cases


def batch_readout(fit: Fitted, feed: Feed, target: Any) -> Readout:
    """Any target as the readout of ``feed.whole()``, the examples in one padded batch."""
    if isinstance(target, Structured):
        whole = feed.whole()
        with torch.no_grad():
            return target.settle(Intact(None, whole, fit.reader.tap.model(whole), fit.modality)).readout
    if not any(
        isinstance(own, Tag | Token | Margin) for own in (target if isinstance(target, list) else [target])
    ):
        return as_readout(target, len(feed.examples))
    return _each_goal(fit, feed, target)


@torch.no_grad()
def prediction_readout(fit: Fitted, feed: Feed) -> Readout:
    """Each example's prediction, as in ``compare``, as the readout of ``feed.whole()``."""
    model = fit.reader.tap.model
    if output_tensor(model(feed.first())).ndim == 3:
        return _each_goal(fit, feed, None)
    values = torch.cat([output_tensor(model(part)) for part in feed.whole().split(feed.batch_size)])
    return as_readout(values.argmax(1) if values.ndim == 2 else None, len(values))


def _each_goal(fit: Fitted, feed: Feed, target: Any) -> Readout:
    goals = [case.goal for case in cases(fit, replace(feed, show_progress=False), target)]

    def readout(output: Any, batch: Batch) -> Tensor:
        present, own = batch.origin.unique(return_inverse=True)
        alike = replace(batch, origin=torch.zeros_like(batch.origin))
        return torch.stack([goals[i].readout(output, alike) for i in present])[own, torch.arange(len(batch))]

    return readout
