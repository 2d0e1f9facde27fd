"""Parts of the data where errors gather.

A rule that is fitted to the errors is searched for in one half of the examples, and confirmed in the other. A group
that is fixed without a look at the errors, such as the examples that hold a latent or a word, is tested on them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from ..presence import presence_threshold
from .rules import Condition, Features, Rule, Slice
from .significance import Halves, evidence, merit

QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.95, 0.965, 0.98, 0.99)
LEVELS = (0.0, 0.25, 0.5)  # Shares of a latent's largest code, at which it is screened.
N_UNIT_COLUMNS, N_LATENT_COLUMNS, BEAM = 96, 24, 48  # How many enter each round of the search.
MAX_CANDIDATES, MAX_COMPANIONS = 8, 12
N_TESTED = 32  # Of the fixed groups in a scope, the most promising. The correction counts all of them.
MIN_EVIDENCE, THRESHOLD_COST, SECOND_CONDITION_COST = 3.0, 2.5, 3.0  # in nats
CLASS_EVIDENCE = (
    0.25  # The correlation with a class from which a concept counts as evidence for or against it.
)
SAME_GROUP = 0.75  # The correlation from which a latent marks the same examples as a rule.
SAME_FAILURE = 0.3  # Two slices are one if they share this much of the smaller one's errors.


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


def _largest_size(n_in_scope: int, label: int | None, min_size: int) -> float:
    """A slice is at most half of the data, but may be most of one class."""
    return n_in_scope / 2 if label is None else n_in_scope - min_size


def _best_rule(examples: Features, label: int | None, min_size: int) -> tuple[float, Rule]:
    """The rule that marks the errors of the scope best, and its merit. That is 0 if chance could give it."""
    errors = examples.errors[examples.among(label)].astype(np.float32)
    if len(errors) < 2 * min_size:
        return 0.0, Rule(())
    conditions, holds, costs = _conditions(examples, label)
    if not conditions:
        return 0.0, Rule(())
    largest = _largest_size(len(errors), label, min_size)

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
    # The first is the one to act on, so it should not be the model's evidence for a class.
    return float(best), Rule(
        tuple(sorted((conditions[number] for number in chosen), key=examples.by_class)), label
    )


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


def _companions(examples: Features, rule: Rule, marker: Condition | None) -> tuple[int, ...]:
    """Within the rule's class, since all the evidence for one class fires together across classes."""
    lead = marker or next((condition for condition in rule.conditions if condition.is_latent), None)
    if lead is None:
        return ()
    codes = examples.latents[examples.among(rule.label)].tocsc().astype(float)
    is_on = codes[:, [lead.column]].toarray()[:, 0] > lead.threshold
    spreads = np.sqrt((codes.power(2).mean(0) - codes.mean(0) ** 2).clip(min=1e-30))
    correlations = (is_on - is_on.mean()) @ codes / (len(is_on) * spreads * max(is_on.std(), 1e-30))
    best = np.argsort(-correlations, kind="stable")[:MAX_COMPANIONS].tolist()
    return tuple(latent for latent in best if correlations[latent] >= SAME_GROUP and latent != lead.column)


def _failing_groups(
    holds: sparse.csc_array, examples: Features, counted: np.ndarray, alpha: float, min_size: int
) -> Iterator[tuple[int, int | None, bool, float, int]]:
    """Of fixed groups ``(examples, groups)``, those in or outside which errors gather, the clearest first.

    Each is a column of ``holds``, a class or None, whether the errors are inside, its corrected p-value, and the
    number of tests in all.
    """
    candidates, n_tests = [], 0
    for label in examples[counted].scopes():
        rows = counted & examples.among(label)
        errors, inside = examples.errors[rows], holds[rows]
        sizes, n_wrong = inside.sum(0), errors @ inside
        sizes, n_wrong = np.r_[sizes, len(errors) - sizes], np.r_[n_wrong, errors.sum() - n_wrong]
        is_allowed = (sizes >= min_size) & (sizes <= _largest_size(len(errors), label, min_size))
        merits = np.where(is_allowed, merit(n_wrong, sizes, errors, MIN_EVIDENCE), 0)
        n_tests += int(is_allowed.sum())
        best = np.argsort(-merits, kind="stable")[:N_TESTED].tolist()
        candidates += [(merits[place], place, label) for place in best if merits[place] > 0]
    for _, place, label in sorted(candidates, key=lambda candidate: -candidate[0]):
        is_outside, column = divmod(place, holds.shape[1])
        members = (holds[:, [column]].toarray()[:, 0] > 0) != is_outside
        chance = n_tests * examples.chance(members, label, counted)
        if chance <= alpha:
            yield column, label, not is_outside, chance, n_tests


def _presence_rules(
    examples: Features, counted: np.ndarray, alpha: float, min_size: int
) -> Iterator[tuple[Rule, int]]:
    """Rules on one latent, at the threshold where its codes part by themselves, each with the number of tests."""
    latents = examples.latents
    thresholds = np.zeros(latents.shape[1], latents.dtype)
    n_fired = np.diff(latents.indptr)
    for column in np.flatnonzero(n_fired >= min_size).tolist():
        codes = latents.data[latents.indptr[column] : latents.indptr[column + 1]]
        thresholds[column] = presence_threshold(np.r_[np.zeros(latents.shape[0] - len(codes)), codes]) or 0
    is_present = 1.0 * (latents.data > np.repeat(thresholds, n_fired))
    holds = sparse.csc_array((is_present, latents.indices, latents.indptr), latents.shape)
    for column, label, above, _, n_tests in _failing_groups(holds, examples, counted, alpha, min_size):
        yield Rule((Condition(True, column, above, float(thresholds[column])),), label), n_tests


def find_slices(examples: Features, halves: Halves, alpha: float, min_size: int) -> tuple[list[Slice], int]:
    """The confirmed slices, worst first, and the number of rules that the search proposed.

    The searched rules and the fixed ones get half of ``alpha`` each. A rule is also tested without the examples of
    those that were confirmed before it, so that it is no mere echo of them.
    """
    errors, confirmed = examples.errors, []
    searched = list(_candidates(examples[halves.searched], max(2, min_size // 2)))
    fixed = _presence_rules(examples, halves.counted, alpha / 2, min_size)
    trials = [(rule, len(searched), halves.tested) for rule in searched]
    trials += [(rule, n_tests, halves.counted) for rule, n_tests in fixed]
    unexplained = np.ones(len(errors), bool)
    for rule, n_tests, tested in trials:
        members, holds = examples.meet(rule), examples.meet(replace(rule, label=None))
        chance = (
            2
            * n_tests
            * max(examples.chance(holds, rule.label, rows) for rows in (tested, tested & unexplained))
        )
        if chance <= alpha and members.sum() >= min_size:
            marker = _marker(examples, rule)
            confirmed.append(Slice((rule,), members, chance, marker, _companions(examples, rule, marker)))
            unexplained &= ~members
    slices = _merged(confirmed, errors)
    slices.sort(key=lambda part: -float(merit(errors @ part.members, part.members.sum(), errors)))
    return slices, len(searched)


def failing_words(
    documents: Sequence[Iterable[str]], examples: Features, counted: np.ndarray, alpha: float, min_size: int
) -> Iterator[tuple[str, int | None, np.ndarray, float]]:
    """Single words. Each comes with its class or None, its examples, and its corrected p-value."""
    binarizer = MultiLabelBinarizer(sparse_output=True)
    holds = sparse.csc_array(binarizer.fit_transform(documents))
    for column, label, is_inside, chance, _ in _failing_groups(holds, examples, counted, alpha, min_size):
        if is_inside:
            has_word = holds[:, [column]].toarray()[:, 0] > 0
            yield str(binarizer.classes_[column]), label, has_word & examples.among(label), chance
