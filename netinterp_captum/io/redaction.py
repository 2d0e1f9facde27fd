"""What a fit may pass on of the user's data, in a file or a report."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.text import words_in
from ..fitting.latents import LatentSequence
from ..modalities import Images, Modality
from ..modalities.excerpt_kinds import with_kind
from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.naming import SLASH, placeholder_name
from .cropping import visible_box
from .trimming import Trimmer, result_or_none

MIN_TEXTS = 3  # A word that stands in fewer of the prototypes could give one of them away.


def all_prototypes(units: ConceptUnits) -> list[Prototype]:
    """Those of the units. The latents' are made from ``latent_examples`` when asked for."""
    return [prototype for unit in units for prototype in unit.all_prototypes]


class Redactor:
    """Cuts examples, and their excerpts with them, down to what the model was given.

    A page shows examples and does not hold them. So ``for_page``, pictures keep their captions, and an example
    that cannot be trimmed is left for its modality to show.
    """

    def __init__(self, modality: Modality, for_page: bool = False) -> None:
        self.modality, self.for_page = modality, for_page
        self._trimmer = Trimmer(modality)
        self._examples: dict[int, tuple[Any, Any]] = {}
        self._visible: dict[int, list[np.ndarray]] = {}  # A picture's box before and after it is cropped.

    def units(self, units: ConceptUnits) -> ConceptUnits:
        units = units.map_prototypes(lambda _, prototype: self.prototype(prototype))
        if self.for_page:
            return units
        definitions = []
        for definition in units.definitions:
            trials = [list(map(self._trimmer.trimmed, examples)) for examples in definition.trials]
            is_whole = all(example is not None for examples in trials for example in examples)
            definitions.append(replace(definition, trials=(trials[0], trials[1]) if is_whole else ((), ())))
        table = units.latent_examples
        examples = {index: self._trimmed(index, example)[1] for index, example in table.examples.items()}
        # Names that came from the whole examples are worked out again from what is left of them.
        table = replace(table, examples=examples, names={} if examples else table.names)
        return replace(
            units, dictionary=units.dictionary.with_definitions(definitions), latent_examples=table
        )

    def _trimmed(self, index: int, example: Any) -> tuple[Any, Any]:
        """The example as it was first seen, and what is left of it."""
        if index not in self._examples:
            self._examples[index] = example, None if example is None else self._trimmer.trimmed(example)
        return self._examples[index]

    def prototype(self, prototype: Prototype) -> Prototype:
        if prototype.example is None:
            return prototype
        original, example = self._trimmed(prototype.index, prototype.example)
        if example is original or (example is None and self.for_page):
            return prototype
        excerpt = None if example is None else result_or_none(self._excerpt, prototype, example)
        return replace(prototype, example=example, excerpt=excerpt or Excerpt())

    def _excerpt(self, prototype: Prototype, example: Any) -> Excerpt:
        if isinstance(self.modality, Images):
            return self._picture_excerpt(self.modality, prototype, example)
        if prototype.profile is None or prototype.position is None:
            return with_kind(self.modality.show(example, None, ()), example, False)
        grid = prototype.profile.shape
        position = int(np.ravel_multi_index(tuple(np.atleast_1d(prototype.position)), grid))
        return with_kind(self.modality.show(example, position, grid), example, len(grid) == 1)

    def _picture_excerpt(self, modality: Images, prototype: Prototype, example: Any) -> Excerpt:
        """The boxes move into the pixels of the cropped picture."""
        excerpt = prototype.excerpt
        if prototype.index not in self._visible:
            boxes = (visible_box(modality, picture) for picture in (prototype.example, example))
            self._visible[prototype.index] = [np.reshape(box, (2, 2)) for box in boxes]
        old, new = self._visible[prototype.index]

        def moved(box: Any) -> Any:
            if box is None or np.array_equal(old, new):
                return box
            corners = new[0] + (np.reshape(box, (2, 2)) - old[0]) * (new[1] - new[0]) / (old[1] - old[0])
            return tuple(corners.ravel().tolist())

        caption = excerpt.text if self.for_page else ""
        return Excerpt(caption, box=moved(excerpt.box), kind=excerpt.kind, area=moved(excerpt.area))


def _without_rare_words(unit: ConceptUnit, n_texts: Mapping[str, int]) -> ConceptUnit:
    quoted = words_in(" ".join([*unit.top_words, *(best.excerpt.text for best in unit.prototypes)]))
    rare = {word for word in quoted if n_texts[word] < MIN_TEXTS}
    top_words = tuple(word for word in unit.top_words if rare.isdisjoint(words_in(word)))
    terms = unit.name.split(SLASH)
    kept = [term for term in terms if rare.isdisjoint(words_in(term))]
    is_defined = unit.accuracy is not None
    if kept == terms or is_defined:
        return replace(unit, top_words=top_words)
    name = f"{SLASH.join(kept)} ({placeholder_name(unit.index)})" if kept else placeholder_name(unit.index)
    return replace(unit, top_words=top_words, name=name)


def _latent_names(latents: LatentSequence, modality: Modality) -> dict[int, str]:
    """Without the terms that quote a word which stands in only a few texts."""
    table = latents.units.latent_examples
    names = {latent.index: latent.name for latent in latents if len(table.of(latent.index))}
    shown = (modality.show(example, None, ()) for example in table.examples.values() if example is not None)
    texts = {excerpt.text for excerpt in shown if excerpt.kind != "picture"} - {""}
    n_texts = Counter(word for text in texts for word in words_in(text))

    def is_common(term: str) -> bool:
        return not any(0 < n_texts[word] < MIN_TEXTS for word in words_in(term))

    return {latent: SLASH.join(filter(is_common, name.split(SLASH))) for latent, name in names.items()}


def without_examples(units: ConceptUnits, modality: Modality, latents: LatentSequence) -> ConceptUnits:
    """Prototypes keep their index, score and position. Names keep the words that several texts share."""
    texts = {whole.excerpt.text for whole in all_prototypes(units) if whole.excerpt.kind == "text"} - {""}
    if texts:
        n_texts = Counter(word for text in texts for word in words_in(text))
        units = replace(units, units=tuple(_without_rare_words(unit, n_texts) for unit in units))
    units = units.map_prototypes(
        lambda _, whole: Prototype(whole.index, whole.score, position=whole.position)
    )
    definitions = tuple(replace(definition, trials=((), ())) for definition in units.definitions)
    table = replace(
        units.latent_examples, examples={}, labels={}, predictions={}, names=_latent_names(latents, modality)
    )
    return replace(units, dictionary=units.dictionary.with_definitions(definitions), latent_examples=table)
