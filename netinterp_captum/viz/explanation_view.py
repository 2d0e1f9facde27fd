"""A ledger in the one form that both its figure and its page draw: the example, and a row for each concept."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase

import numpy as np
import pandas as pd
from scipy import ndimage

from ..analysis.reporting.ledgers import MAX_CONCEPTS, Illustration, Ledger, leading
from ..base.errors import require_choice
from ..units.class_names import SHARED, SINK
from ..units.naming import SLASH
from .examples import Drawable, TableRow, close_ups, ids_as_text, stretched_grid
from .highlights import HighlightedText, Span, highlight, highlight_list, levels_of, occurrences
from .inputs import relative
from .legend import Legend
from .pictures import CLOSE_UP_SIZE, Outline, Picture, contour, cropped, faded, fit_within, image_of, tint
from .style import CONCEPT_COLOURS, counted

N_CROPS, N_LINES, N_WORDS = 5, 3, 3
MAX_WORDS, MAX_COLUMNS = 60, 14
MAX_SHARP_CELLS = 10  # Along a side of a heat map.
MARK = 5  # The level of a word or column that marks a concept.


@dataclass(frozen=True, eq=False)
class ConceptRow:
    """``here`` shows where it adds in the example. ``is_rest`` marks the rows of the others and of the remainder."""

    name: str
    detail: str
    share: float
    here: Drawable | None = None
    prototypes: Sequence[Drawable] = ()
    note: str = ""
    letter: str = ""
    colour: str = ""
    is_rest: bool = False


def _in_colour(shown: HighlightedText | TableRow, share: float) -> HighlightedText:
    """Orange and blue stand for the sign of the share here, so a prototype's marks take its concept's."""
    text = TableRow(shown.fields[:N_WORDS]).as_text() if isinstance(shown, TableRow) else shown
    sign = -1 if share < 0 else 1
    before, peak, after = (
        [(words, sign * abs(level)) for words, level in runs] for runs in (text.before, text.peak, text.after)
    )
    return HighlightedText(before, peak, after, text.right_to_left)


def concept_row(
    name: str,
    detail: str,
    share: float,
    illustration: Illustration,
    crop_size: int,
    columns: Sequence[str] = (),
) -> ConceptRow:
    """A table's prototypes show the ``columns`` first, and else those in which they are extreme."""
    prototypes, words = illustration
    marked = [f"high {column}" for column in columns] or words[:N_WORDS] or name.split(SLASH)
    if f"{detail} ".startswith(f"{name} "):  # An unnamed concept gives its number once.
        detail = detail.removeprefix(name).lstrip(" ·")
    if name == SINK:
        return ConceptRow(
            name,
            detail,
            share,
            note="The model parks its attention on these blank patches. They show no object.",
        )
    shown = close_ups(prototypes[:N_CROPS], marked, crop_size)
    crops: list[Drawable] = [drawable for drawable in shown if isinstance(drawable, Picture)]
    lines = [_in_colour(drawable, share) for drawable in shown[:N_LINES] if not isinstance(drawable, Picture)]
    note = "" if shown else "The fit holds no example of it."
    return ConceptRow(name, detail, share, prototypes=crops or lines, note=note)


def signed(amount: float, largest: float) -> str:
    """With as many decimals as give the ``largest`` amount three digits."""
    digits = max(0, 2 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 2
    return f"{amount:+.{digits}f}".replace("-", "\N{MINUS SIGN}")


def _clearer_level(ledger: Ledger, k: int) -> str:
    """The latents, unless they are only the neurons, or a picture's units say far more.

    They do if the leading latents are mostly of no class, and leading units that have a class outweigh all of those.
    """
    if not ledger.illustrations.has_directions:
        return "units"
    latents, units = ledger.latent_shares.abs().nlargest(k), pd.Series(abs(ledger.shares)).nlargest(k)
    of_no_class = sum(size for latent, size in latents.items() if ledger.latent_names[latent] == SHARED)
    with_a_class = sum(
        size for unit, size in units.items() if not ledger.names[unit].startswith((SHARED, "unit "))
    )
    is_picture = ledger.illustrations.excerpt.kind == "picture"
    return "units" if is_picture and latents.sum() < min(2 * of_no_class, with_a_class) else "latents"


class ExplanationView:
    """``of`` is ``"latents"``, ``"units"``, or None for the level that says more."""

    def __init__(
        self,
        ledger: Ledger,
        legend: Legend,
        k: int = 5,
        of: str | None = None,
        crop_size: int = CLOSE_UP_SIZE,
    ) -> None:
        require_choice("of", of, (None, "latents", "units"))
        if not 1 <= k <= MAX_CONCEPTS:
            raise ValueError(f"k must be from 1 to {MAX_CONCEPTS}, not {k}.")
        self.ledger, self.legend, self.crop_size = ledger, legend, crop_size
        self.kind = (of or _clearer_level(ledger, k))[:-1]
        ranked = leading(ledger.firings, self.kind).items()
        self.leaders = dict(list(ranked)[:k])
        self.target = legend.target_name(ledger.target)
        self.excerpt = ledger.illustrations.excerpt
        if self.excerpt.kind == "token ids":
            self.excerpt = ids_as_text(ledger.example.tolist())

    @property
    def title(self) -> str:
        return f"Why {self.target}?"

    @property
    def _rivals(self) -> list[str]:
        """The two sides of a margin. A cosine quotes a text, which may hold any word."""
        return [] if self.target.startswith("the cosine") else self.target.split(" over ")

    @property
    def sides(self) -> tuple[str, str]:
        """What a negative share means, and what a positive one does."""
        rivals = self._rivals
        return (f"for {rivals[1]}", f"for {rivals[0]}") if len(rivals) == 2 else ("lowers it", "raises it")

    @property
    def subtitle(self) -> str:
        rivals, output = self._rivals, self.ledger.output
        if len(rivals) != 2 and re.fullmatch(r"token (\d+|'.*'|\".*\")", self.target):
            return f"Its log-probability is {self.amount(output)}, which is a probability of {math.exp(output):.2g}."
        if len(rivals) != 2:
            return f"Its value is {self.amount(output)}."
        opening, winner, loser = ("In fact the", *rivals[::-1]) if output < 0 else ("The", *rivals)
        sentence = f"{opening} model puts {winner} ahead by {self.amount(abs(output))[1:]}."
        base = self.ledger.base
        if output * (output - base) < 0 and abs(base) > abs(self.ledger.shares).max(initial=0):
            sentence += f" That is due to the base: this example moves it towards {loser}."
        return sentence

    @property
    def key(self) -> str:
        """How to read the marks on the example."""
        if self.excerpt.kind == "record":
            return "A column is marked if its value here made a concept fire."
        if self._canvas is None:
            return "A word is marked where a concept adds most, or if it made that concept fire."
        if self._canvas[1] is None:
            return "This layer's positions do not lie on the picture, so there are no maps."
        return "An outline holds the area where a concept adds most. Each map has its own scale."

    def amount(self, value: float) -> str:
        return signed(
            value, max(map(abs, [self.ledger.output, self.ledger.base, *(r.share for r in self.rows)]))
        )

    @property
    def account(self) -> list[tuple[str, str]]:
        """Amounts and their names. The last is the sum of the others."""
        ledger, n_leaders = self.ledger, len(self.leaders)
        lines = [(row.share, row.name.lower()) for row in self.rows[n_leaders:]]
        if n_leaders:
            letters = {1: "concept A", 2: "concepts A and B"}.get(
                n_leaders, f"concepts A to {self.rows[n_leaders - 1].letter}"
            )
            lines.insert(0, (sum(row.share for row in self.rows[:n_leaders]), letters))
        lines.append((ledger.base, "base, with the layer blanked"))
        if self.amount(ledger.delta).strip("+\N{MINUS SIGN}0."):
            lines.append((-ledger.delta, "integration error"))
        return [(self.amount(amount), name) for amount, name in [*lines, (ledger.output, "total")]]

    @property
    def caution(self) -> str:
        if not self.ledger.adds_up:
            return "The shares do not add up to the output. Do not trust them."
        return self.ledger.caution

    def _by_position(self, is_chosen: np.ndarray) -> np.ndarray:
        chosen = self.ledger.firings[is_chosen]
        return np.bincount(chosen.position, chosen.share, self.ledger.position_remainder.size)

    @cached_property
    def _shares(self) -> list[np.ndarray]:
        """What each leading concept adds at each flat position."""
        return [self._by_position(self.ledger.firings[self.kind] == index) for index in self.leaders]

    @cached_property
    def _canvas(self) -> tuple[Picture, np.ndarray | None] | None:
        """The part of the picture that the layer read, and the flat positions as they lie over it."""
        image = image_of(self.ledger.example) if self.excerpt.kind == "picture" else None
        boxes, grid = self.ledger.illustrations.boxes, None
        if image is None:
            return None
        if boxes is not None:
            patches = np.flatnonzero(np.isfinite(boxes[:, 0]))
            grid = patches.reshape(-1, len(np.unique(boxes[patches, 0])))
            image = cropped(image, (*boxes[patches[0], :2], *boxes[patches[-1], 2:]))
        elif self.excerpt.box is not None:
            image = cropped(image, self.excerpt.box)
        else:
            grid = stretched_grid(self.ledger.position_remainder.shape, image.size)
        return Picture(fit_within(image, 4 * self.crop_size)), grid

    def _heat_map(self, shares: np.ndarray, least: float) -> Picture | None:
        if self._canvas is None or self._canvas[1] is None:
            return None
        picture, grid = self._canvas
        image = faded(fit_within(picture.image, 2 * self.crop_size))
        cells = shares[grid]
        fullness = abs(cells).max() / (max(abs(shares).max(), least) or 1)
        if max(cells.shape) > MAX_SHARP_CELLS and not picture.is_tiny:  # One patch alone would be a speck.
            cells = ndimage.gaussian_filter(cells, 0.04 * max(cells.shape))
            cells = np.sign(cells) * abs(cells) ** 0.7
        return Picture(image, tint(fullness * relative(cells)), has_sharp_cells=picture.is_tiny)

    def _marks(self, shares: np.ndarray, index: int | None, scale: float) -> list[tuple[Span, int]]:
        """The words at which it adds, and those that made it fire or that its prototypes have too."""
        has_positions = bool(self.excerpt.token_spans) and self.ledger.position_remainder.ndim == 1
        spans = zip(
            self.excerpt.token_spans if has_positions else (), levels_of(shares / scale), strict=False
        )
        marks = [(span, int(level)) for span, level in spans if span[0] < span[1] and level]
        if index is not None:
            words = self.ledger.latent_sources.get(self.leaders[index], ())
            if not (words or has_positions):
                shared = self.ledger.illustrations.of(self.kind, index)[1]
                words = tuple(word for word in shared if occurrences(self.excerpt.text, word))[:N_WORDS]
            level = -MARK if shares.sum() < 0 else MARK
            marks += [(span, level) for word in words for span in occurrences(self.excerpt.text, word)]
        return marks

    def _columns(self, index: int) -> Sequence[str]:
        """The columns that made the concept fire."""
        return (
            self.ledger.latent_sources.get(self.leaders[index], ()) if self.excerpt.kind == "record" else ()
        )

    def _here(self, shares: np.ndarray, index: int | None = None, least: float = 0) -> Drawable | None:
        """``index`` is that of a leading concept, and ``least`` the smallest share that may get the full colour."""
        if self._canvas is not None:
            return self._heat_map(shares, least)
        if self.excerpt.kind == "record":
            columns = [] if index is None else self._columns(index)
            values, level = dict(self.excerpt.fields), -MARK if shares.sum() < 0 else MARK
            items = [(f"{column}={values[column]}", level) for column in columns if column in values]
            return highlight_list(items) if items else None
        marks = self._marks(shares, index, max(abs(shares).max(initial=0), least) or 1)
        if not marks:
            return None
        strongest = max(marks, key=lambda mark: mark[1] * np.sign(shares.sum()))[0]
        peak = strongest if self.ledger.position_remainder.ndim else None
        return highlight(self.excerpt.text, marks, peak, around=strongest)

    def _concept(self, rank: int, index: int) -> ConceptRow:
        ledger, shares = self.ledger, self._shares[rank]
        unit = int(ledger.firings.unit[ledger.firings[self.kind] == index].iloc[0])
        name, numbers, places = ledger.names[unit], f"unit {unit}", ledger.places[unit]
        if self.kind == "latent" and ledger.differs_from_its_unit(index, unit):
            name, places = ledger.latent_caption(index), ledger.latent_places[index]
            numbers = f"latent {index} of unit {unit}"
        detail = " · ".join(filter(None, [numbers, ", ".join(places[:2])]))
        illustration = ledger.illustrations.of(self.kind, index)
        row = concept_row(
            self.legend.concept_name(name),
            detail,
            float(shares.sum()),
            illustration,
            self.crop_size,
            self._columns(index),
        )
        return replace(
            row, here=self._here(shares, index), letter=ascii_uppercase[rank], colour=CONCEPT_COLOURS[rank]
        )

    @cached_property
    def rows(self) -> list[ConceptRow]:
        """The leading concepts, all the others together, and the remainder."""
        rows = [self._concept(rank, index) for rank, index in enumerate(self.leaders)]
        # A map of almost nothing stays pale.
        least = min((abs(shares).max() for shares in self._shares), default=0)

        def rest(name: str, shares: np.ndarray, note: str) -> ConceptRow:
            here = self._here(shares, least=least)
            return ConceptRow(name, "", float(shares.sum()), here, note=note, is_rest=True)

        owners = self.ledger.firings[self.kind]
        is_other = ~owners.isin(self.leaders)
        if is_other.any():
            name = counted(owners[is_other].nunique(), "other concept")
            rows.append(
                rest(name, self._by_position(is_other), "Their sum. Each is smaller than those above.")
            )
        remainder = self.ledger.position_remainder.ravel()
        return [*rows, rest("Remainder", remainder, "The part of the layer that the concepts leave out.")]

    @cached_property
    def picture(self) -> Picture | None:
        """The example, with a line around each leading concept."""
        if self._canvas is None:
            return None
        picture, grid = self._canvas
        outlines: list[Outline] = []
        for row, shares in zip(self.rows, self._shares if grid is not None else (), strict=False):
            weights = np.sign(row.share) * shares[grid]
            is_at_class_token = weights.clip(min=0).sum() <= 0.1 * abs(row.share)
            if is_at_class_token or row.name == SINK:
                continue
            points = contour(weights)
            anchor = _free_point(points, [outline.anchor for outline in outlines])
            outlines.append(Outline(points, row.colour, row.letter, anchor))
        return replace(picture, outlines=outlines)

    @cached_property
    def words(self) -> list[tuple[str, list[ConceptRow]]]:
        """The example's words or columns, each with the concepts that lead there. A long one is cut around them."""
        concepts = list(zip(self.rows, self._shares, self.leaders, strict=False))
        if self.excerpt.kind == "record":
            columns = [
                (f"{name} = {value}", [row for row, _, index in concepts if name in self._columns(index)])
                for name, value in self.excerpt.fields
            ]
            if len(columns) <= MAX_COLUMNS:
                return columns
            columns.sort(key=lambda column: not column[1])
            return [*columns[: MAX_COLUMNS - 1], (f"and {len(columns) - MAX_COLUMNS + 1} more columns", [])]
        leading_spans = []
        for row, shares, index in concepts:
            marks = self._marks(shares, index, abs(shares).max() or 1)
            marks.sort(key=lambda mark: -mark[1] * row.share)
            leading_spans += [
                (row, span) for span, level in marks[:N_WORDS] if level * np.sign(row.share) >= MARK
            ]
        words = []
        for word in re.finditer(r"\S{1,24}", self.excerpt.text):
            rows = [row for row, (start, end) in leading_spans if start < word.end() and word.start() < end]
            words.append((word.group(), list(dict.fromkeys(rows))))
        if len(words) <= MAX_WORDS:
            return words
        weights = [sum(abs(row.share) for row in rows) for _, rows in words]
        sums = np.convolve(weights, np.hanning(MAX_WORDS) + 1, "valid")
        start = int(sums.argmax())
        return [("…", [])][:start] + words[start : start + MAX_WORDS] + [("…", [])][: len(sums) - 1 - start]


def _free_point(points: np.ndarray, taken: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The highest point just outside a closed line at which a letter covers no other."""
    outward = points - points.mean(0)
    points = (points + 0.03 * outward / np.linalg.norm(outward, axis=1, keepdims=True).clip(1e-9)).clip(
        0.04, 0.96
    )
    room = np.linalg.norm(points[:, None] - np.reshape(taken, (-1, 2)), axis=2).min(1, initial=0.12)
    x, y = points[np.argmax(100 * room - points[:, 1])].tolist()
    return x, y
