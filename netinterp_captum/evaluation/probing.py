"""How well labels can be read from units: from the best single one, or by a linear probe of them all."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def _checked(features: ArrayLike, labels: ArrayLike) -> tuple[NDArray, NDArray]:
    features, labels = np.asarray(features, dtype=np.float32), np.asarray(labels)
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise ValueError(
            f"Probing needs (rows, features) values and one label for each row; got shapes {features.shape} "
            f"and {labels.shape}."
        )
    if not np.isfinite(features).all():
        raise ValueError("The values to probe hold NaN or infinity; remove those rows.")
    if pd.isna(labels).any():
        raise ValueError("Some labels are missing (None or NaN); leave those rows out.")
    return features, labels


def _training_half(n_rows: int, groups: ArrayLike | None, seed: int) -> NDArray:
    """A random half of the rows, as a mask. The rows of a group stay together, so none leaks to the test."""
    groups = np.arange(n_rows) if groups is None else np.asarray(groups)
    if groups.shape != (n_rows,):
        raise ValueError(f"groups needs one entry for each of the {n_rows} rows; got shape {groups.shape}.")
    codes, distinct = pd.factorize(groups)
    return np.random.default_rng(seed).permutation(len(distinct))[codes] % 2 == 0


def probe_units(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    min_count: int = 10,
    both_sides: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """For each label, the held-out F1 of the single unit that detects it best.

    The unit, its threshold and the side of the threshold are chosen on half of the rows and tested on the
    other half. Both sides are tried because the sign of an SVD or ICA component means nothing.

    Args:
        scores: Unit scores, ``(rows, units)``.
        labels: One label for each row.
        groups: The sentence or image of each row. A group is never split between the halves.
        min_count: Labels with fewer rows than this in either half are left out.
        both_sides: If false, a unit must detect the label by scoring high.

    Returns:
        A table indexed by label with ``unit``, ``threshold``, ``above`` (the side), ``f1``, ``chance`` (the
        F1 of always answering yes) and ``count`` (test rows).

    Example:
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> int(probe_units(scores, scores[:, 2] > 1).loc[True, "unit"])
        2
    """
    scores, labels = _checked(scores, labels)
    train = _training_half(len(labels), groups, seed)
    codes, names = pd.factorize(labels)
    with suppress(TypeError):  # Enums have no order.
        codes, names = pd.factorize(labels, sort=True)
    n_units = scores.shape[1]
    signed = np.concatenate([scores.T, -scores.T]) if both_sides else scores.T
    order = np.argsort(-signed[:, train], axis=1)
    ranked, ranked_codes = np.take_along_axis(signed[:, train], order, axis=1), codes[train][order]
    # A threshold cannot fall between equal scores.
    can_cut = np.diff(ranked, axis=1, append=np.float32(-np.inf)) < 0
    table = {}
    for code, name in enumerate(names):
        wanted, n_train = codes[~train] == code, (codes[train] == code).sum()
        if not n_units or min(wanted.sum(), n_train) < max(min_count, 1):
            continue
        hits = (ranked_codes == code).cumsum(axis=1, dtype=np.float32)
        half_f1 = hits / np.arange(n_train + 1, n_train + 1 + train.sum(), dtype=np.float32)
        best, cut = np.unravel_index(np.argmax(half_f1 * can_cut), half_f1.shape)
        threshold = float(ranked[best, cut : cut + 2].mean())
        predicted = signed[best, ~train] >= threshold
        table[name] = (
            best % n_units,
            threshold if best < n_units else -threshold,
            best < n_units,
            2 * (predicted & wanted).sum() / (predicted.sum() + wanted.sum()),
            2 * wanted.sum() / (len(wanted) + wanted.sum()),
            wanted.sum(),
        )
    columns = ["unit", "threshold", "above", "f1", "chance", "count"]
    index = pd.Index(list(table), name="label", tupleize_cols=False)
    return pd.DataFrame(list(table.values()), index, columns)


@dataclass(frozen=True)
class ProbeResult:
    """Held-out accuracies: of the probe, of one trained on shuffled labels, and of the commonest label."""

    accuracy: float
    control: float
    majority: float

    @property
    def selectivity(self) -> float:
        """What the features add to what the probe reaches with no information about the labels."""
        return self.accuracy - self.control


def linear_probe(
    features: ArrayLike, labels: ArrayLike, *, groups: ArrayLike | None = None, seed: int = 0
) -> ProbeResult:
    """Logistic regression from a layer's activations, or its units' scores, with a shuffled-label control.

    Args:
        features: ``(rows, neurons)`` activations or ``(rows, units)`` scores.
        labels: One label for each row.
        groups: The sentence or image of each row. A group is never split between training and test.

    Example:
        >>> features = np.random.default_rng(0).normal(size=(400, 5))
        >>> linear_probe(features, features[:, 0] > features[:, 1]).selectivity > 0.3
        True
    """
    features, labels = _checked(features, labels)
    codes = pd.factorize(labels)[0]
    train = _training_half(len(labels), groups, seed)
    if len(np.unique(codes[train])) < 2 or train.all():
        raise ValueError("A probe needs two different labels in its training half; give it more rows.")

    def accuracy(targets: NDArray) -> float:
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-3, max_iter=1000))
        return float(probe.fit(features[train], targets[train]).score(features[~train], targets[~train]))

    return ProbeResult(
        accuracy=accuracy(codes),
        control=accuracy(np.random.default_rng(seed + 1).permutation(codes)),
        majority=float(np.mean(codes[~train] == np.bincount(codes[train]).argmax())),
    )


def correlations(scores: ArrayLike, values: ArrayLike) -> NDArray:
    """``(units,)``: each score's correlation with continuous labels or, of several, the one it follows most."""
    columns, table = pd.DataFrame(list(values), dtype=float), pd.DataFrame(np.asarray(scores, float))  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        by_label = np.nan_to_num([table.corrwith(columns[name]) for name in columns.columns[:100]])
    return np.take_along_axis(by_label, abs(by_label).argmax(0)[None], 0)[0]


@dataclass(frozen=True)
class ValueProbeResult:
    """The held-out correlation of a probe with continuous labels, and of one trained on shuffled labels."""

    correlation: float
    control: float

    @property
    def selectivity(self) -> float:
        return self.correlation - self.control


def value_probe(
    features: ArrayLike, labels: ArrayLike, *, groups: ArrayLike | None = None, seed: int = 0
) -> ValueProbeResult:
    """As :func:`linear_probe`, by ridge regression. Several values to an example give a mean."""
    features, labels = _checked(features, labels)
    values, train = pd.DataFrame(list(labels), dtype=float), _training_half(len(labels), groups, seed)

    def correlation(targets: pd.DataFrame) -> float:
        probe = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 7)))
        guesses = probe.fit(features[train], targets[train].fillna(targets.mean())).predict(features[~train])
        return float(pd.DataFrame(guesses).corrwith(targets[~train].reset_index(drop=True)).fillna(0).mean())

    return ValueProbeResult(correlation(values), correlation(values.sample(frac=1, random_state=seed + 1)))
