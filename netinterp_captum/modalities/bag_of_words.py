"""Texts for models that read term counts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.columns import collate, is_array
from ..units.excerpts import Excerpt
from .base import Features, Modality, field_of


@dataclass(frozen=True, eq=False)
class BagOfWords(Modality):
    """Strings for a model that takes a dense tensor ``(batch, terms)``. Features are the terms in a text.

    Args:
        vectorizer: A fitted scikit-learn ``CountVectorizer`` or ``TfidfVectorizer``.

    Example:
        >>> from sklearn.feature_extraction.text import CountVectorizer
        >>> vectorizer = CountVectorizer().fit(texts)
        >>> mlp = nn.Sequential(nn.Linear(len(vectorizer.vocabulary_), 32), nn.ReLU(), nn.Linear(32, 2))
        >>> concepts = LayerConceptGraph(mlp, "1", modality=BagOfWords(vectorizer)).fit(texts, labels)
        >>> top_words = concepts.prototypes(vectorizer.get_feature_names_out(), k=5)
    """

    vectorizer: Any = field(repr=False)

    @cached_property
    def _terms(self) -> np.ndarray:
        return np.asarray(self.vectorizer.get_feature_names_out())

    @staticmethod
    def _text(example: Any) -> str:
        if isinstance(example, Mapping):
            example = field_of(example, ("text", "sentence"), lambda value: isinstance(value, str), "text")
        if not isinstance(example, str):
            raise TypeError(f"BagOfWords takes strings, not {example!r:.60}. Drop missing values.")
        return example

    def encode(self, examples: Sequence[Any]) -> Tensor:
        if is_array(examples[0]):
            return torch.as_tensor(collate(examples), dtype=torch.float32)
        return torch.from_numpy(
            self.vectorizer.transform(map(self._text, examples)).astype(np.float32).toarray()
        )

    def _columns(self, example: Any) -> np.ndarray:
        return np.flatnonzero(self.encode([example])[0].detach().cpu().numpy())

    def _words(self, example: Any) -> list[str]:
        return list(self._terms[self._columns(example)].tolist())

    def features(self, example: Any) -> Features:
        columns = self._columns(example)
        index = torch.full((len(self._terms),), -1)
        index[columns] = torch.arange(len(columns))
        return Features(self._terms[columns].tolist(), index)

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        return Excerpt(
            " ".join(self._words(example)) if is_array(example) else str(self._text(example)), kind="text"
        )

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        return self._words

    def fingerprint(self, example: Any) -> frozenset[Any]:
        return frozenset(self._words(example) or [""])
