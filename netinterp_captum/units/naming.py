"""A unit's distinctive words, and a short name that no other unit has."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

from ..base.labels import as_text

PRIOR_EXAMPLES = 20
N_TOP_WORDS = 10
NAME_LENGTH = 48
SLASH = " / "


def commonest_words(words: Iterable[str]) -> list[str]:
    return [word for word, _ in Counter(words).most_common(N_TOP_WORDS)]


def distinctive_words(documents: Sequence[Iterable[str]], scores: np.ndarray) -> list[list[str]]:
    """For each unit, the words whose examples score highest on average. ``scores`` is ``(examples, units)``.

    Means are shrunk as if each word also stood in some average examples, which holds back the rare ones. A
    word must beat the average by two standard errors.
    """
    binarizer = MultiLabelBinarizer(sparse_output=True)
    holds = binarizer.fit_transform(documents)
    counts = np.asarray(holds.sum(0)).ravel()
    totals = holds.T @ ((scores - scores.mean(0)) / scores.std(0).clip(min=1e-30))
    found = []
    for total in totals.T:
        order = np.argsort(-total / (counts + PRIOR_EXAMPLES), kind="stable")
        sure = order[(total > 2 * np.sqrt(counts))[order]]
        found.append(binarizer.classes_[sure[:N_TOP_WORDS]].tolist())
    return found


def placeholder_name(index: int) -> str:
    """What a unit is called when no word or label names it."""
    return f"unit {index}"


def label_terms(labels: Sequence[Hashable], majority: Hashable) -> list[str]:
    """The prototypes' leading labels, with the ``majority`` label of the top examples."""
    common = Counter(labels).most_common(3)
    terms = [as_text(label) for label, count in common if 3 * count > common[0][1]]
    return terms if majority is None or as_text(majority) in terms else [*terms[:2], as_text(majority)]


def _choices(terms: Sequence[str]) -> Iterator[list[str]]:
    """The first three terms, as far as they fit whole, and then the same with each later one in the last place."""
    first = list(dict.fromkeys(filter(None, terms[:3])))
    while len(first) > 1 and len(SLASH.join(first)) > NAME_LENGTH:
        first.pop()
    yield first
    yield from ([*first[:2], term] for term in terms if term and term not in first)


def unique_names(candidates: Sequence[Sequence[str]]) -> list[str]:
    """From each unit's terms, best first. The same terms in another order are no new name."""
    taken: Counter[frozenset[str]] = Counter()
    names: dict[str, None] = {}
    for index, terms in enumerate(candidates):
        choices = list(_choices(terms))
        chosen = next((each for each in choices if not taken[frozenset(each)]), choices[0])
        stem, key = (
            SLASH.join(chosen) or placeholder_name(index),
            frozenset(chosen or [placeholder_name(index)]),
        )
        name = stem
        while (taken[key] and name == stem) or name in names:
            taken[key] += 1
            name = f"{stem} ({max(2, taken[key])})"
        taken[key] = taken[key] or 1
        names[name] = None
    return list(names)
