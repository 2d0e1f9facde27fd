"""Every node's effect, estimated by a gradient."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...data.batch import Batch
from ...explain.balanced import InPlaceInSight, balanced
from ...explain.case import Case
from ...explain.feature_maps import blanked_copies, pull
from ...explain.gradients import recording_gradients
from ...explain.shares import Shares
from ...model.hook_point import run_edited
from .nodes import TracedLayer


def _gradients(case: Case, layers: Sequence[TracedLayer]) -> list[dict[int, Tensor]]:
    """The balanced and the plain gradient at each depth that has one, the input's too, from one forward pass."""
    joined: dict[int, Tensor] = {}

    def join(depth: int, values: Tensor) -> Tensor:
        joined[depth] = values + anchor
        return joined[depth]

    def run(batch: Batch) -> Tensor:
        hook_points = {layer.fit.hook_point: depth for depth, layer in enumerate(layers)}
        edits = {
            hook_point: partial(join, depth)
            for hook_point, depth in hook_points.items()
            if hook_point.model.facts.layer_gradient
        }
        with InPlaceInSight():
            return case.target.value(
                run_edited(edits, batch) if edits else case.hook_point.model(batch), batch
            ).sum()

    with recording_gradients():
        # One leaf behind the input and every layer, since a layer need not lie on the way from any other.
        anchor = torch.zeros((), requires_grad=True)
        if case.hook_point.model.facts.input_gradient:
            target = case.continuous.call(run, case.batch, (join(-1, case.ends()[1]),))
        else:
            target = run(case.batch)
        if not (joined and target.requires_grad):
            return [{}, {}]
        with balanced(target, anchor):
            by_rules = pull(target, list(joined.values()))
        plain = pull(target, list(joined.values()))
    return [dict(zip(joined, gradients, strict=True)) for gradients in (by_rules, plain)]


def with_estimates(case: Case, layers: Sequence[TracedLayer], nodes: pd.DataFrame) -> pd.DataFrame:
    """Each node's part times the gradient at it, or NaN where there is none. They only choose what is measured."""
    nodes = nodes.assign(estimate=np.nan, plain_estimate=np.nan)
    for column, gradients in zip(("estimate", "plain_estimate"), _gradients(case, layers), strict=True):
        for depth, gradient in gradients.items():
            if depth < 0:
                (stop,) = blanked_copies(case)
                nodes.loc[nodes.depth < 0, column] = case.per_feature((gradient * stop.step)[0])
                continue
            layer, units = layers[depth], nodes[nodes.depth == depth][:-1]
            slopes = gradient.reshape(layer.rows.shape).to(layer.rows).where(layer.live, 0)
            shares = Shares.at(layer.dictionary, layer.rows, slopes, layer.latent_codes)
            # The last is for ALL.
            by_cell = torch.cat([shares.units, shares.units.sum(0)[None]]).cpu().numpy()
            remainder = float(shares.remainder.sum())
            nodes.loc[nodes.depth == depth, column] = np.append(by_cell[units.cell, units.unit], remainder)
    return nodes
