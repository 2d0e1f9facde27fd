"""Whether one label dominates the examples on which a unit scores highest."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom


@dataclass(frozen=True)
class Dominance:
    """Of the ``count`` examples that score at least ``threshold``, a share ``purity`` has label ``code``."""

    code: int
    threshold: float
    count: int
    purity: float


def dominance(
    scores: np.ndarray,
    codes: np.ndarray,
    min_purity: float,
    min_count: int,
    level: float,
    counted: np.ndarray | None = None,
) -> Dominance | None:
    """The longest run of top examples that one label dominates, from ``(examples,)`` scores and label codes.

    The run must also halve the share of other labels, so that a label does not dominate by being common, and
    be unlikely at ``level`` to come from shuffled labels, over all the labels and lengths that were open. Only the
    ``counted`` examples are evidence in that test. The others are their copies.
    """
    order = np.argsort(-scores, kind="stable")
    ranked, codes, frequencies = scores[order], codes[order], np.bincount(codes)
    code = int(np.bincount(codes[:min_count]).argmax())
    base_rate = frequencies[code] / len(codes)
    counts, hits = np.arange(1, len(codes) + 1), np.cumsum(codes == code)
    can_cut = np.append(np.diff(ranked) < 0, False)  # A threshold cannot fall between equal scores.
    pure = hits / counts >= max(min_purity, (1 + base_rate) / 2)
    ends = np.flatnonzero(can_cut & pure & (counts >= min_count))
    counted = np.ones(len(codes), bool) if counted is None else counted[order]
    trials, successes = np.cumsum(counted), np.cumsum(counted & (codes == code))
    chance = binom.sf(successes[ends] - 1, trials[ends], successes[-1] / trials[-1])
    ends = ends[chance < level / (trials[-1] * len(frequencies))]
    if not len(ends):
        return None
    end = ends[-1]
    return Dominance(code, float(ranked[end]), int(counts[end]), float(hits[end] / counts[end]))
