"""A fit's latents as users see them. Names and prototypes are worked out when they are first asked for."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import pandas as pd
from torch import Tensor

from ..base.failures import Attempt
from ..base.sampling import subsample
from ..explain.illustrations import Illustration
from ..modalities import Images, Modality, Tabular
from ..modalities.excerpt_kinds import with_kind
from ..model.reader import Reader
from ..units.class_names import SINK, SINK_RATIO, class_terms
from ..units.concept_units import ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.naming import SLASH, caption, latent_name
from ..units.phrases import shared_words
from .promotion import latent_promotions, next_tokens, promotes_next_tokens

N_PROTOTYPES, N_DRAWN, N_ORDINARY = 10, 5, 1000


@dataclass(frozen=True, repr=False)
class Latent:
    """One direction of the dictionary. It is more specific than its unit, and repeats less well from fit to fit.

    Attributes:
        index: Its place among the fit's latents.
    """

    index: int
    _latents: "LatentSequence"

    @property
    def unit(self) -> int | None:
        """Its unit's index. None if it has none, in which case its part of the layer counts as remainder."""
        unit = int(self._latents.units.dictionary.latent_units[self.index])
        return unit if unit >= 0 else None

    @property
    def direction(self) -> Tensor:
        """``(neurons,)``: what it adds to a row for each 1 of its code."""
        return self._latents.units.dictionary.directions([self.index])[0]

    @property
    def name(self) -> str:
        """From the words at its peaks, or from what its best examples share. Else ``"latent 7"``."""
        return self._latents.name(self.index)

    @property
    def prototypes(self) -> tuple[Prototype, ...]:
        """Up to ten examples, best first. Each ``score`` is the latent's code at the ``position`` where it peaks."""
        return self._latents.prototypes(self.index)

    @property
    def promotes(self) -> tuple[str, ...]:
        """The classes that fall when it is removed from its best prototypes, or the next tokens that it raises alone.

        The model runs to tell.
        """
        return self._latents.promotes([self.index])[0]

    @property
    def caption(self) -> str:
        """Its name and, in a language model, the tokens that it promotes: ``"coffee / tea → shop, cup"``."""
        return self._latents.captions([self.index])[0]

    def __repr__(self) -> str:
        unit = "no unit" if self.unit is None else f"unit {self.unit}"
        return f"<Latent {self.index}: {self.caption!r}, in {unit}>"


class LatentSequence(Sequence[Latent]):
    """All of a fit's latents, as ``concepts.latents`` gives them.

    ``extra_for`` gives a fitted example's ``additional_forward_args``.
    """

    def __init__(
        self,
        units: ConceptUnits,
        reader: Reader,
        modality: Modality,
        extra_for: Callable[[int], tuple[Any, ...]],
    ) -> None:
        self.units, self._reader, self._modality, self.extra_for = units, reader, modality, extra_for
        self._table = units.latent_examples
        self._promotes: dict[int, tuple[str, ...]] = {}

    def __len__(self) -> int:
        return self.units.dictionary.n_latents

    @overload
    def __getitem__(self, index: int) -> Latent: ...
    @overload
    def __getitem__(self, index: slice) -> list[Latent]: ...
    def __getitem__(self, index: int | slice) -> Latent | list[Latent]:
        if isinstance(index, slice):
            return [Latent(number, self) for number in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no latent {index}: this fit has {len(self)}, numbered from 0.")
        return Latent(operator.index(index) % len(self), self)

    @property
    def directions(self) -> Tensor:
        """``(latents, neurons)``, in the layer's own scale: a latent adds its code times its direction to a row."""
        return self.units.dictionary.directions()

    @cached_property
    def largest_codes(self) -> np.ndarray:
        """``(latents,)``: each one's largest code on the fitted data."""
        largest = np.zeros(len(self))
        np.maximum.at(largest, self._table.hits["latent"], self._table.hits["code"])
        return largest

    @cached_property
    def _is_sink(self) -> np.ndarray:
        codes = self.largest_codes
        has_tokens = any(len(grid) == 1 for grid in self._table.grids.values())
        if not (isinstance(self._modality, Images) and has_tokens and codes.any()):
            return np.zeros(len(self), bool)
        return np.asarray(codes > SINK_RATIO * np.median(codes[codes > 0]))

    def _sole_unit(self, latent: int) -> int | None:
        """The unit that has no other latent, if there is one."""
        unit = self[latent].unit
        return unit if unit is not None and len(self.units[unit].latents) == 1 else None

    def _show(self, example: int, position: int) -> Excerpt:
        grid = self._table.grids[example]
        return self._modality.show(self._table.examples[example], position if grid else None, grid)

    def prototypes(self, latent: int, k: int = N_PROTOTYPES) -> tuple[Prototype, ...]:
        table, prototypes = self._table, []
        rows, unit = table.rows_of(latent), self._sole_unit(latent)
        hits = list(enumerate(table.hits[rows].tolist(), rows.start))
        if not hits and unit is not None:  # Files before format 4 have only the units' prototypes.
            return self.units[unit].prototypes
        shown = [(row, hit) for row, hit in hits if hit[2] in table.examples] if table.examples else hits
        for row, (_, code, example, position) in shown[:k]:
            grid = table.grids[example]
            place = tuple(map(int, np.unravel_index(position, grid))) if len(grid) > 1 else position
            prototype = Prototype(example, code, None, place if grid else None, table.labels.get(example))
            if table.examples.get(example) is not None:
                item = table.examples[example]
                if isinstance(self._modality, Images) and grid:
                    others = [] if table.areas is None else table.areas[row].tolist()
                    excerpt = self._modality.show_area(item, [position, *others], grid)
                else:
                    excerpt = with_kind(self._show(example, position), item, len(grid) == 1)
                prototype = replace(prototype, example=item, excerpt=excerpt)
            prototypes.append(prototype)
        return tuple(prototypes)

    @cached_property
    def _ordinary(self) -> tuple[Any, Counter[str], int]:
        """The modality's reader of words, how many of some examples hold each word, and how many those are."""
        held = [index for index, example in self._table.examples.items() if example is not None]
        examples = [self._table.examples[index] for index in subsample(held, N_ORDINARY).tolist()]
        read = self._modality.word_reader(examples) if examples else None
        read = read or (lambda _: ())
        return read, Counter(word for example in examples for word in set(read(example))), len(examples)

    def _share_of(self, word: str) -> float:
        _, counts, n_examples = self._ordinary
        return (counts[word] + 1) / (n_examples + 1)

    def illustration(self, kind: str, index: int) -> Illustration:
        """A ``"unit"``'s or ``"latent"``'s first prototypes, and the words or extreme columns that they share."""
        unit, read = index if kind == "unit" else self[index].unit, self._ordinary[0]
        # Files before format 4 have only the units' prototypes.
        if unit is not None and (kind == "unit" or not len(self._table.hits)):
            prototypes, words = self.units[unit].prototypes[:N_DRAWN], list(self.units[unit].top_words)
        else:
            prototypes = self.prototypes(index, N_DRAWN)
            best = map(self._table.examples.get, self._table.of(index)["example"].tolist())
            words = shared_words([read(other) for other in best if other is not None], self._share_of)
        return prototypes, tuple(words)

    def _name_of_sole_latent(self, latent: int, unit_name: str) -> str:
        """A table's unit is named after the rows on which it scores high, and its one latent may fire on others."""
        terms, names = unit_name.split(SLASH), self._table.names
        if not (
            isinstance(self._modality, Tabular) and all(term.startswith(("high ", "low ")) for term in terms)
        ):
            return unit_name
        if latent not in names:
            words = self.illustration("latent", latent)[1]
            names[latent] = SLASH.join(words[:2]) if set(terms).isdisjoint(words) else ""
        return names[latent] or unit_name

    def name(self, latent: int) -> str:
        table, unit = self._table, self._sole_unit(latent)
        if unit is not None:
            return self._name_of_sole_latent(latent, self.units[unit].name)
        if self._is_sink[latent]:
            return SINK
        if latent not in table.names:
            hits = table.of(latent)
            held = [hit[2:] for hit in hits.tolist() if table.examples.get(hit[2]) is not None]
            # Pictures have no word at a peak, and showing one would open its file.
            peaks = [] if isinstance(self._modality, Images) else [self._show(*place) for place in held]
            name_by_words = latent_name(
                peaks,
                lambda: [self._ordinary[0](table.examples[example]) for example, _ in held],
                self._share_of,
            )
            # The name says where the latent fires, not what it promotes: it may mark a breed's usual background.
            best = hits["example"][:N_PROTOTYPES].tolist()
            classes, otherwise = class_terms(map(table.class_of, best), table.n_classes)
            name_by_classes = f"mostly on {SLASH.join(classes)}" if classes else otherwise
            table.names[latent] = name_by_words or name_by_classes
        return table.names[latent] or f"latent {latent}"

    def promotes(self, latents: Iterable[int | Latent] | None = None) -> list[tuple[str, ...]]:
        """What each of these latents, or all, promotes. Asking for many at once shares the model's passes."""
        chosen = [
            latent.index if isinstance(latent, Latent) else self[latent].index
            for latent in (self if latents is None else latents)
        ]
        missing = [latent for latent in chosen if latent not in self._promotes]
        setting = self.units.dictionary, self._reader, self._modality
        if missing and promotes_next_tokens(self._reader, self._modality):
            codes = {latent: self.largest_codes[latent] for latent in missing}
            self._promotes |= next_tokens(codes, *setting, self.extra_for(0))
        elif missing:
            prototypes = {latent: self.prototypes(latent) for latent in missing}
            self._promotes |= latent_promotions(prototypes, *setting, self.extra_for)
        return [self._promotes[latent] for latent in chosen]

    def captions(self, latents: Sequence[int]) -> list[str]:
        """Each one's name and, in a language model, the tokens that it promotes. Many share one short pass."""
        promoted: list[tuple[str, ...]] = [()] * len(latents)
        if promotes_next_tokens(self._reader, self._modality):
            # A print must not fail because the model cannot run now, or lacks its further arguments.
            with suppress(ValueError), Attempt():
                promoted = self.promotes(latents)
        return [caption(self.name(latent), tokens) for latent, tokens in zip(latents, promoted, strict=True)]

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each latent: its ``name``, its ``unit``, and its ``largest_code`` on the fitted data."""
        columns = {
            "name": [latent.name for latent in self],
            "unit": pd.array([latent.unit for latent in self], "Int64"),
            "largest_code": self.largest_codes,
        }
        return pd.DataFrame(columns, pd.RangeIndex(len(self), name="latent"))

    def __repr__(self) -> str:
        self.captions(range(min(10, len(self))))  # In one pass, where each line would take its own.
        lines = [f"{len(self):,} latents in {len(self.units)} units", *map(repr, self[:10])]
        if len(self) > 10:
            lines.append(f"… and {len(self) - 10:,} more")
        return "\n  ".join(lines)
