"""A user's concept as a linear reading of rows, learned from examples that hold it somewhere and others that do not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..base.roles import FIRST, ORDINARY
from ..dictionary.definition import Definition

N_FOLDS, ROUNDS = 4, 3
MAX_ROWS, MAX_ROLES = 2048, 8
MIN_SHRINKAGE = 1e-3
SURE, NEAR_THE_SUREST = 3.0, 0.3  # standard errors, and a share of the most
MAX_TRACES, LEFT_OVER = 8, 0.03
CLEAR = 4.0  # A trace's squared length over that of its sampling error.


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """One example's rows. A concept may lie in any that ``counts``; the others are special tokens."""

    rows: Tensor
    roles: np.ndarray
    counts: np.ndarray

    @property
    def counted(self) -> Tensor:
        return self.rows[self.counts]

    @property
    def ordinary(self) -> Tensor:
        plain = self.counts & (self.roles == ORDINARY)
        return self.rows[plain if plain.any() else self.counts]


def _shrinkage(rows: Tensor, gram: Tensor) -> float:
    """Ledoit and Wolf's, from either Gram matrix of the centred rows."""
    lengths, size = rows.square().sum(1), gram.square().sum() / len(rows) ** 2
    noise, signal = (lengths.square().mean() - size) / len(rows), size - lengths.mean() ** 2 / rows.shape[1]
    return float((noise / signal).nan_to_num(1).clamp(MIN_SHRINKAGE, 0.9)) if len(rows) > 2 else 0.9


class _Background:
    """The counterexamples' rows: their mean, their shrunk covariance, and where their special tokens lie."""

    def __init__(self, bags: Sequence[ExampleRows]) -> None:
        rows = torch.cat([bag.ordinary for bag in bags]).double()
        self.mean = rows.mean(0)
        rows = (rows - self.mean)[np.random.default_rng(0).permutation(len(rows))[:MAX_ROWS]]
        roles, counts = np.unique(np.concatenate([bag.roles for bag in bags]), return_counts=True)
        special = [role for role in roles[np.argsort(-counts)][:MAX_ROLES] if role != ORDINARY]
        means = [
            torch.cat([bag.rows[bag.roles == role] for bag in bags]).mean(0) - self.mean for role in special
        ]
        far = [
            x
            for role, x in zip(special, means, strict=True)
            if role != FIRST or x.norm() > 2 * rows.norm(dim=1).mean()
        ]
        self.blind = (
            torch.linalg.qr(torch.stack(far, 1)).Q if far and len(far) < len(self.mean) / 2 else rows[:0].T
        )
        rows = self._seen(rows)
        self.rows, self.is_wide = rows, rows.shape[1] > len(rows)
        gram = rows @ rows.T if self.is_wide else rows.T @ rows
        share = _shrinkage(rows, gram)
        self.ridge = share / (1 - share) * float(rows.square().mean()) * len(rows) or 1.0
        self.factor = torch.linalg.cholesky(gram + self.ridge * torch.eye(len(gram)))

    def _seen(self, vectors: Tensor) -> Tensor:
        return vectors - vectors @ self.blind @ self.blind.T

    def discriminant(self, difference: Tensor) -> Tensor:
        seen = self._seen(difference.double())[:, None]
        if self.is_wide:
            return normalize(seen - self.rows.T @ torch.cholesky_solve(self.rows @ seen, self.factor), dim=0)[
                :, 0
            ].float()
        return normalize(torch.cholesky_solve(seen, self.factor), dim=0)[:, 0].float()


def _peak_rows(bags: Sequence[ExampleRows], weights: Tensor) -> Tensor:
    return torch.stack([(rows := bag.counted)[(rows @ weights).argmax()] for bag in bags])


def _best_cut(yes: Tensor, no: Tensor) -> float:
    """The threshold of the best balanced accuracy, in the widest gap that gives it."""
    values = torch.cat([yes, no]).unique()
    if len(values) < 2:
        return max(float(values[0]), 1e-12)
    cuts = (values[1:] + values[:-1]) / 2
    merit = torch.searchsorted(no.sort().values, cuts) / len(no) - torch.searchsorted(
        yes.sort().values, cuts
    ) / len(yes)
    return max(float(cuts[(values.diff() * (merit >= merit.max() - 1e-6)).argmax()]), 1e-12)


def _peaks(definition: Definition, bags: Sequence[ExampleRows]) -> Tensor:
    return definition.reading(_peak_rows(bags, definition.weights))[:, 0]


def _learn(yes: Sequence[ExampleRows], no: Sequence[ExampleRows]) -> Definition:
    """It starts from the examples' mean rows, and moves to the rows where it peaks for as long as that helps."""
    background = _Background(no)
    mean = background.mean.float()
    averages = [torch.stack([bag.counted.mean(0) for bag in bags]).mean(0) for bags in (yes, no)]
    tried = [background.discriminant(averages[0] - averages[1])]
    for _ in range(ROUNDS if any(len(bag.counted) > 1 for bag in yes) else 0):
        tried.append(background.discriminant(_peak_rows(yes, tried[-1]).mean(0) - mean))

    def separation(weights: Tensor) -> float:
        high, low = (_peak_rows(bags, weights) @ weights for bags in (yes, no))
        return float(((high.mean() - low.mean()) / (high.var() + low.var()).sqrt()).nan_to_num(0))

    weights = max(tried, key=separation)
    direction = normalize(_peak_rows(yes, weights).mean(0) - mean, dim=0)
    if not weights @ direction > 0:
        raise ValueError(
            "The layer gives the examples and the counterexamples the same rows. Choose another layer."
        )
    weights = weights / (weights @ direction)
    high, low = ((_peak_rows(bags, weights) - mean) @ weights for bags in (yes, no))
    spread = max(float((background.rows.float() @ weights).std()), 0.01 * float(high.mean()))
    return Definition(
        direction, weights, -float(weights @ mean), _best_cut(high, low), spread, direction[None]
    )


def _learn_on_few_columns(yes: Sequence[ExampleRows], no: Sequence[ExampleRows]) -> Definition:
    """Columns that differ only a little go along with the concept by chance, or by way of the label."""
    one, other = (torch.cat([bag.rows for bag in bags]) for bags in (yes, no))
    error = (
        one.var(0) / len(one) + other.var(0) / len(other) + torch.cat([one, other]).var(0) / len(one)
    ).sqrt()
    surety = ((one.mean(0) - other.mean(0)).abs() / error).nan_to_num(0)
    kept = surety >= max(min(SURE, most := float(surety.max())), NEAR_THE_SUREST * most)
    found = _learn(*([replace(bag, rows=bag.rows[:, kept]) for bag in bags] for bags in (yes, no)))
    direction, weights = (
        torch.zeros(len(kept)).masked_scatter(kept, x) for x in (found.direction, found.weights)
    )
    return replace(found, direction=direction, weights=weights)


def _place_traces(yes: Sequence[ExampleRows], no: Sequence[ExampleRows]) -> Tensor:
    """Where all examples have the same positions, as pictures do, a concept may look different at each."""
    if len({bag.rows.shape for bag in (*yes, *no)}) > 1 or len(yes[0].rows) == 1:
        return yes[0].rows[:0]
    one, other = (torch.stack([bag.rows for bag in bags]) for bags in (yes, no))
    differences, noise = (
        one.mean(0) - other.mean(0),
        (one.var(0) / len(one) + other.var(0) / len(other)).sum(1),
    )
    _, sizes, axes = torch.linalg.svd(
        differences[differences.square().sum(1) > 4 * CLEAR * noise], full_matrices=False
    )
    is_needed = sizes.square().flip(0).cumsum(0).flip(0) > LEFT_OVER * sizes.square().sum()
    return axes[is_needed][: min(MAX_TRACES, one.shape[2] // 4)]


def _traces(definition: Definition, yes: Sequence[ExampleRows], no: Sequence[ExampleRows]) -> Tensor:
    """A model spreads a concept from where it stands to the other positions, along other directions."""

    def quiet_means(bags: Sequence[ExampleRows], special: bool) -> Tensor:
        parts = (bag.rows[~bag.counts] if special else bag.ordinary for bag in bags)
        quiet = (rows if special else rows[definition.code(rows)[:, 0] == 0] for rows in parts)
        return torch.cat([rows.mean(0, True) if len(rows) else rows for rows in quiet])

    traces = [definition.direction]
    for special in (False, True) if any(len(bag.rows) > 1 for bag in yes) else ():
        one, other = quiet_means(yes, special), quiet_means(no, special)
        if min(len(one), len(other)) > 2:
            noise = one.var(0).sum() / len(one) + other.var(0).sum() / len(other)
            noise = min(noise, (one - other).var(0).sum() / len(one)) if one.shape == other.shape else noise
            if (difference := one.mean(0) - other.mean(0)).square().sum() > CLEAR * noise:
                traces.append(normalize(difference, dim=0))
    return torch.cat([torch.stack(traces), _place_traces(yes, no)])


def learn_definition(
    yes: Sequence[ExampleRows], no: Sequence[ExampleRows], few_columns: bool = False
) -> tuple[Definition, float]:
    """Also its balanced accuracy by cross-validation. The two lists' n-th examples, often twins, share a fold."""
    n_folds, right, readings = min(N_FOLDS, len(yes), len(no)), np.zeros(2), ([], [])  # type: ignore[var-annotated]
    learn = _learn_on_few_columns if few_columns else _learn
    for fold in range(n_folds):
        found = learn(*([bag for i, bag in enumerate(bags) if i % n_folds != fold] for bags in (yes, no)))
        for side, bags in enumerate((yes, no)):
            readings[side].append(peaks := _peaks(found, bags[fold::n_folds]))
            right[side] += int(((peaks > found.threshold) != bool(side)).sum()) / len(bags)
    whole = learn(yes, no)
    whole = replace(whole, threshold=_best_cut(*map(torch.cat, readings)))
    return replace(whole, traces=_traces(whole, yes, no)), float(right.mean())
