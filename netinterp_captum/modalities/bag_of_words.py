"""Texts for models that read what a scikit-learn vectorizer makes of them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from torch import Tensor

from ..base.text import well_formed
from ..data.batch import Batch
from ..data.columns import collate, is_array
from ..units.excerpts import Excerpt
from .base import Features, Modality
from .text_examples import texts_of

WORD = re.compile(r"\w+")


@dataclass(frozen=True, eq=False, kw_only=True)
class _WordsOfText(Features):
    """Words that are removed from the ``text`` itself, since they have no columns of their own."""

    text: str


@dataclass(frozen=True, eq=False)
class BagOfWords(Modality):
    """Strings for a model that takes a dense tensor ``(batch, columns)``. Features are the words of a text.

    A removed word gives the vector of the text without it: TF-IDF is normalised again, and its n-grams go too.

    Gradients share an n-gram among its words. A dense vector, as after ``TruncatedSVD``, has no columns for a word,
    so gradient methods fall back on omission and say so.

    Args:
        vectorizer: A fitted ``CountVectorizer`` or ``TfidfVectorizer``, a ``HashingVectorizer``, or a pipeline or
            union that starts from texts.

    Example:
        >>> from sklearn.feature_extraction.text import CountVectorizer
        >>> vectorizer = CountVectorizer().fit(texts)
        >>> mlp = nn.Sequential(nn.Linear(len(vectorizer.vocabulary_), 32), nn.ReLU(), nn.Linear(32, 2))
        >>> concepts = LayerConceptGraph(mlp, "1", modality=BagOfWords(vectorizer)).fit(texts, labels)
        >>> top_words = concepts.prototypes(vectorizer.get_feature_names_out(), k=5)
    """

    vectorizer: Any = field(repr=False)

    def __post_init__(self) -> None:
        if not hasattr(self.vectorizer, "transform"):
            raise TypeError(
                f"BagOfWords needs a fitted scikit-learn text vectorizer, not a {type(self.vectorizer).__name__}."
            )

    @cached_property
    def _terms(self) -> np.ndarray:
        try:
            return np.asarray(self.vectorizer.get_feature_names_out())
        except AttributeError:  # Hashed columns have no names.
            return np.char.add("column ", np.arange(self._vectors([""]).shape[1]).astype(str))

    def _columns_are_words(self, example: Any) -> bool:
        """A row that comes without its text has only columns to go by."""
        if is_array(example) or not isinstance(self.vectorizer, CountVectorizer):
            return is_array(example)
        analyzer = self.vectorizer.analyzer
        return callable(analyzer) or (analyzer == "word" and self.vectorizer.ngram_range[1] == 1)

    @staticmethod
    def _text(example: Any) -> str:
        if isinstance(example, Mapping):
            example, *others = texts_of(example)
            if others:
                raise ValueError("BagOfWords takes one text, but each record holds a pair. Join the two.")
        if not isinstance(example, str):
            raise TypeError(f"BagOfWords takes strings, not {example!r:.60}. Drop missing values.")
        return well_formed(example)

    def _vectors(self, texts: list[str]) -> sparse.csr_array:
        dtype = np.float64 if self._intake.dtype == torch.float64 else np.float32
        return sparse.csr_array(self.vectorizer.transform(texts), dtype=dtype)

    def encode(self, examples: Sequence[Any]) -> Tensor:
        if is_array(examples[0]):
            return collate(examples, self._intake.dtype).to(self._intake.dtype or torch.float32)
        return torch.from_numpy(self._vectors(list(map(self._text, examples))).toarray())

    def _columns(self, example: Any) -> np.ndarray:
        if is_array(example):
            return np.flatnonzero(self.encode([example])[0].detach().cpu().numpy())
        return np.sort(self._vectors([self._text(example)]).nonzero()[1])

    def _words(self, example: Any) -> list[str]:
        if self._columns_are_words(example):
            return list(self._terms[self._columns(example)].tolist())
        return sorted(set(map(self._key, WORD.findall(self._text(example)))))

    def _key(self, word: str) -> str:
        return word.lower() if getattr(self.vectorizer, "lowercase", True) else word

    def features(self, example: Any) -> Features:
        if not self._columns_are_words(example):
            return self._features_in(self._text(example))
        columns = self._columns(example)
        index = torch.full((len(self._terms),), -1)
        index[columns] = torch.arange(len(columns))
        return Features(self._terms[columns].tolist(), index)

    def _without(self, text: str, removed: set[str]) -> str:
        if not removed:
            return text
        return " ".join(WORD.sub(lambda word: "" if self._key(word[0]) in removed else word[0], text).split())

    def _features_in(self, text: str) -> Features:
        """The words that change the vector. A column is shared among those whose deletion shrinks it."""
        words = self._words(text)
        raw = self.vectorizer.transform([text, *(self._without(text, {word}) for word in words)])
        vectors = sparse.csr_array(raw, dtype=np.float32)
        changes = abs(vectors[[0] * len(words)] - vectors[1:]).sum(1) if words else np.empty(0)
        counted = np.flatnonzero(changes > 1e-7)
        names, index, spread = [words[i] for i in counted], torch.full(vectors.shape[1:], -1), None
        if sparse.issparse(raw) and names:  # In a dense vector every word is in every column.
            columns = vectors[[0]].nonzero()[1]
            sizes = abs(vectors[:, columns].toarray())
            losses = (sizes[0] - sizes[1:][counted]).clip(min=0)
            index[columns[losses.any(0)]] = torch.from_numpy(losses.argmax(0)[losses.any(0)])
            owners, places = losses.nonzero()
            shares = losses[owners, places] / losses.sum(0)[places]
            spread = sparse.csr_array((shares, (owners, columns[places])), shape=(len(names), len(index)))
        return _WordsOfText(names, index, spread=spread, text=text)

    def blank(self, batch: Batch) -> Tensor:
        main = batch.inputs[batch.main]
        if isinstance(self.vectorizer, CountVectorizer):
            return torch.zeros_like(main)
        return self.encode([""]).to(main).expand_as(main)

    def remove(self, batch: Batch, features: Features, keep: Tensor) -> Batch:
        main = batch.inputs[batch.main]
        if isinstance(features, _WordsOfText):
            removed = (set(compress(features.names, row)) for row in keep.logical_not().tolist())
            rows = self.encode([self._without(features.text, words) for words in removed])
            return batch.repeat(len(keep)).with_inputs({batch.main: rows.to(main)})
        variants, norm = super().remove(batch, features, keep), getattr(self.vectorizer, "norm", None)
        if norm is None:
            return variants
        rows, is_intact = variants.inputs[batch.main].detach(), keep.all(1, True).to(main.device)
        scaled = torch.from_numpy(normalize(rows.cpu().numpy(), norm)).to(main)
        return variants.with_inputs({batch.main: torch.where(is_intact, rows, scaled)})

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        text = " ".join(self._words(example)) if is_array(example) else str(self._text(example))
        return Excerpt(text, kind="text")

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        return self._words

    def fingerprint(self, example: Any) -> frozenset[Any]:
        return frozenset(self._words(example) or [""])
