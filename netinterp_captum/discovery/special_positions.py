"""Which special positions, such as ``[CLS]`` or an attention sink, stand apart from the ordinary ones in a layer.

The modality gives each position a role. Here a sample of rows decides which roles get an offset of their own.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.roles import FIRST, ORDINARY
from ..base.tensors import precise_device, unit_length
from ..dictionary.offsets import Offsets

MAX_ROLES = 8
MIN_ROWS, SPECIAL_ROWS, ORDINARY_ROWS = 8, 256, 2048
RIDGE = 0.03
MIN_RECALL, MAX_CONFUSION = 0.9, 0.01
SINK_DISTANCE = 4


def _mean(rows: Tensor, chosen: Tensor) -> Tensor:
    blocks = zip(rows.split(1024), chosen.split(1024), strict=True)
    dtype = torch.float64 if precise_device(rows) == rows.device else torch.float32
    return (sum(block[wanted].to(dtype).sum(0) for block, wanted in blocks) / chosen.sum()).float()


def _first(rows: Tensor, chosen: Tensor, count: int) -> Tensor:
    return rows[chosen.nonzero()[:count, 0]]


def special_means(rows: Tensor, roles: Tensor, min_distance: float = 0) -> tuple[Tensor, dict[int, Tensor]]:
    """The mean of the ordinary rows, and that of each of the commonest special roles.

    A role counts if its mean is ``min_distance`` times as far from the ordinary mean as the ordinary rows are.
    """
    is_ordinary = roles == ORDINARY
    special_roles, counts = roles[~is_ordinary].unique(return_counts=True)
    if is_ordinary.sum() < 2:
        is_ordinary = torch.ones_like(is_ordinary)
    mean, spread = _mean(rows, is_ordinary), _first(rows, is_ordinary, ORDINARY_ROWS).var(0).sum().sqrt()
    means: dict[int, Tensor] = {}
    for role in special_roles[counts.argsort(descending=True, stable=True)].tolist():
        role_mean = _mean(rows, roles == role)
        # A text's first word is an ordinary one, unless the model parks its attention there.
        needed = max(min_distance, 1) if role == FIRST else min_distance
        if torch.dist(role_mean, mean) >= needed * spread:
            means[role] = role_mean
        if len(means) == MAX_ROLES:
            break
    return mean, means


def _ridge_classifier(means: Tensor, groups: list[Tensor]) -> Offsets:
    """Ridge regression on each group's indicator, in its dual form."""
    points = functional.pad(unit_length(torch.cat(groups) - means[0]), (0, 1), value=1.0)
    targets = torch.from_numpy(np.eye(len(groups)).repeat([len(group) for group in groups], 0))
    kernel = (points @ points.T).cpu().double() + RIDGE * torch.eye(len(points))
    weights = torch.linalg.solve(kernel, targets).float().to(points.device).T @ points
    return Offsets(means, means, weights[:, :-1].contiguous(), weights[:, -1].contiguous())


def _recall(offsets: Offsets, rows: Tensor, kind: int) -> float:
    return float((offsets.kinds(rows) == kind).float().mean())


def find_offsets(rows: Tensor, roles: Tensor) -> Offsets:
    """From shuffled rows: an offset for each special role whose rows a linear classifier can recognise."""
    if (roles == ORDINARY).sum() < MIN_ROWS:
        return Offsets.single(_mean(rows, torch.ones(len(rows), dtype=torch.bool)))
    mean, means = special_means(rows, roles)
    ordinary = _first(rows, roles == ORDINARY, ORDINARY_ROWS)
    groups = {role: _first(rows, roles == role, SPECIAL_ROWS) for role in means}
    kept = [role for role in means if len(groups[role]) >= MIN_ROWS]
    while kept:
        training = [ordinary[::2], *(groups[role][::2] for role in kept)]
        offsets = _ridge_classifier(torch.stack([mean, *(means[role] for role in kept)]), training)
        failed = [
            role
            for kind, role in enumerate(kept, 1)
            if _recall(offsets, groups[role][1::2], kind) < MIN_RECALL
            or _recall(offsets, ordinary[1::2], kind) > MAX_CONFUSION
        ]
        if not failed:
            return offsets
        kept.remove(failed[-1])
    return Offsets.single(_mean(rows, (roles == ORDINARY) | (roles == FIRST)))


def find_sinks(rows: Tensor, roles: Tensor) -> tuple[Offsets, list[int]]:
    """Offsets for the attention sinks alone, which lie far from all other rows, and those sinks' roles."""
    mean, means = special_means(rows, roles, SINK_DISTANCE)
    sinks = {
        role: role_mean
        for role, role_mean in means.items()
        if _recall(Offsets.nearest(torch.stack([mean, role_mean])), rows[roles == role], 1) >= MIN_RECALL
    }
    return Offsets.nearest(torch.stack([mean, *sinks.values()])), list(sinks)
