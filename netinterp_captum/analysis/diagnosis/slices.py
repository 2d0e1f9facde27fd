"""Parts of the data where errors gather: searched for in one half of the examples, and confirmed in the other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from ..presence import presence_threshold
from .significance import Halves, evidence, merit, p_value

QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.95, 0.965, 0.98, 0.99)
LEVELS = (0.0, 0.25, 0.5)  # Shares of a latent's largest code, at which it is screened.
N_UNIT_COLUMNS, N_LATENT_COLUMNS, BEAM = 96, 24, 48  # How many enter each round of the search.
MAX_CANDIDATES, MAX_CLASSES = 8, 6
MIN_EVIDENCE, THRESHOLD_COST, SECOND_CONDITION_COST = 3.0, 2.5, 3.0  # in nats
CLASS_EVIDENCE = (
    0.25  # The correlation with a class from which a concept counts as evidence for or against it.
)
SAME_GROUP = 0.75  # The correlation from which a latent marks the same examples as a rule.
SAME_FAILURE = 0.3  # Two slices are one if they share this much of the smaller one's errors.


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
    """

    rules: tuple[Rule, ...]
    members: np.ndarray
    p_value: float
    marker: Condition | None = None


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

    def beyond_prediction(self, holds: np.ndarray, label: int | None, tested: np.ndarray) -> float:
        """The p-value that a condition marks a class's errors among all that were predicted as other classes.

        Within a true class, whatever goes with another prediction goes with the errors, even if they fall at random.
        """
        if label is None or self.predictions is None:
            return 0.0
        rows = tested & (self.predictions != label)
        return p_value(1.0 * self.among(label)[rows], holds[rows])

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


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else 0.0


def _screened_columns(examples: Features) -> Iterator[tuple[bool, int]]:
    """The units' columns that correlate most with the errors, and the latents that divide them best."""
    errors, latents = examples.errors, examples.latents
    correlations = abs((errors - errors.mean()) @ examples.units) / examples.units.std(0).clip(min=1e-30)
    yield from (
        (False, column) for column in np.argsort(-correlations, kind="stable")[:N_UNIT_COLUMNS].tolist()
    )
    if not latents.nnz:
        return
    largest = np.repeat(latents.max(0).toarray().ravel(), np.diff(latents.indptr))
    best = np.zeros(latents.shape[1])
    for level in LEVELS:
        fires = sparse.csc_array(
            (1.0 * (latents.data > level * largest), latents.indices, latents.indptr), latents.shape
        )
        n_wrong, size = errors @ fires, fires.sum(0)
        silent = evidence(errors.sum() - n_wrong, len(errors) - size, errors)
        best = np.max([best, evidence(n_wrong, size, errors), silent], 0)
    yield from ((True, column) for column in np.argsort(-best, kind="stable")[:N_LATENT_COLUMNS].tolist())


def _conditions(examples: Features, label: int | None) -> tuple[list[Condition], np.ndarray, np.ndarray]:
    """The conditions to try in a scope, ``(conditions, its examples)`` with a 1 where each holds, and their costs.

    The best of many choices looks good by chance alone. So a latent must beat a unit by some nats, and so must any
    threshold but that at which the concept's values part by themselves.
    """
    in_scope = examples.among(label)
    scope, conditions, holds, costs = examples[in_scope], [], [], []
    latent_cost = np.log1p(np.count_nonzero(np.diff(scope.latents.indptr)) / max(1, scope.units.shape[1]))
    for is_latent, column in _screened_columns(scope):
        everywhere = examples.column(is_latent, column)
        values = everywhere[in_scope]
        natural = presence_threshold(values)
        thresholds = [] if natural is None else [natural]
        # Within a class, a free threshold on the evidence for a class would only say that the model is wrong.
        if abs(_correlation(everywhere, in_scope)) < CLASS_EVIDENCE:
            thresholds += np.quantile(values, QUANTILES, method="lower").tolist()
        for threshold in sorted(set(thresholds) - {float(values.max())}):
            conditions += [Condition(is_latent, column, above, threshold) for above in (True, False)]
            holds += [values > threshold, values <= threshold]
            costs += 2 * [(latent_cost if is_latent else 0) + (0 if threshold == natural else THRESHOLD_COST)]
    return conditions, np.array(holds, np.float32).reshape(-1, len(scope.errors)), np.array(costs)


def _best_rule(examples: Features, label: int | None, min_size: int) -> tuple[float, Rule]:
    """The rule that marks the errors of the scope best, and its merit. That is 0 if chance could give it."""
    errors = examples.errors[examples.among(label)].astype(np.float32)
    if len(errors) < 2 * min_size:
        return 0.0, Rule(())
    conditions, holds, costs = _conditions(examples, label)
    if not conditions:
        return 0.0, Rule(())
    largest = len(errors) / 2 if label is None else len(errors) - min_size

    def merits(parents: np.ndarray, parent_costs: np.ndarray) -> np.ndarray:
        """``(parents, conditions)``: the merit where both hold."""
        size, n_wrong = parents @ holds.T, (parents * errors) @ holds.T
        is_allowed = (size >= min_size) & (size <= largest)
        return np.where(
            is_allowed, merit(n_wrong, size, errors, parent_costs[:, None] + costs + MIN_EVIDENCE), 0
        )

    alone = merits(np.ones((1, len(errors)), np.float32), np.zeros(1))[0]
    best, chosen = alone.max(), [alone.argmax()]
    if label is None:
        order = np.argsort(costs - evidence(holds @ errors, holds.sum(1), errors), kind="stable")
        best_of_column = {(conditions[i].is_latent, conditions[i].column): i for i in order[::-1]}
        beam = order[np.isin(order, list(best_of_column.values()))][:BEAM]
        for _ in range(3):
            together = merits(holds[beam], costs[beam] + SECOND_CONDITION_COST)
            first, second = np.unravel_index(together.argmax(), together.shape)
            if together.max() > best:
                best, chosen = together.max(), [beam[first], second]
            beam = np.unique(together.argmax(1))  # Each partner now looks for a better one of its own.
    return float(best), Rule(tuple(conditions[number] for number in chosen), label)


def _candidates(examples: Features, min_size: int) -> Iterator[Rule]:
    """Each is the best for the examples that the earlier ones leave."""
    for _ in range(MAX_CANDIDATES):
        best, rule = max(
            (_best_rule(examples, label, min_size) for label in examples.scopes()), key=lambda x: x[0]
        )
        if best <= 0:
            return
        yield rule
        examples = examples[~examples.meet(rule)]


def _merged(confirmed: Sequence[Slice], errors: np.ndarray) -> list[Slice]:
    """One slice for each failure. A later rule for the same one joins it if that marks the errors better."""
    slices: list[Slice] = []
    for later in confirmed:
        for place, earlier in enumerate(slices):
            shared, union = earlier.members & later.members, earlier.members | later.members
            if errors[shared].sum() >= SAME_FAILURE * min(errors @ earlier.members, errors @ later.members):
                parts = np.array([earlier.members, union])
                if merit(parts @ errors, parts.sum(1), errors).argmax() == 1:
                    slices[place] = replace(earlier, rules=earlier.rules + later.rules, members=union)
                break
        else:
            slices.append(later)
    return slices


def _marker(examples: Features, rule: Rule) -> Condition | None:
    """A unit repeats better from fit to fit, but a latent says more exactly what to look for, and what to erase."""
    scope = examples[examples.among(rule.label)]
    if any(condition.is_latent for condition in rule.conditions) or not scope.latents.nnz:
        return None
    members = scope.meet(rule)
    conditions, holds, _ = _conditions(replace(scope, units=scope.units[:, :0], errors=1.0 * members), None)
    matches = np.array([_correlation(row, members) for row in holds])
    # That a latent fires is easier to act on than that another is silent.
    preference = matches + 0.1 * np.array([condition.above for condition in conditions])
    good = np.flatnonzero(matches >= SAME_GROUP)
    return conditions[good[preference[good].argmax()]] if len(good) else None


def find_slices(examples: Features, halves: Halves, alpha: float, min_size: int) -> tuple[list[Slice], int]:
    """The confirmed slices, worst first, and the number of rules tried.

    A rule within a class is tested against the rest of that class. It is also tested without the examples of the
    rules that were confirmed before it, so that it is no mere echo of them.
    """
    errors = examples.errors
    candidates = list(_candidates(examples[halves.searched], max(2, min_size // 2)))
    confirmed, unexplained = [], halves.tested
    for rule in candidates:
        members, scope = examples.meet(rule), examples.among(rule.label)
        chance = max(
            p_value(errors[scope & rows], members[scope & rows]) for rows in (unexplained, halves.tested)
        )
        holds = examples.meet(replace(rule, label=None))
        chance = max(chance, examples.beyond_prediction(holds, rule.label, halves.tested))
        if len(candidates) * chance <= alpha and members.sum() >= min_size:
            confirmed.append(Slice((rule,), members, len(candidates) * chance, _marker(examples, rule)))
            unexplained = unexplained & ~members
    slices = _merged(confirmed, errors)
    return sorted(
        slices, key=lambda part: -float(merit(errors @ part.members, part.members.sum(), errors))
    ), len(candidates)


def failing_words(
    documents: Sequence[Iterable[str]], examples: Features, halves: Halves, alpha: float, min_size: int
) -> Iterator[tuple[str, int | None, np.ndarray, float]]:
    """By the same protocol, single words. Each comes with its class or None, its examples, and its p-value."""
    binarizer, errors = MultiLabelBinarizer(sparse_output=True), examples.errors
    candidates: dict[tuple[int, int | None], float] = {}
    holds = sparse.csc_array(binarizer.fit_transform(documents))
    for label in examples[halves.searched].scopes():
        rows = halves.searched & examples.among(label)
        merits = evidence(errors[rows] @ holds[rows], holds[rows].sum(0), errors[rows])
        candidates |= {
            (int(column), label): merits[column] for column in np.flatnonzero(merits >= MIN_EVIDENCE)
        }
    tried = sorted(candidates, key=candidates.__getitem__, reverse=True)[:MAX_CANDIDATES]
    for column, label in tried:
        has_word = holds[:, [column]].toarray()[:, 0] > 0
        members, rows = has_word & examples.among(label), halves.tested & examples.among(label)
        beyond_prediction = examples.beyond_prediction(has_word, label, halves.tested)
        chance = len(tried) * max(p_value(errors[rows], members[rows]), beyond_prediction)
        if chance <= alpha and members.sum() >= min_size:
            yield str(binarizer.classes_[column]), label, members, chance
