"""Parts of the data where errors gather: searched for in one half, and confirmed in the other."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer

SHARES = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
MAX_CANDIDATES, BEAM = 8, 48
MAX_SEARCHED, MAX_COLUMNS = 10_000, 256
MIN_EVIDENCE, SECOND_CONDITION = 4.0, 3.0  # in nats
PLENTY = 15.0  # nats
N_SCREENED = 24  # The sparse columns that enter each round of the search.
LEVELS = (0.0, 0.25, 0.5)  # of a sparse column's largest value


@dataclass(frozen=True)
class Condition:
    """A threshold on a column of the dense features or, if ``is_sparse``, of the sparse ones."""

    column: int
    above: bool
    threshold: float
    is_sparse: bool = False

    def holds(self, features: np.ndarray, sparse_features: sparse.csr_array) -> np.ndarray:
        values = (
            sparse_features[:, [self.column]].toarray()[:, 0] if self.is_sparse else features[:, self.column]
        )
        return np.asarray((values > self.threshold) == self.above)


@dataclass(frozen=True, eq=False)
class Slice:
    """``members`` marks all the rows. The rate and the corrected p-value come from those that the search never saw."""

    conditions: tuple[Condition, ...]
    members: np.ndarray
    error_rate: float
    p_value: float


def _evidence(wrong: np.ndarray, size: np.ndarray, total_wrong: float, total: float) -> np.ndarray:
    """The log-likelihood ratio of a higher error rate inside than outside, against one rate for all."""

    def likelihood(k: np.ndarray | float, n: np.ndarray | float) -> np.ndarray:
        rate = np.clip(k / np.maximum(n, 1), 0, 1)
        return np.asarray(-n * (special.entr(rate) + special.entr(1 - rate)))

    ratio = (
        likelihood(wrong, size)
        + likelihood(total_wrong - wrong, total - size)
        - likelihood(total_wrong, total)
    )
    return np.where(wrong * total > total_wrong * size, ratio, 0)


def _conditions(
    columns: np.ndarray, values: np.ndarray, is_sparse: bool
) -> tuple[list[Condition], np.ndarray]:
    """The thresholds to try on ``values``, ``(columns, rows)``, and where each holds, ``(conditions, rows)``."""
    conditions, holds = [], []
    for column, x in zip(columns.tolist(), values, strict=True):
        thresholds = np.unique([*np.quantile(x, 1 - np.array(SHARES), method="lower"), x.min()])
        for threshold, above in itertools.product(thresholds[thresholds < x.max()].tolist(), (True, False)):
            conditions.append(Condition(column, above, threshold, is_sparse))
            holds.append((x > threshold) == above)
    return conditions, np.array(holds, np.float32).reshape(len(conditions), values.shape[1])


def _dense_columns(features: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """All of them, or those that correlate most with the errors."""
    likeness = abs((errors - errors.mean()) @ features) / features.std(0).clip(min=1e-30)
    return np.sort(np.argsort(-likeness)[:MAX_COLUMNS])


def _above_levels(features: sparse.csc_array) -> list[sparse.csc_array]:
    """For each of the ``LEVELS``, 1 in the cells that lie above it."""
    columns = np.repeat(np.arange(features.shape[1]), np.diff(features.indptr))
    largest = np.zeros(features.shape[1], features.dtype)
    np.maximum.at(largest, columns, features.data)
    marks = ((features.data > level * largest[columns]).astype(np.float32) for level in LEVELS)
    return [sparse.csc_array((data, features.indices, features.indptr), features.shape) for data in marks]


def _sparse_columns(levels: Sequence[sparse.csc_array], errors: np.ndarray, left: np.ndarray) -> np.ndarray:
    """The columns that best divide the errors of the rows that are ``left``, at any of the levels."""
    weights = np.stack([errors * left, left], 1).astype(np.float32)
    total_wrong, total = float(errors[left].sum()), int(left.sum())
    wrong, size = np.stack([(level.T @ weights).T for level in levels], 1).astype(float)
    evidence = np.maximum(
        _evidence(wrong, size, total_wrong, total),
        _evidence(total_wrong - wrong, total - size, total_wrong, total),
    ).max(0)
    best = np.argsort(-evidence, kind="stable")[:N_SCREENED]
    return best[evidence[best] > 0]


def _best(
    holds: np.ndarray, columns: np.ndarray, costs: np.ndarray, errors: np.ndarray, min_size: int
) -> tuple[list[int], float]:
    """One or two of the conditions ``holds``, ``(conditions, rows)``, and the evidence less their ``costs``."""
    total_wrong, total = float(errors.sum()), len(errors)

    def merits(parents: np.ndarray, parent_costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, wrong = (parents @ holds.T).astype(float), ((parents * errors) @ holds.T).astype(float)
        evidence = (_evidence(wrong, size, total_wrong, total) - parent_costs[:, None] - costs).clip(min=0)
        evidence *= (size >= min_size) & (size <= total / 2)
        # Evidence alone favours a wide slice that holds the failing group among others. A user needs the group
        # itself, so where there is plenty, some is traded for a higher error rate. The rate is shrunk, or a
        # lucky part of the group would beat the whole.
        excess = (wrong - size * total_wrong / total).clip(min=0) / (size + 3 * min_size)
        return evidence * excess ** (2 if loose.max() > PLENTY else 0.5), evidence

    loose = _evidence(holds @ errors, holds.sum(1), total_wrong, total) - costs
    (merit,), (evidence,) = merits(np.ones((1, total), np.float32), np.zeros(1))
    chosen, best, found = [int(merit.argmax())], merit.max(), evidence[merit.argmax()]
    order = np.argsort(-loose, kind="stable")
    beam = order[np.sort(np.unique(columns[order], return_index=True)[1])[:BEAM]]
    best *= 1 + SECOND_CONDITION / max(found, 1)
    for _ in range(3):
        merit, evidence = merits(holds[beam], costs[beam])
        first, second = np.unravel_index(merit.argmax(), merit.shape)
        if merit.max() > best:
            chosen, best, found = [int(beam[first]), int(second)], merit.max(), evidence[first, second]
        beam = np.unique(merit.argmax(1))  # Each partner now looks for a better one of its own.
    return chosen, float(found)


def _candidates(
    features: np.ndarray, sparse_features: sparse.csc_array, errors: np.ndarray, min_size: int
) -> list[tuple[Condition, ...]]:
    """Each is the best for the rows that the earlier ones leave."""
    columns = _dense_columns(features, errors)
    dense_conditions, dense_holds = _conditions(columns, features.T[columns], is_sparse=False)
    levels = _above_levels(sparse_features)
    # The best of many columns looks good by chance alone, so a sparse one must beat a dense one by this much.
    sparse_cost = 1 + np.log1p(np.count_nonzero(np.diff(sparse_features.indptr)) / max(1, len(columns)))
    left, candidates = np.ones(len(errors), bool), list[tuple[Condition, ...]]()
    while len(candidates) < MAX_CANDIDATES and left.sum() >= 2 * min_size:
        screened = _sparse_columns(levels, errors, left)
        conditions, holds = _conditions(screened, sparse_features[:, screened].toarray()[left].T, True)
        conditions, holds = dense_conditions + conditions, np.vstack([dense_holds, holds])
        if not conditions:
            break
        is_sparse = np.array([condition.is_sparse for condition in conditions])
        keys = np.array([condition.column for condition in conditions]) + features.shape[1] * is_sparse
        chosen, evidence = _best(
            holds, keys, sparse_cost * is_sparse, errors[left].astype(np.float32), min_size
        )
        if evidence < MIN_EVIDENCE:
            break
        candidates.append(tuple(conditions[number] for number in chosen))
        outside = ~holds[chosen].all(0)
        left[left], dense_holds = outside, dense_holds[:, outside]
    return candidates


def _p_value(errors: np.ndarray, inside: np.ndarray) -> float:
    """Fisher's exact test or, for shares of errors, Mann and Whitney's."""
    if inside.all() or not inside.any() or not np.ptp(errors):
        return 1.0
    if np.isin(errors, (0, 1)).all():
        return float(stats.hypergeom.sf(errors[inside].sum() - 1, len(errors), errors.sum(), inside.sum()))
    return float(stats.mannwhitneyu(errors[inside], errors[~inside], alternative="greater").pvalue)


def held_out_half(n_rows: int, seed: int) -> np.ndarray:
    return np.asarray(
        np.random.default_rng([seed, n_rows]).permutation(n_rows) >= min(n_rows // 2, MAX_SEARCHED)
    )


def find_slices(
    features: np.ndarray,
    errors: np.ndarray,
    held_out: np.ndarray,
    alpha: float,
    min_size: int,
    counted: np.ndarray | bool = True,
    sparse_features: sparse.csr_array | None = None,
) -> tuple[list[Slice], int]:
    """The confirmed slices, worst first, and the number that were tried, by which each p-value is multiplied.

    A slice is tested without the rows of those confirmed before it, so that it is no mere echo of them. Only
    the ``counted`` rows are evidence. The others are their copies. ``sparse_features`` are more columns,
    never negative, of which there may be thousands.
    """
    searched, tested = ~held_out & counted, held_out & counted
    if sparse_features is None:
        sparse_features = sparse.csr_array((len(errors), 0))
    candidates = _candidates(
        features[searched], sparse_features[searched].tocsc(), errors[searched], max(2, min_size // 2)
    )
    confirmed, left = [], tested.copy()
    for conditions in candidates:
        members = np.all([condition.holds(features, sparse_features) for condition in conditions], 0)
        p_value = len(candidates) * max(_p_value(errors[rows], members[rows]) for rows in (left, tested))
        if p_value <= alpha and members.sum() >= min_size:
            confirmed.append(Slice(conditions, members, float(errors[members & held_out].mean()), p_value))
            left &= ~members
    return sorted(confirmed, key=lambda each: -each.error_rate), len(candidates)


def failing_words(
    documents: Sequence[Iterable[str]],
    errors: np.ndarray,
    held_out: np.ndarray,
    alpha: float,
    min_size: int,
    counted: np.ndarray | bool = True,
) -> list[tuple[str, int, float, float]]:
    """By the same protocol, single words: each with its examples' number, their error rate and the p-value."""
    binarizer = MultiLabelBinarizer(sparse_output=True)
    holds = binarizer.fit_transform(documents).tocsc()
    searched, tested = ~held_out & counted, held_out & counted
    seen, own = holds[searched], errors[searched]
    evidence = _evidence(seen.T @ own, np.ravel(seen.sum(0)), own.sum(), len(own))
    tried = [column for column in np.argsort(-evidence)[:MAX_CANDIDATES] if evidence[column] >= MIN_EVIDENCE]
    found = []
    for column in tried:
        members = holds[:, [column]].toarray()[:, 0] > 0
        p_value = len(tried) * _p_value(errors[tested], members[tested])
        if p_value <= alpha and members.sum() >= min_size:
            rate = float(errors[members & held_out].mean())
            found.append((str(binarizer.classes_[column]), int(members.sum()), rate, p_value))
    return sorted(found, key=lambda row: row[3])


def against_confidence(
    errors: np.ndarray, confidence: np.ndarray, members: np.ndarray
) -> tuple[float, float]:
    """The error rate that confidence alone foresees in a slice, and the p-value of the slice's excess over it.

    It is the score test for adding the slice to a logistic regression on a broken line in the confidence's rank.
    """
    n_pieces = int(np.clip(len(errors) // 40, 2, 20))
    places = n_pieces * stats.rankdata(confidence)[:, None] / len(errors)
    design = (1 - abs(places - np.arange(n_pieces + 1))).clip(min=0)
    both = np.tile(design, (2, 1)), np.repeat([1, 0], len(errors)), np.r_[errors, 1 - errors]
    expected = LogisticRegression(C=30, max_iter=1000).fit(*both).predict_proba(design)[:, 1]
    root = np.sqrt(expected * (1 - expected))
    own = members - design @ np.linalg.lstsq(design * root[:, None], members * root, rcond=None)[0]
    spread = np.linalg.norm(own * (root if np.isin(errors, (0, 1)).all() else errors - expected))
    return float(expected[members].mean()), float(
        stats.norm.sf(own @ (errors - expected) / max(spread, 1e-12))
    )
