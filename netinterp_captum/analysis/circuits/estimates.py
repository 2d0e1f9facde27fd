"""Every node's effect, estimated from one backward pass. The estimates only choose what is measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...base.tensors import at_least_float32
from ...data.batch import Batch
from ...explain.balanced import InPlaceInSight, balanced
from ...explain.case import Case
from ...explain.copies import pull
from ...explain.gradients import recording_gradients
from ...model.tap import run_edited
from .stages import Node, Stage


@dataclass(frozen=True, eq=False)
class Estimates:
    """Each part times the gradient at it: ``features``, ``(cells, units)`` for each stage, and the remainders.

    All are NaN where the model has no usable gradient.
    """

    features: np.ndarray
    units: Sequence[np.ndarray]
    remainders: Sequence[float]

    def __getitem__(self, node: Node) -> float:
        if node.kind == "input":
            return float(self.features[node.cell])
        if node.kind == "remainder":
            return self.remainders[node.depth]
        own = self.units[node.depth][:, node.unit]
        return float(own.sum() if node.cell is None else own[node.cell])


def _from_gradients(case: Case, stages: Sequence[Stage], gradients: Sequence[Tensor | None]) -> Estimates:
    *at_layers, at_input = gradients
    units, remainders = [], []
    for stage, gradient in zip(stages, at_layers, strict=True):
        rows, dictionary = stage.rows, stage.dictionary
        if gradient is None:
            units.append(np.full(stage.codes.shape, np.nan))
            remainders.append(np.nan)
            continue
        slope = at_least_float32(gradient).reshape(rows.shape).where(stage.live, 0)
        units.append(dictionary.shares(rows, slope).cpu().numpy())
        remainders.append(
            float(((rows - dictionary.encode(rows).offset) * slope).sum()) - float(units[-1].sum())
        )
    if at_input is None:
        return Estimates(np.full(case.n_features, np.nan), units, remainders)
    blank, intact = case.ends()
    step = intact if case.continuous.tables else intact - blank  # As the "balanced" method weighs them.
    return Estimates(case.per_feature((at_input * step)[0]), units, remainders)


def estimate(case: Case, stages: Sequence[Stage]) -> tuple[Estimates, Estimates]:
    """By the balanced gradient, and by the plain one, which also sees the nodes that act only as gates."""
    usable = [stage.tap.model.facts.layer_gradient for stage in stages]
    usable.append(case.tap.model.facts.input_gradient)
    joined: dict[int, Tensor] = {}
    found: list[dict[int, Tensor]] = [{}, {}]
    with recording_gradients():
        # One leaf behind the input and every layer, since a layer need not lie on the way from any other.
        anchor = torch.zeros((), requires_grad=True)

        def join(depth: int, values: Tensor) -> Tensor:
            joined[depth] = values + anchor
            return joined[depth]

        def run(batch: Batch) -> Tensor:
            edits = {stage.tap: partial(join, depth) for depth, stage in enumerate(stages) if usable[depth]}
            with InPlaceInSight():
                output = run_edited(edits, batch) if edits else case.tap.model(batch)
                return case.goal.readout(output, batch).sum()

        if usable[-1]:
            target = case.continuous.call(run, case.batch, (join(len(stages), case.ends()[1]),))
        else:
            target = run(case.batch)
        if joined and target.requires_grad:
            with balanced(target, anchor):
                found[0] = dict(zip(joined, pull(target, list(joined.values())), strict=True))
            found[1] = dict(zip(joined, pull(target, list(joined.values())), strict=True))
    with torch.no_grad():
        first, second = (
            _from_gradients(case, stages, [each.get(depth) for depth in range(len(usable))]) for each in found
        )
    return first, second
