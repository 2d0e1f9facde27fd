"""Whether a unit's top examples resemble each other, and differ from those of other units."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray


def top_items(scores: ArrayLike, items: Sequence[Hashable], k: int = 10) -> list[list]:
    """Each unit's `k` best distinct items, given ``(rows, units)`` scores and the word or image of each row."""
    best = pd.DataFrame(np.asarray(scores, dtype=np.float32)).groupby(pd.Index(items), sort=False).max()
    return [best[unit].nlargest(k).index.tolist() for unit in best]


def unit_coherence(
    tops: Sequence[Sequence], embed: Callable[[list], ArrayLike], background: Sequence
) -> NDArray:
    """The mean cosine among each unit's top items, ``(units,)``; NaN where it has fewer than two.

    Embeddings are centred on `background`, a sample of ordinary items, so that random items score about 0.

    Example:
        >>> vectors = {"good": [1, 0.1], "fine": [1, -0.1], "bad": [-1, 0.1], "poor": [-1, -0.1]}
        >>> embed = lambda words: [vectors[word] for word in words]
        >>> unit_coherence([["good", "fine"], ["good", "poor"]], embed, list(vectors)).round(2).tolist()
        [0.98, -1.0]
    """
    items = [*background, *(item for top in tops for item in top)]
    vectors = np.asarray(embed(items), dtype=np.float64)
    if vectors.ndim != 2 or len(vectors) != len(items):
        raise ValueError(
            f"embed must return one vector for each item, ({len(items)}, width); got {vectors.shape}."
        )
    vectors = vectors[len(background) :] - vectors[: len(background)].mean(axis=0)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(float).tiny)
    coherence = np.full(len(tops), np.nan)
    for unit, top in enumerate(np.split(vectors, np.cumsum([len(top) for top in tops], dtype=int))[:-1]):
        if len(top) > 1:
            coherence[unit] = (top @ top.T)[np.triu_indices(len(top), 1)].mean()
    return coherence


def unit_distinctness(tops: Sequence[Sequence[Hashable]]) -> NDArray:
    """Each unit's share of top items that no other unit has, ``(units,)``.

    An item that tops n units counts 1/n for each, so the mean is the share of all top items that are distinct.
    """
    uses = Counter(item for top in tops for item in top)
    return np.array([np.mean([1 / uses[item] for item in top]) if top else np.nan for top in tops])
