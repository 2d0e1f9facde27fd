"""The words and phrases that set some peaks in running text apart, for the names of units and latents alike."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import MultiLabelBinarizer

from .excerpts import Excerpt

WORD = re.compile(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
N_TOP_WORDS = 10
PRIOR_EXAMPLES = 20
CONTEXT_CHARACTERS = 60
COMMON_SHARE = 0.005  # Of all the words in the corpus.
MIN_SEEN, MOST_PEAKS = 3, 0.6  # A phrase must stand at so many of the peaks, and at this share of them.
# A phrase's words, as places from the peak. A pattern is of its neighbours alone, and says that any word will do.
PHRASES = ((-1, 0), (0, 1), (-2, -1, 0))
PATTERNS = {(-1,): "{} …", (1,): "… {}", (-2, -1): "{} …"}

Context = dict[int, str]  # The words around a peak, by their place from it.


def _context(peak: Excerpt) -> Context:
    start, end = peak.span or (0, 0)
    before = WORD.findall(peak.text[max(0, start - CONTEXT_CHARACTERS) : start].lower())[-2:]
    after = WORD.findall(peak.text[end : end + CONTEXT_CHARACTERS].lower())[:1] if peak.span else []
    return dict(enumerate([*before, (peak.word or "").lower(), *after], -len(before)))


def _commonest(contexts: Sequence[Context], places: tuple[int, ...]) -> tuple[tuple[str, ...], int]:
    """The words that stand at these places most often, and how often."""
    whole = (context for context in contexts if all(place in context for place in places))
    phrases = Counter(tuple(context[place] for place in places) for context in whole)
    return phrases.most_common(1)[0] if phrases else ((), 0)


def _has_letters(text: str) -> bool:
    return any(map(str.isalnum, text))


def _is_content_word(word: str) -> bool:
    return _has_letters(word) and word not in ENGLISH_STOP_WORDS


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
    words = []
    for total in totals.T:
        order = np.argsort(-total / (counts + PRIOR_EXAMPLES), kind="stable")
        significant = order[(total > 2 * np.sqrt(counts))[order]]
        words.append(binarizer.classes_[significant[:N_TOP_WORDS]].tolist())
    return words


def shared_words(documents: Sequence[Iterable[str]], share_of: Callable[[str], float]) -> list[str]:
    """The words that many of a few documents hold. ``share_of`` gives the share of all documents that hold a word."""
    counts = Counter(word for words in documents for word in dict.fromkeys(words))
    excess = {
        word: count * math.log(count / len(documents) / share_of(word))
        for word, count in counts.items()
        if count >= max(2, len(documents) / 4) and count / len(documents) > 2 * share_of(word)
    }
    return sorted(excess, key=excess.__getitem__, reverse=True)


def peak_terms(peaks: Sequence[Excerpt]) -> list[str]:
    """From a latent's few peaks alone: their words, commonest first, or the phrase that most of them share."""
    contexts = [_context(peak) for peak in peaks]
    words, counts = zip(*Counter(context[0] for context in contexts).most_common(), strict=True)
    enough = max(MIN_SEEN, MOST_PEAKS * len(contexts))
    if counts[0] < enough:
        for places, form in PATTERNS.items():
            phrase, count = _commonest(contexts, places)
            if count >= enough and _is_content_word(phrase[0]):
                return [form.format(" ".join(phrase)), *words]
        return list(words)
    for places in PHRASES[:2]:
        phrase, count = _commonest(contexts, places)
        if count >= enough:
            return [" ".join(phrase)]
    if _is_content_word(words[0]):
        return list(words)
    # Alone, the word would name many latents.
    pairs = (f"{context[-1]} {words[0]}" for context in contexts if context[0] == words[0] and -1 in context)
    return commonest_words(pairs) or [words[0]]


class Corpus:
    """Ordinary texts, and each unit's highest score in them, ``(texts, units)``, to compare a unit's peaks with."""

    def __init__(self, texts: Sequence[str], scores: np.ndarray) -> None:
        documents = [WORD.findall(text.lower()) for text in texts]
        self.scores, self.vocabularies = scores, list(map(set, documents))
        self.n_words = max(1, sum(map(len, documents)))
        self.counts: Counter[tuple[str, ...]] = Counter()  # Of the phrases of up to three words.
        for words in documents:
            for length in (1, 2, 3):
                self.counts.update(zip(*(words[start:] for start in range(length)), strict=False))

    @cached_property
    def _nearby_words(self) -> list[list[str]]:
        content = [set(filter(str.isalpha, words - ENGLISH_STOP_WORDS)) for words in self.vocabularies]
        return distinctive_words(content, self.scores)

    def _is_telling(self, word: str, unit: int) -> bool:
        """Whether the word is a rare one, or makes the unit fire wherever it stands."""
        holds, scores = np.array([word in words for words in self.vocabularies]), self.scores[:, unit]
        is_rare = self.counts[word,] <= max(COMMON_SHARE * self.n_words, 2 * MIN_SEEN)
        if holds.all():
            return False
        if not holds.any() or (is_rare and _is_content_word(word)):
            return True
        elsewhere = scores[~holds].mean()
        return bool(scores[holds].mean() - elsewhere > 0.35 * (np.quantile(scores, 0.98) - elsewhere))

    def _phrase(self, word: str, contexts: Sequence[Context]) -> str | None:
        """One in which the word stands at most of its peaks, but seldom otherwise."""
        contexts = [context for context in contexts if context[0] == word]
        for places in PHRASES:
            phrase, count = _commonest(contexts, places)
            share, usual_share = count / len(contexts), self.counts[phrase] / max(1, self.counts[word,])
            if count >= MIN_SEEN and share >= MOST_PEAKS and 0 < usual_share <= 0.6 * share:
                return re.sub(r"(?<=['\u2019]) (?=\w)", "", " ".join(phrase))
        return None

    def _pattern(self, contexts: Sequence[Context]) -> str | None:
        for places, form in PATTERNS.items():
            phrase, count = _commonest(contexts, places)
            is_unusual = count / len(contexts) > 4 * self.counts[phrase] / self.n_words
            if is_unusual and count >= max(MIN_SEEN, len(contexts) / 2):
                return form.format(" ".join(phrase))
        return None

    def terms(self, unit: int, peaks: Sequence[Excerpt]) -> list[str]:
        """What could stand in the unit's name, most telling first. At least one of the peaks has a word."""
        contexts = [_context(peak) for peak in peaks if peak.word]
        counts = Counter(context[0] for context in contexts)

        def excess(word: str) -> float:
            ratio = counts[word] / len(contexts) * (self.n_words + 1) / (self.counts[word,] + 1)
            return counts[word] * math.log(ratio)

        words = sorted(counts, key=excess, reverse=True)[:N_TOP_WORDS]
        phrases = {word: self._phrase(word, contexts) for word in words}
        telling = [word for word in words if phrases[word] or self._is_telling(word, unit)]
        terms, nearby, first = [phrases[word] or word for word in telling], self._nearby_words[unit], words[0]
        pattern = self._pattern(contexts) if counts[first] < len(contexts) / 2 else None
        if pattern:
            # "Any word before a full stop" says less than the words do.
            terms = [pattern, *terms] if _has_letters(pattern) else [*terms, pattern]
        elif first not in telling and sum(counts[word] for word in telling) < counts[first]:
            # It peaks on a word that says little, as where a sentence's sense gathers on its full stop.
            nearby = [word for word in nearby if word != first]
            terms = [f"{first} near {nearby[0]}", *nearby[1:3], *terms] if nearby else words
        terms = terms or words
        # A name has the first three terms. Those after the blanks serve only to tell two units apart.
        return [*terms, *[""] * (3 - len(terms)), *nearby, *words]
