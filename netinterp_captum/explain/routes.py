"""From units back to the input: what makes a unit fire, and what reaches the output through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..base.rows import Rows
from ..dictionary import Dictionary
from ..modalities import Images
from .case import Case
from .copies import pull
from .fallback import has_gradient
from .gradients import NoGradient, recording_gradients
from .surrogates import require_few_players


def through_units(case: Case, units: Sequence[Dictionary], n_steps: int) -> np.ndarray:
    """``(units, features)``: what each feature adds to the target by way of each unit's part alone.

    The target's gradient is taken at the layer and goes on to the input only through the unit's part, so
    nothing arrives by a skip path or by other units. It is integrated along the straight path from the
    blank input, by the midpoint rule. Each of ``units`` is a dictionary of one unit.
    """
    if n_steps < 1:
        raise ValueError(f"n_steps must be at least 1, not {n_steps}.")
    if not has_gradient(case):
        raise NoGradient(
            "The gradient at the input misses changes in the output, as it does for categories and quantised or "
            'frozen parts. Use to="unit", or compare(..., methods="concepts"), which then remove features instead.'
        )
    if len(sides := case.sides()) > 1:
        return np.concatenate([through_units(side, units, n_steps) for side in sides], 1)
    maps = np.zeros((len(units), case.n_features))
    with recording_gradients():
        start, end = case.ends()
        for alphas in ((torch.arange(n_steps) + 0.5) / n_steps).split(case.batch_size):
            points = torch.cat([start + alpha * (end - start) for alpha in alphas.tolist()]).requires_grad_()
            values, target = case.at(points, case.layer_and_target)
            if not values.requires_grad:  # The layer reads only the model's other inputs.
                break
            case.meter.backward += len(points)
            (at_layer,) = pull(target.sum(), values)
            for scores, unit in zip(maps, units, strict=True):
                (signal,) = pull(unit.shares(values, at_layer).sum(), values)
                if signal.any():
                    case.meter.backward += len(points)
                    (gradient,) = pull(values, points, signal)
                    scores += case.per_feature(gradient.sum(0) * (end - start)[0]) / n_steps
    return maps


def where_units_act(case: Case, dictionary: Dictionary, units: Sequence[int]) -> np.ndarray:
    """``(units + 1, features)`` for a convolutional layer: each unit's share over each region, then the layer's.

    The share is the gradient at the layer times the change in the unit's part from the blank picture's. Deep
    in a network this is far less noisy than gradients at the pixels.
    """
    values, gradient = case.layer_gradients()
    case.meter.forward += 1
    blank = case.tap.read(case.blank())[0].to(values)
    change = dictionary.shares(values, gradient) - dictionary.shares(blank, gradient)
    whole = ((values - blank) * gradient).sum(-1, keepdim=True)
    cells = torch.cat([change[..., list(units)], whole], -1).movedim(-1, 1)
    picture = case.batch.inputs[case.batch.main][0]
    stretched = interpolate(cells, picture.shape[1:])[0] * cells.shape[2:].numel() / picture.numel()
    maps = [case.per_feature(plane.expand_as(picture)) for plane in stretched]
    return np.array(maps)


def has_fine_grid(case: Case) -> bool:
    """Whether the example is a picture, and the layer a grid with a cell or more for each region."""
    if not (isinstance(case.removal, Images) and case.tap.ndim == 4):
        return False
    case.meter.forward += 1
    return case.tap.read(case.batch)[0].shape[1:-1].numel() >= case.n_features


@torch.no_grad()
def into_units(case: Case, scorer: Callable[[Tensor], Tensor], special: bool = False) -> np.ndarray:
    """``(units, features)``: the drop in each unit's score without each feature, where the unit peaks.

    Gradients would not do: a score that ignores the row's length is flat along the path from a zero input.
    With ``special``, the peak may lie at a special token.
    """
    require_few_players(case.n_features)
    reader = case.fit.reader
    intact, own = case.tap.read(case.batch)
    real = replace(reader, pool=None, special=special).rows(np.arange(1), case.batch, intact, own).mask

    def scores(values: Tensor) -> Tensor:
        """``(variants, real positions, units)``. A blanked word keeps its position."""
        rows = Rows.gather(np.arange(len(values)), values, real.repeat(len(values), 0))
        rows = rows if reader.pool is None else rows.pooled(reader.pool)
        return scorer(rows.values).unflatten(0, (len(values), -1))

    if not (real.any() and case.n_features):
        return np.zeros((scorer(intact.reshape(-1, case.tap.width).float()).shape[1], case.n_features))
    peaks, places = scores(intact).max(1, keepdim=True)
    drops = []
    for keep in (~torch.eye(case.n_features, dtype=torch.bool)).split(case.batch_size):
        values = case.tap.read(case.removal.remove(case.batch, case.features, keep))[0]
        drops.append(peaks - scores(values).take_along_dim(places, 1))
    return torch.cat(drops)[:, 0].T.cpu().double().numpy()
