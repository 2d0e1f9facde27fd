"""Rules that pick out examples by their units and latents, and the test of whether errors gather there."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .significance import p_value, p_value_both_ways

MAX_CLASSES = 6
PLAINLY_MORE = 0.05  # The p-value, without any correction, that a slice must reach on its own errors.


@dataclass(frozen=True)
class Condition:
    """A threshold on a column of the units' features, or of the latents'."""

    is_latent: bool
    column: int
    above: bool
    threshold: float


@dataclass(frozen=True)
class Rule:
    """One or two conditions that hold together. With a ``label``, it speaks only of that class's examples."""

    conditions: tuple[Condition, ...]
    label: int | None = None


@dataclass(frozen=True, eq=False)
class Slice:
    """``members`` marks the examples that meet any of the rules. ``p_value`` is corrected for the number tried.

    If the first rule names no latent, ``marker`` is a condition on one that holds for nearly the same examples.
    ``companions`` are the other latents that fire together with the leading one, as the parts of one watermark do.
    """

    rules: tuple[Rule, ...]
    members: np.ndarray
    p_value: float
    marker: Condition | None = None
    companions: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Features:
    """What the search knows of the examples, with a row for each.

    Attributes:
        units: ``(examples, columns)``: several measures of each unit.
        latents: ``(examples, latents)``: codes, which are never negative.
        labels: The true classes, or -1.
        predictions: The predicted classes, where there is one for each example.
    """

    units: np.ndarray
    latents: sparse.csc_array
    errors: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray | None = None

    def __getitem__(self, mask: np.ndarray) -> "Features":
        predictions = None if self.predictions is None else self.predictions[mask]
        latents = self.latents[mask].tocsc()
        return Features(self.units[mask], latents, self.errors[mask], self.labels[mask], predictions)

    def chance(self, holds: np.ndarray, label: int | None, tested: np.ndarray) -> float:
        """The p-value that errors gather where a condition ``holds``, within a class or among all the examples.

        What misleads the model about a class is common where the class is missed, and rare where it is predicted
        wrongly, so both kinds of error count. They must differ from the right answers with their label. They must
        also differ from those with their prediction, since whatever goes with a prediction goes with its errors,
        even if those fall at random.
        """
        in_class = self.among(label)
        within = p_value(self.errors[tested & in_class], holds[tested & in_class])
        if label is None or self.predictions is None or within > PLAINLY_MORE:
            return within
        is_predicted = self.predictions == label
        missed, invented = in_class & ~is_predicted, ~in_class & is_predicted
        return max(
            p_value_both_ways(
                (missed[tested & first], holds[tested & first]),
                (invented[tested & ~first], ~holds[tested & ~first]),
            )
            for first in (in_class, ~is_predicted)
        )

    def by_class(self, condition: Condition) -> float:
        """The share of a condition's variance that lies between the predicted classes."""
        holds = self.meet(Rule((condition,)))
        if self.predictions is None or not holds.std():
            return 0.0
        classes = np.unique(self.predictions, return_inverse=True)[1]
        return float((np.bincount(classes, holds) / np.bincount(classes))[classes].var() / holds.var())

    def column(self, is_latent: bool, column: int) -> np.ndarray:
        return np.asarray(self.latents[:, [column]].toarray()[:, 0] if is_latent else self.units[:, column])

    def among(self, label: int | None) -> np.ndarray:
        """A mask of one class, or of all the examples."""
        return np.ones(len(self.labels), bool) if label is None else self.labels == label

    def meet(self, rule: Rule) -> np.ndarray:
        holds = [
            (self.column(test.is_latent, test.column) > test.threshold) == test.above
            for test in rule.conditions
        ]
        return np.asarray(np.all([self.among(rule.label), *holds], 0))

    def scopes(self) -> list[int | None]:
        """Where to search: in all the examples, and within the classes that have the most errors."""
        n_wrong = np.bincount(self.labels[self.labels >= 0], self.errors[self.labels >= 0])
        worst = [label for label in np.argsort(-n_wrong, kind="stable").tolist() if n_wrong[label] > 2]
        return [None, *worst[:MAX_CLASSES]] if len(np.unique(self.labels)) > 1 else [None]
