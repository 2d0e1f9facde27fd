"""Shares in the output, by unit or by group of neurons, for all of a feed's examples."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from .case import Fitted
from .inputs import baseline_batch, default_blanks
from .readouts import PREDICTION, by_batch
from .shares import Attribution
from .targets import Readout
from .tasks import Margin


def unit_shares(
    fit: Fitted,
    feed: Feed,
    target: Any,
    baselines: Any,
    *,
    method: str,
    per: str,
    n_steps: int,
    batch_size: int,
    show_progress: bool,
) -> list[Tensor]:
    """The shares of ``LayerConceptGraph.attribute``, then the convergence deltas if the method has them."""
    tap = fit.reader.tap
    dictionary = (
        Dictionary.of_membership(np.arange(tap.width), tap.width) if per == "neuron" else fit.units.groups
    )
    if method == "code":
        dictionary, target = fit.units.dictionary, Margin() if target is None else target
    if method == "gradient" and baselines is not None:
        raise ValueError(
            'method="gradient" uses no baselines. Leave them out, or choose method="conductance".'
        )

    def measure(part: Feed, batch: Batch, readout: Readout) -> tuple[Tensor, ...]:
        run = Attribution(fit.reader, dictionary, readout, per != "example", batch_size, show_progress)
        if method == "code":
            return run.ledger(batch, n_steps)
        if method != "conductance":
            return (run.ablation(batch, baselines) if method == "ablation" else run.gradient(batch),)
        blanks = default_blanks(fit.modality, part, batch) if baselines is None else [None]
        paths = [run.conductance(batch, baseline_batch(batch, baselines, each), n_steps) for each in blanks]
        return tuple(torch.stack(parts).mean(0) for parts in zip(*paths, strict=True))

    shares, *deltas = by_batch(measure, fit, feed, target, baselines)
    if method == "ablation" and shares.numel() and shares.abs().max() < 1e-7:
        hint = "If the model uses another of the layer's outputs, choose it with Site(layer, output=...)."
        warnings.warn(f"No ablation changed the output. {hint}", stacklevel=4)
    return [shares if per == "example" else tap.layout.for_user(shares), *deltas]


def unit_drops(
    fit: Fitted,
    feed: Feed,
    dictionary: Dictionary,
    target: Any,
    baselines: Any,
    batch_size: int,
    show_progress: bool,
) -> Tensor:
    """The output's drop ``(examples, units)`` without each of the dictionary's units."""

    def measure(_: Feed, batch: Batch, readout: Readout) -> tuple[Tensor]:
        run = Attribution(fit.reader, dictionary, readout, False, batch_size, show_progress)
        return (run.ablation(batch, baselines),)

    return by_batch(measure, fit, feed, PREDICTION if target is None else target, baselines)[0]
