"""The ``"balanced"`` method: the balanced gradient, on an example and on partly blanked copies of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .balanced import InPlaceInSight, balanced
from .case import Case
from .fallback import by_omission, has_gradient
from .findings import Finding
from .gradients import NoGradient, recording_gradients

MOST_BLANKED = 0.5

pull: Callable[..., tuple[Tensor, ...]] = partial(
    torch.autograd.grad, retain_graph=True, materialize_grads=True
)


@dataclass(frozen=True, eq=False)
class Pass:
    """One call of the model, whose backward passes are balanced.

    Attributes:
        points: The copies' main input, ``(copies, ...)``.
        layer: The activations, joined to both the points and the target.
        target: The target, summed over the copies.
        unknown: The operations on the way that have no rule.
    """

    points: Tensor
    layer: Tensor
    target: Tensor
    unknown: list[str]


@contextmanager
def balanced_pass(case: Case, keep: np.ndarray) -> Iterator[Pass]:
    """On copies of the example with only the features that ``keep``, ``(copies, features)``, marks."""
    with recording_gradients():
        copies = case.variants(torch.from_numpy(keep))
        points = case.continuous.values(copies)[0]
        points = points.to(torch.promote_types(points.dtype, torch.float32), copy=True).requires_grad_()
        case.meter.forward += len(keep)
        with InPlaceInSight():
            layer, targets = case.continuous.call(case.layer_and_target, copies, (points,))
        with balanced(target := targets.sum(), points) as unknown:
            if unknown is None:
                raise NoGradient(
                    "No gradient leads from the output to the input: the model detaches it, or runs under no_grad. "
                    'Use a method that needs none, such as "lime" or "omission".'
                )
            yield Pass(points, layer, target, unknown)


def draw_copies(n_features: int, n_samples: int, seed: int) -> np.ndarray:
    """``(n_samples, features)``: what each copy keeps. The first keeps all, and each later one less."""
    if n_samples < 1:
        raise ValueError(f"n_samples must be at least 1, not {n_samples}.")
    n_blanked = np.round(MOST_BLANKED * n_features * np.arange(n_samples) / n_samples)
    return np.random.default_rng(seed).permuted(np.arange(n_features) >= n_blanked[:, None], axis=1)


def averaged(
    case: Case, seed: int, n_samples: int, gradients: Callable[[Pass], list[Tensor]]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """``(maps, features)`` and any flags: each of the ``gradients`` at the points, times the features."""
    maps, unknown = [], set()
    for side in case.sides() if n_samples > 1 else [case]:
        start, end = side.ends()
        # A blank token's vector means something of its own, which only a pass that has seen it can weigh.
        step = end if n_samples == 1 and case.continuous.tables else end - start
        keep, total = draw_copies(side.n_features, n_samples, seed), np.zeros(())
        for first in range(0, n_samples, case.batch_size):
            with balanced_pass(side, keep[first : first + case.batch_size]) as run:
                found = gradients(run)
                total = total + np.array([side.per_feature(each.sum(0) * step[0]) for each in found])
                unknown.update(run.unknown)
        maps.append(total / n_samples)
    return np.concatenate(maps, 1), (f"has no rule for {', '.join(sorted(unknown))}",) * bool(unknown)


def by_balanced(case: Case, seed: int, n_samples: int = 1) -> Finding:
    if not has_gradient(case):
        return by_omission(case)

    def gradients(run: Pass) -> list[Tensor]:
        case.meter.backward += len(run.points)
        return list(pull(run.target, run.points))

    (scores,), flags = averaged(case, seed, n_samples, gradients)
    return Finding(scores, flags=flags)
