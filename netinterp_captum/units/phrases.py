"""The words and phrases that set some peaks in running text apart, for the names of units and latents alike."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import MultiLabelBinarizer

from ..base.text import SEPARATOR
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
NEARLY_ALL, N_VARIOUS = 0.9, 20  # Of the peaks, and the different words among them.
MINOR = 0.1  # Of the commonest word's count. A word with fewer peaks than that is an accident.
RARER = 6  # Among a dozen texts, a word stands out by chance unless it is so many times rarer elsewhere.
# A mark alone is hard to see in a name, and is taken for the name's own punctuation.
MARKS = {".": "full stop", ",": "comma", ":": "colon", ";": "semicolon", "…": "ellipsis", "/": "slash"}
MARKS |= {"?": "question mark", "!": "exclamation mark"}
MARKS |= dict.fromkeys("-\u2013\u2014", "dash") | dict.fromkeys("()[]", "bracket")
MARKS |= dict.fromkeys("'\u2019", "apostrophe") | dict.fromkeys('"`\u201c\u201d', "quotation mark")

Context = dict[int, str]  # The words around a peak, by their place from it.


def _context(peak: Excerpt) -> Context:
    start, end = peak.span or (0, 0)
    # A phrase does not run from one text of a pair into the other.
    left = peak.text[max(0, start - CONTEXT_CHARACTERS) : start].rpartition(SEPARATOR.strip())[2]
    right = peak.text[end : end + CONTEXT_CHARACTERS].partition(SEPARATOR.strip())[0]
    before, after = WORD.findall(left.lower())[-2:], WORD.findall(right.lower())[:1] if peak.span else []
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


def _written(*words: str) -> str:
    """A word or a phrase as a name shows it: a mark by its name, and a phrase that holds a mark in quotes."""
    text = re.sub(r"(?<=['\u2019]) (?=\w)| (?=[-.,:;?!'\u2019])", "", " ".join(words))
    text = re.sub(r"\.{2,}", "…", text)
    if len(set(text)) == 1 and text[0] in MARKS:
        return MARKS[text[0]]
    return f"\u201c{text}\u201d" if re.search(r"[^-\w '\u2019]|- ", text) else text


def _words_read(peak: Excerpt) -> list[str]:
    """The words of its text, without those that were truncated away, which must not reach a name."""
    ends = {end for _, end in peak.token_spans}
    first = min((start for start, end in peak.token_spans if start < end), default=0)
    matches = WORD.finditer(
        peak.text, peak.text.rfind(" ", 0, first) + 1, max(ends, default=len(peak.text)) + 2
    )
    return [match[0].lower() for match in matches if not ends or match.end() in ends]


def _often_beside(peaks: Sequence[Excerpt], words: Iterable[str], least: float) -> list[str]:
    """Those of the words that say something, and stand in at ``least`` so many of the peaks' texts."""
    counts = Counter(word for peak in peaks for word in set(_words_read(peak)))
    telling = (word for word in words if word.isalpha() and len(word) > 2 and _is_content_word(word))
    return [word for word in telling if counts[word] >= max(MIN_SEEN, least)]


def _in_texts_with(word: str, others: Sequence[str]) -> list[str]:
    """Terms for a word that says little, as where a sentence's sense gathers on its full stop."""
    if not others:
        return [_written(word)]
    subject = f"\u201c{word}\u201d" if _has_letters(word) else _written(word)
    return [f"{subject} in texts with {others[0]}", *others[1:3]]


def _shared_opening(peaks: Sequence[Excerpt]) -> str | None:
    """A term for peaks on various words that have only their first token in common."""

    def first_token(peak: Excerpt) -> str:
        start, end = peak.span or (0, 0)
        cut = next((last for _, last in peak.token_spans if last > start), end)
        return peak.text[start:cut].lower() if cut < end else ""

    opening, count = Counter(map(first_token, peaks)).most_common(1)[0]
    n_words = len({peak.word for peak in peaks if first_token(peak) == opening})
    is_shared = _has_letters(opening) and count >= len(peaks) / 2 and n_words >= max(MIN_SEEN, count / 4)
    return f"words that start with {opening}" if is_shared else None


def _shared_by_the_pair(peaks: Sequence[Excerpt]) -> str | None:
    """A term for peaks on various words, each of which the other text of its pair has too."""
    words = [peak.word.lower() for peak in peaks if peak.word and peak.is_in_both_texts]
    n_distinct = sum(map(_is_content_word, set(words)))
    is_shared = len(words) >= NEARLY_ALL * len(peaks) and n_distinct >= min(
        N_VARIOUS, max(MIN_SEEN, len(peaks) / 2)
    )
    return "a word that both texts have" if is_shared else None


def _main_words(contexts: Sequence[Context]) -> Counter[str]:
    """The counts of the peaks' words, without stray ones such as "caracas" among many of "car"."""
    counts = Counter(context[0] for context in contexts)
    ((first, most),) = counts.most_common(1)

    def is_stray(word: str) -> bool:
        is_lookalike = word.startswith(first) and len(word) > len(first) + 1 and 4 * counts[word] <= most
        return is_lookalike or counts[word] < MINOR * most

    return Counter({word: count for word, count in counts.most_common() if not is_stray(word)})


def commonest_words(words: Iterable[str]) -> list[str]:
    return [word for word, _ in Counter(words).most_common(N_TOP_WORDS)]


def distinctive_words(
    documents: Sequence[Iterable[str]], scores: np.ndarray, n_errors: float = 2
) -> list[list[str]]:
    """For each unit, the words whose examples score highest on average. ``scores`` is ``(examples, units)``.

    Means are shrunk as if each word also stood in some average examples, which holds back the rare ones. A
    word must beat the average by ``n_errors`` standard errors.
    """
    binarizer = MultiLabelBinarizer(sparse_output=True)
    holds = binarizer.fit_transform(documents)
    counts = np.asarray(holds.sum(0)).ravel()
    totals = holds.T @ ((scores - scores.mean(0)) / scores.std(0).clip(min=1e-30))
    words = []
    for total in totals.T:
        order = np.argsort(-total / (counts + PRIOR_EXAMPLES), kind="stable")
        significant = order[(total > n_errors * np.sqrt(counts))[order]]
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


def peak_terms(peaks: Sequence[Excerpt], share_of: Callable[[str], float]) -> list[str]:
    """From a latent's few peaks alone: their words, commonest first, or the phrase that most of them share.

    ``share_of`` gives the share of ordinary texts that hold a word.
    """
    contexts = [_context(peak) for peak in peaks]
    counts, common_trait = _main_words(contexts), _shared_opening(peaks) or _shared_by_the_pair(peaks)
    first, words = next(iter(counts)), list(dict.fromkeys(map(_written, counts)))
    enough = max(MIN_SEEN, MOST_PEAKS * len(contexts))
    if common_trait:
        return [common_trait]
    if counts[first] < enough:
        for places, form in PATTERNS.items():
            phrase, count = _commonest(contexts, places)
            if count >= enough and _is_content_word(phrase[0]):
                return [form.format(_written(*phrase)), *words]
        return words
    for places in PHRASES[:2]:
        phrase, count = _commonest(contexts, places)
        if count >= enough:
            return [_written(*phrase)]
    if _is_content_word(first):
        return words
    # Alone, the word would name many latents.
    pairs = Counter((context[-1], first) for context in contexts if context[0] == first and -1 in context)
    repeated = [(pair, count) for pair, count in pairs.most_common(3) if count > 1 and _has_letters(pair[0])]
    if sum(count for _, count in repeated) >= len(contexts) / 3:
        return [_written(*pair) for pair, _ in repeated]
    shared = shared_words(list(map(_words_read, peaks)), lambda word: RARER * share_of(word))
    return _in_texts_with(first, _often_beside(peaks, shared, len(peaks) / 3))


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
        # Of thousands of words, many pass 2 by chance.
        return distinctive_words(content, self.scores, n_errors=3.5)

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
                return _written(*phrase)
        return None

    def _pattern(self, contexts: Sequence[Context]) -> str | None:
        for places, form in PATTERNS.items():
            phrase, count = _commonest(contexts, places)
            is_unusual = count / len(contexts) > 4 * self.counts[phrase] / self.n_words
            if is_unusual and count >= max(MIN_SEEN, len(contexts) / 2):
                return form.format(_written(*phrase))
        return None

    def terms(self, unit: int, peaks: Sequence[Excerpt]) -> list[str]:
        """What could stand in the unit's name, most telling first. At least one of the peaks has a word."""
        contexts = [_context(peak) for peak in peaks if peak.word]
        counts = _main_words(contexts)

        def excess(word: str) -> float:
            ratio = counts[word] / len(contexts) * (self.n_words + 1) / (self.counts[word,] + 1)
            return counts[word] * math.log(ratio)

        words = sorted(counts, key=excess, reverse=True)[:N_TOP_WORDS]
        phrases = {word: self._phrase(word, contexts) for word in words}
        telling = [word for word in words if phrases[word] or self._is_telling(word, unit)]
        terms, first = [phrases[word] or _written(word) for word in telling], words[0]
        nearby = _often_beside(peaks, (word for word in self._nearby_words[unit] if word not in counts), 0)
        pattern = self._pattern(contexts) if counts[first] < len(contexts) / 2 else None
        opening = _shared_opening([peak for peak in peaks if peak.word])
        match = _shared_by_the_pair([peak for peak in peaks if peak.word])
        if opening:
            terms = [opening]
        elif match:
            terms = [match, *terms]
        elif pattern:
            # "Any word before a full stop" says less than the words do.
            terms = [pattern, *terms] if _has_letters(pattern) else [*terms, pattern]
        elif first not in telling and sum(counts[word] for word in telling) < counts[first]:
            terms = [*_in_texts_with(first, nearby), *terms] if nearby else []
        terms = list(dict.fromkeys(terms or map(_written, words)))
        # A name has the first three terms. Those after the blanks serve only to tell two units apart.
        others = [*map(_written, words), *(f"texts with {word}" for word in nearby)]
        return [*terms, *[""] * (3 - len(terms)), *others]
