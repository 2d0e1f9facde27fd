"""Where each latent fires most: its best examples from a stream of codes, and its name."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base.labels import as_text
from ..base.processes import ALONE, Processes
from ..base.rows import Rows
from ..dictionary import Codes
from .excerpts import Excerpt
from .naming import SLASH
from .phrases import peak_terms

N_HITS = 12
HIT = np.dtype([("latent", np.int32), ("code", np.float32), ("example", np.int64), ("position", np.int32)])
MERGE_AT = 2**18  # hits
FEW_WORDS = 0.5


class TopHits:
    """Keeps each latent's ``N_HITS`` best examples, each at the position where the latent's code peaks."""

    def __init__(self, n_latents: int) -> None:
        self._bars = np.zeros(n_latents, np.float32)  # What a hit must reach to be kept.
        self._chunks, self._n_waiting = [np.empty(0, HIT)], 0

    def add(self, rows: Rows, codes: Codes) -> None:
        latents, values = codes.indices.cpu().numpy(), codes.values.float().cpu().numpy()
        at, slots = ((values > 0) & (values >= self._bars[latents])).nonzero()
        examples, positions = rows.keys()
        hits = np.empty(len(at), HIT)
        hits["latent"], hits["code"] = latents[at, slots], values[at, slots]
        hits["example"], hits["position"] = examples[at], positions[at]
        self._chunks.append(hits)
        self._n_waiting += len(hits)
        if self._n_waiting > MERGE_AT:
            self._merge()

    def _merge(self) -> np.ndarray:
        hits = np.concatenate(self._chunks)
        hits = hits[np.lexsort((hits["position"], hits["example"], -hits["code"], hits["latent"]))]
        pairs = hits["example"] * len(self._bars) + hits["latent"]
        hits = hits[np.sort(np.unique(pairs, return_index=True)[1])]
        # Copies of an example, and texts with a causal model's same opening, give the same code at the same position.
        is_new = (np.diff(hits["latent"], prepend=-1) != 0) | (np.diff(hits["position"], prepend=-1) != 0)
        hits = hits[is_new | (np.diff(hits["code"], prepend=0) < -1e-5 * hits["code"])]
        ranks = np.arange(len(hits)) - hits["latent"].searchsorted(hits["latent"])
        last = hits[ranks == N_HITS - 1]
        self._bars[last["latent"]] = last["code"]
        self._chunks, self._n_waiting = [hits[ranks < N_HITS]], 0
        return self._chunks[0]

    def finish(self, processes: Processes = ALONE) -> np.ndarray:
        """Of all the ranks, sorted by latent and then best first."""
        self._chunks = processes.exchange(self._merge())
        return self._merge()


def most_used_examples(hits: np.ndarray) -> np.ndarray:
    """The hits' examples, from the one that serves the latents best. A latent's first hit counts most."""
    ranks = np.arange(len(hits)) - hits["latent"].searchsorted(hits["latent"])
    examples, owners = np.unique(hits["example"], return_inverse=True)
    return examples[np.argsort(-np.bincount(owners, 1 / (1 + ranks) ** 2), kind="stable")]


@dataclass(frozen=True, eq=False)
class LatentExamples:
    """The examples on which the latents fire most. Each is held once, however many latents it serves.

    Attributes:
        hits: Records of ``latent``, ``code``, ``example`` and flat ``position``, by latent and then best first.
        examples: The hits' examples by their index, as far as there was room for them.
        labels: Their labels.
        predictions: For pictures, the names of their predicted classes.
        grids: The shape of the layer's positions in each of them.
        names: The names that have been worked out so far, by latent.
    """

    hits: np.ndarray = field(default_factory=lambda: np.empty(0, HIT))
    examples: Mapping[int, Any] = field(default_factory=dict)
    labels: Mapping[int, Hashable] = field(default_factory=dict)
    predictions: Mapping[int, str] = field(default_factory=dict)
    grids: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)

    def of(self, latent: int) -> np.ndarray:
        start, end = self.hits["latent"].searchsorted(np.array([latent, latent + 1], np.int32))
        return self.hits[start:end]


def _shared_words(documents: Sequence[Iterable[str]], share_of: Callable[[str], float]) -> list[str]:
    """The words that many of the documents hold, and few others."""
    counts = Counter(word for words in documents for word in dict.fromkeys(words))
    excess = {
        word: count * math.log(count / len(documents) / share_of(word))
        for word, count in counts.items()
        if count >= max(2, len(documents) / 4) and count / len(documents) > 2 * share_of(word)
    }
    return sorted(excess, key=excess.__getitem__, reverse=True)


def _leading_labels(labels: Sequence[Hashable]) -> list[str]:
    """One or two labels, if they cover most of the examples. Two do that more easily by chance."""
    leaders = Counter(label for label in labels if label is not None).most_common(2)
    for count, share in ((1, 2 / 3), (2, 0.9)):
        if sum(size for _, size in leaders[:count]) >= share * len(labels) > 0:
            return [as_text(label) for label, _ in leaders[:count]]
    return []


def latent_name(
    peaks: Sequence[Excerpt],
    documents: Callable[[], Sequence[Iterable[str]]],
    share_of: Callable[[str], float],
    labels: Sequence[Hashable],
) -> str:
    """From the words at its peaks; else from the words of its examples; else from their labels. It may be empty.

    ``share_of`` gives the share of ordinary examples that hold a word.
    """
    worded = [peak for peak in peaks if peak.word]
    if len(worded) > FEW_WORDS * len(peaks):
        return SLASH.join(peak_terms(worded)[:3])
    terms = _shared_words(documents(), share_of)
    if terms and any(peak.token_spans for peak in peaks):
        return f"texts with {SLASH.join(terms[:3])}"
    if terms:
        return SLASH.join(terms[:3])
    # The name says where the latent fires, which need not be what it promotes: it may mark a breed's usual background.
    leaders = _leading_labels(labels)
    if leaders:
        return f"mostly on {SLASH.join(leaders)}"
    # Where each class has few examples, no label can lead, and the best example's is all that the data tells.
    return f"shared, strongest on {labels[0]}" if len(labels) and isinstance(labels[0], str) else ""
