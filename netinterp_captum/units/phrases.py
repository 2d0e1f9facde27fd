"""What sets a unit's peaks apart in running text: their words, or the phrases and company in which they stand."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from .excerpts import Excerpt
from .naming import N_TOP_WORDS, distinctive_words

WORD = re.compile(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
REACH = 60  # characters
COMMON = 0.005  # of all words
MIN_SEEN = 3
# A phrase's words, as places from the peak. A phrase of its neighbours alone says that any word will do.
SHAPES = ((-1, 0), (0, 1), (-2, -1, 0))
NEIGHBOURS = {(-1,): "{} …", (1,): "… {}", (-2, -1): "{} …"}

Window = dict[int, str]


def _window(peak: Excerpt) -> Window:
    start, end = peak.span or (0, 0)
    before = WORD.findall(peak.text[max(0, start - REACH) : start].lower())[::-1][:2]
    after = WORD.findall(peak.text[end : end + REACH].lower())[:1] if peak.span else []
    return {
        0: (peak.word or "").lower(),
        **{-1 - i: word for i, word in enumerate(before)},
        **dict(enumerate(after, 1)),
    }


def _commonest(windows: Sequence[Window], shape: tuple[int, ...]) -> tuple[tuple[str, ...], int]:
    phrases = Counter(tuple(each[i] for i in shape) for each in windows if all(i in each for i in shape))
    return max(phrases.items(), key=lambda item: item[1], default=((), 0))


def peak_terms(peaks: Sequence[Excerpt]) -> list[str]:
    """The words at a latent's few peaks, commonest first, or the phrase that most of them share."""
    windows = [_window(peak) for peak in peaks]
    counts = Counter(window[0] for window in windows)
    most = max(MIN_SEEN, 0.6 * len(windows))
    if max(counts.values()) >= most:
        word = counts.most_common(1)[0][0]
        for shape in SHAPES[:2]:
            phrase, count = _commonest(windows, shape)
            if count >= most:
                return [" ".join(phrase)]
        if not any(map(str.isalnum, word)) or word in ENGLISH_STOP_WORDS:  # Alone it would name many latents.
            pairs = Counter(
                f"{window[-1]} {word}" for window in windows if window[0] == word and -1 in window
            )
            return [pair for pair, _ in pairs.most_common()] or [word]
    else:
        for places, form in NEIGHBOURS.items():
            phrase, count = _commonest(windows, places)
            if count >= most and phrase[0] not in ENGLISH_STOP_WORDS and any(map(str.isalnum, phrase[0])):
                return [form.format(" ".join(phrase)), *(word for word, _ in counts.most_common())]
    return [word for word, _ in counts.most_common()]


class Usage:
    """Ordinary texts, and each unit's highest score in them, ``(texts, units)``."""

    def __init__(self, texts: Sequence[str], scores: np.ndarray) -> None:
        self.documents, self.scores = [WORD.findall(text.lower()) for text in texts], scores
        self.counts = Counter(
            phrase
            for words in self.documents
            for n in (1, 2, 3)
            for phrase in zip(*(words[i:] for i in range(n)), strict=False)
        )
        self.total = max(1, sum(map(len, self.documents)))
        self._sets = list(map(set, self.documents))

    def _is_common(self, word: str) -> bool:
        is_frequent = self.counts[word,] > max(COMMON * self.total, 2 * MIN_SEEN)
        return is_frequent or word in ENGLISH_STOP_WORDS or not any(map(str.isalnum, word))

    @cached_property
    def _company(self) -> list[list[str]]:
        content = [{x for x in words if x.isalpha() and x not in ENGLISH_STOP_WORDS} for words in self._sets]
        return distinctive_words(content, self.scores)

    def _is_enough(self, word: str, unit: int) -> bool:
        """Whether the word makes the unit fire wherever it stands: texts with it score near the top."""
        holds, scores = np.array([word in each for each in self._sets]), self.scores[:, unit]
        if not self._is_common(word) or not holds.any() or holds.all():
            return not holds.all()
        rest = scores[~holds].mean()
        return bool(scores[holds].mean() - rest > 0.35 * (np.quantile(scores, 0.98) - rest))

    def _phrase(self, word: str, windows: Sequence[Window]) -> str | None:
        """One in which the word stands at most of its peaks, but seldom otherwise."""
        for shape in SHAPES:
            phrase, count = _commonest(windows, shape)
            share, usual = count / len(windows), self.counts[phrase] / max(1, self.counts[word,])
            if count >= MIN_SEEN and share >= 0.6 and 0 < usual <= 0.6 * share:
                return re.sub(r"(?<=['\u2019]) (?=\w)", "", " ".join(phrase))
        return None

    def _pattern(self, windows: Sequence[Window]) -> list[str]:
        for shape, form in NEIGHBOURS.items():
            phrase, count = _commonest(windows, shape)
            if (
                count >= max(MIN_SEEN, len(windows) / 2)
                and count / len(windows) > 4 * self.counts[phrase] / self.total
            ):
                return [form.format(" ".join(phrase))]
        return []

    def terms(self, unit: int, peaks: Sequence[Excerpt]) -> list[str]:
        """What could stand in the unit's name, most telling first."""
        windows = [_window(peak) for peak in peaks if peak.word]
        counts = Counter(each[0] for each in windows)

        def excess(word: str) -> float:
            return counts[word] * math.log(
                counts[word] / len(windows) * (self.total + 1) / (self.counts[word,] + 1)
            )

        words = sorted(counts, key=excess, reverse=True)[:N_TOP_WORDS]
        phrases = {word: self._phrase(word, [each for each in windows if each[0] == word]) for word in words}
        telling = [word for word in words if phrases[word] or self._is_enough(word, unit)]
        terms, company = [phrases[word] or word for word in telling], self._company[unit]
        if words and counts[words[0]] < len(windows) / 2 and (pattern := self._pattern(windows)):
            # "Any word before a full stop" says less than the words do.
            terms = [*pattern, *terms] if any(map(str.isalnum, pattern[0])) else [*terms, *pattern]
        elif words and words[0] not in telling and sum(map(counts.__getitem__, telling)) < counts[words[0]]:
            # It peaks on a word that says little, as where a sentence's sense gathers on its full stop.
            company = [word for word in company if word != words[0]]
            terms = [f"{words[0]} near {company[0]}", *company[1:3], *terms] if company else words
        terms = terms or words
        return [*terms, *[""] * (3 - len(terms)), *company, *words]
