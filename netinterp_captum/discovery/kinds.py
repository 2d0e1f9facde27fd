"""Which special positions get an offset of their own, and how their rows are told from ordinary ones."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base.roles import FIRST, ORDINARY
from ..base.tensors import unit_length
from ..dictionary.offsets import Offsets

MAX_KINDS = 8
MIN_ROWS, ROWS_OF_A_KIND, ORDINARY_ROWS = 8, 256, 2048
RIDGE = 0.03
MIN_RECALL, MAX_CONFUSION = 0.9, 0.01


def _mean(rows: Tensor, chosen: Tensor) -> Tensor:
    blocks = zip(rows.split(1024), chosen.split(1024), strict=True)
    return (sum(block[some].double().sum(0) for block, some in blocks) / chosen.sum()).float()


def _classifier(means: Tensor, groups: list[Tensor]) -> Offsets:
    """Ridge regression on each kind's indicator, in its dual form."""
    points = functional.pad(unit_length(torch.cat(groups) - means[0]), (0, 1), value=1.0)
    targets = torch.eye(len(groups)).repeat_interleave(torch.tensor([len(each) for each in groups]), 0)
    kernel = (points @ points.T).double() + RIDGE * torch.eye(len(points))
    weights = torch.linalg.solve(kernel, targets.double()).float().T @ points
    return Offsets(means, means, weights[:, :-1].contiguous(), weights[:, -1].contiguous())


def find_offsets(rows: Tensor, roles: Tensor) -> Offsets:
    """From shuffled rows and their positions' roles. A role counts if rows that were held out are recognised."""
    ordinary = roles == ORDINARY
    if ordinary.sum() < MIN_ROWS:
        return Offsets.single(_mean(rows, torch.ones_like(ordinary)))
    values, counts = roles[~ordinary].unique(return_counts=True)
    commonest = counts.argsort(descending=True, stable=True)[:MAX_KINDS]
    means = {role: _mean(rows, roles == role) for role in [ORDINARY, *values[commonest].tolist()]}
    groups = {
        role: rows[(roles == role).nonzero()[: ROWS_OF_A_KIND if role else ORDINARY_ROWS, 0]]
        for role in means
    }
    kept = [role for role in means if len(groups[role]) >= MIN_ROWS]
    # A text's first word is an ordinary one, unless the model parks its attention there.
    if FIRST in kept and (means[FIRST] - means[ORDINARY]).square().sum() < groups[ORDINARY].var(0).sum():
        kept.remove(FIRST)
    while len(kept) > 1:
        found = _classifier(torch.stack([means[role] for role in kept]), [groups[role][::2] for role in kept])
        mistaken, *others = (found.kinds(groups[role][1::2]) for role in kept)
        failed = [
            kept[kind]
            for kind, guesses in enumerate(others, 1)
            if (guesses == kind).float().mean() < MIN_RECALL
            or (mistaken == kind).float().mean() > MAX_CONFUSION
        ]
        if not failed:
            return found
        kept.remove(failed[-1])
    return Offsets.single(_mean(rows, ordinary | (roles == FIRST)))
