"""What ``explain`` returns: one output, accounted for by the units."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ..base.errors import require_choice
from .illustrations import Illustrations, leading

N_SHOWN, N_PLACES, N_LEDGERS_SHOWN, LONGEST_TITLE = 6, 3, 10, 100
N_LATENTS_DRAWN = 5
WORTH_NAMING = 0.2  # of the share at the unit's leading place, or of the leading word's score
UNTRUSTED = 0.1  # of the sum of the ledger's absolute entries

Result = TypeVar("Result")


class Entry(NamedTuple):
    amount: float
    rounded: str
    unit: int | None
    name: str
    where: str
    latent: int | None = None
    latent_name: str = ""


def _joined(places: Sequence[str]) -> str:
    return ("; " if any(", " in place for place in places) else ", ").join(places)


def top_words(words: Sequence[str], scores: np.ndarray) -> tuple[str, ...]:
    """The few words that raise a value most. None of them lowers it."""
    best = np.argsort(-scores, kind="stable")[:N_PLACES]
    return tuple(dict.fromkeys(words[i] for i in best if scores[i] > max(0, WORTH_NAMING * scores.max())))


def title_of(target: str, text: str) -> str:
    """A long text keeps its end too, since that is what a language model continues."""
    text = " ".join(text.split())
    if len(text) > LONGEST_TITLE:
        text = f"{text[: LONGEST_TITLE // 2]}…{text[-LONGEST_TITLE // 2 :]}"
    return f"Why {target} for {text!r}?" if text else f"Why {target}?"


def _largest_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("share", key=abs, ascending=False, kind="stable")


@dataclass(frozen=True, eq=False, repr=False)
class Ledger:
    """One example's ``output = base + shares.sum() + remainder - delta``.

    Attributes:
        example: The example as it was given.
        text: Its text, if it has one.
        target: What is explained, in words.
        output: The target's value.
        base: Its value with the layer at its offset.
        codes: ``(*positions, units)``.
        position_shares: ``(*positions, units)``: what each unit adds at each position.
        position_remainder: ``(*positions,)``: what the rest of the layer adds there.
        firings: A row for each ``latent`` and flat ``position`` at which it fired, with its ``unit``, ``code`` and
            ``share``.
        names, places, n_latents: For each unit, its name, the words or regions where it fired and added most, and
            how many latents it has.
        latent_names, latent_places: The same for each latent that fired.
        latent_sources: For a text or a table, the words or columns that made each of the leading latents fire.
        latent_captions: For a language model, their names with the tokens that they promote. For a picture, the
            captions of those that no class names, with the class that each raises there.
        defined: The units that the user defined and that fired, each with its latent. A print always lists them.
        illustrations: What ``plot_explanation`` draws beside the numbers.
    """

    example: Any
    text: str
    target: str
    output: float
    base: float
    codes: np.ndarray
    position_shares: np.ndarray
    position_remainder: np.ndarray
    firings: pd.DataFrame
    names: Sequence[str]
    places: Sequence[tuple[str, ...]]
    n_latents: Sequence[int]
    latent_names: Mapping[int, str]
    latent_places: Mapping[int, tuple[str, ...]]
    illustrations: Illustrations
    latent_sources: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    latent_captions: Mapping[int, str] = field(default_factory=dict)
    defined: Mapping[int, int] = field(default_factory=dict)

    @property
    def shares(self) -> np.ndarray:
        """``(units,)``: what each unit adds. A silent unit's is exactly 0."""
        return np.asarray(self.position_shares.sum(tuple(range(self.codes.ndim - 1))))

    @property
    def latent_shares(self) -> pd.Series:
        """What each latent that fired adds, by its index. A unit's share is the sum of its latents'."""
        return self.firings.groupby("latent")["share"].sum()

    @property
    def remainder(self) -> float:
        """What the rest of the layer adds, which no unit holds."""
        return float(self.position_remainder.sum())

    @property
    def delta(self) -> float:
        """The error of the sum, which comes from integrating in steps."""
        return float(self.base + self.shares.sum() + self.remainder - self.output)

    @property
    def is_mostly_remainder(self) -> bool:
        """Whether the remainder outweighs the units, both together and one by one."""
        explained = max(abs(self.shares.sum()), np.abs(self.shares).max(initial=0))
        return bool(abs(self.remainder) > explained + 1e-6 * abs(self.output))

    @property
    def adds_up(self) -> bool:
        size = np.abs(self.shares).sum() + abs(self.remainder)
        return bool(abs(self.delta) <= UNTRUSTED * size + 1e-5 * abs(self.output))

    def to_dataframe(self, *, of: str = "units") -> pd.DataFrame:
        """The ``"units"`` or ``"latents"`` that fired, largest absolute share first, with their largest code.

        For a picture, ``box`` is the cell at which each added most: left, top, right and bottom, in its pixels.
        """
        require_choice("of", of, ("units", "latents"))
        if of == "latents":
            table = self.firings.groupby("latent").agg({"unit": "first", "share": "sum", "code": "max"})
            table.insert(0, "name", [self.latent_names[latent] for latent in table.index])
            table["where"] = [_joined(self.latent_places[latent]) for latent in table.index]
            if self.latent_sources:
                table["sources"] = [_joined(self.latent_sources.get(latent, ())) for latent in table.index]
            return _largest_first(self.illustrations.with_boxes(table))
        peaks = self.codes.max(tuple(range(self.codes.ndim - 1)), initial=0)
        table = pd.DataFrame({"name": self.names, "share": self.shares, "code": peaks}).rename_axis("unit")
        table = table.assign(where=[_joined(places) for places in self.places])[peaks > 0]
        return _largest_first(self.illustrations.with_boxes(table))

    def leading_latents(self) -> dict[int, int]:
        """For each of the units that are shown, the latent that pushes furthest its way."""
        return dict(islice(leading(self.firings, "unit").items(), N_SHOWN)) | dict(self.defined)

    def named_latents(self) -> list[int]:
        """Those that the print names, and those with the largest shares, which a drawing shows."""
        largest = self.latent_shares.abs().nlargest(N_LATENTS_DRAWN).index.tolist()
        return list(dict.fromkeys([*self.leading_latents().values(), *largest]))

    def differs_from_its_unit(self, latent: int, unit: int) -> bool:
        """False for a unit's only latent, unless that has a name of its own."""
        return self.n_latents[unit] > 1 or self.latent_names[latent] != self.names[unit]

    def latent_caption(self, latent: int) -> str:
        return self.latent_captions.get(latent, self.latent_names[latent])

    def _where(self, latent: int) -> str:
        """Where the latent fired and, if other words made it fire, which."""
        places, sources = self.latent_places[latent], self.latent_sources.get(latent, ())
        if set(sources) <= {re.sub(r" \(text \d\)$", "", place) for place in places}:
            return _joined(places)
        return f"{_joined(places)} (because of {_joined(sources)})".lstrip()

    def entries(self) -> list[Entry]:
        """The leading units, the others, the remainder, the base, any error, and last their sum, the output.

        If a unit has several latents, its entry names the one that pushes furthest its way. ``where`` says
        where that latent fired, and which words made it fire.
        """
        table, latents = self.to_dataframe(), self.leading_latents()
        leaders, others = table.loc[list(latents)], table.drop(list(latents))
        largest = np.abs([self.output, self.base, self.remainder, others.share.sum(), *leaders.share]).max()
        digits = max(0, 2 - int(np.floor(np.log10(largest)))) if 0 < largest < np.inf else 2

        def entry(amount: float, name: str, where: str = "", unit: int | None = None) -> Entry:
            return Entry(float(amount), f"{amount:+.{digits}f}", unit, name, where)

        entries = []
        for unit, latent in latents.items():
            line = entry(table.share[unit], self.names[unit], self._where(latent), unit)
            if self.differs_from_its_unit(latent, unit):
                line = line._replace(latent=latent, latent_name=self.latent_caption(latent))
            entries.append(line)
        if len(others):
            entries.append(
                entry(others.share.sum(), f"{len(others)} other unit{'s' if len(others) > 1 else ''}")
            )
        entries.append(entry(self.remainder, "remainder", "(what the units leave out)"))
        entries.append(entry(self.base, "base", "(the output with this layer blanked)"))
        if round(self.delta, digits):
            warning = "" if self.adds_up else "(too large to trust the shares)"
            entries.append(entry(-self.delta, "integration error", warning))
        return [*entries, entry(self.output, "output")]

    def _lines(self) -> list[tuple[str, ...]]:
        """Amount, unit, latent and place. The latents' column is left out if it would be empty."""

        def numbered(kind: str, number: int | None, name: str) -> str:
            return name if number is None or name == f"{kind} {number}" else f"{kind} {number}: {name}"

        lines = []
        for _, rounded, unit, name, where, latent, latent_name in self.entries():
            lines.append(
                (rounded, numbered("unit", unit, name), numbered("latent", latent, latent_name), where)
            )
        has_latents = any(line[2] for line in lines)
        return [line if has_latents else (*line[:2], line[3]) for line in lines]

    @property
    def caution(self) -> str:
        """What a reader must know before the shares, if anything."""
        if not self.is_mostly_remainder:
            return ""
        return "This output is mostly remainder: the units do not explain it. Fit on more examples like this one."

    @property
    def title(self) -> str:
        return title_of(self.target, self.text)

    def __repr__(self) -> str:
        lines = self._lines()
        first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
        rows = [
            "  ".join(["", amount.rjust(first), *map(str.ljust, rest, others)]).rstrip()
            for amount, *rest in lines
        ]
        return "\n".join(filter(None, [self.title, self.caution, *rows]))


class Explanations(list[Result]):
    """A list with one result for each example, which shows the first ten."""

    def _shown(self, show: Callable[[Any], str]) -> list[str]:
        rest = [f"… and {len(self) - N_LEDGERS_SHOWN} more"] if len(self) > N_LEDGERS_SHOWN else []
        return [*map(show, self[:N_LEDGERS_SHOWN]), *rest]

    def __repr__(self) -> str:
        return "\n\n".join(self._shown(repr))

    def _repr_html_(self) -> str:
        return "".join(self._shown(lambda result: result._repr_html_()))


class Ledgers(Explanations[Ledger]):
    """One :class:`Ledger` for each example or token."""
