"""What ``explain`` returns: one output, accounted for by the units."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from ..base.errors import require_choice
from ..data.batch import Batch
from ..data.feed import Feed
from ..modalities import BagOfWords, Tabular, Text
from .batches import batch_targets, batches_of_cases, measure_batches
from .case import Case, Fitted
from .illustrations import Illustrations, Latents, leading, pushes_by_position
from .shares import Shares, estimate_shares
from .sources import latent_sources
from .targets import ValueFunction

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
        latent_captions: For a language model, their names with the tokens that they promote.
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
        return {unit: latents[0] for unit, latents in islice(leading(self.firings, "unit").items(), N_SHOWN)}

    def named_latents(self) -> list[int]:
        """Those that the print names, and those with the largest shares, which a drawing shows."""
        largest = self.latent_shares.abs().nlargest(N_LATENTS_DRAWN).index.tolist()
        return list(dict.fromkeys([*self.leading_latents().values(), *largest]))

    def latent_caption(self, latent: int) -> str:
        return self.latent_captions.get(latent, self.latent_names[latent])

    def _where(self, latent: int) -> str:
        """Where the latent fired and, if other words made it fire, which."""
        places, sources = self.latent_places[latent], self.latent_sources.get(latent, ())
        if set(sources) <= set(places):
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
            if self.n_latents[unit] > 1:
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


def _places(firings: pd.DataFrame, by: str, name_of: Callable[[int], str]) -> dict[int, tuple[str, ...]]:
    """For each unit or latent, the names of the positions where it added most."""
    sizes = pushes_by_position(firings, by)
    sizes = sizes[sizes >= WORTH_NAMING * sizes.groupby(level=by).transform("max")]
    places: dict[int, dict[str, None]] = defaultdict(dict)
    for owner, position in sizes.groupby(level=by).head(N_PLACES).index:
        places[owner][name_of(position)] = None
    return defaultdict(tuple, {owner: tuple(names) for owner, names in places.items()})


def ledger_of(case: Case, shares: Shares, row: int, latents: Latents) -> Ledger:
    """The ledger of the example in this ``row`` of the shares."""

    def array(tensor: Tensor) -> np.ndarray:
        return tensor.cpu().double().numpy()

    codes, units, modality = shares.codes[row], case.fit.units, case.fit.modality
    latent_units, grid = shares.dictionary.latent_units[codes.indices], tuple(codes.values.shape[:-1])
    fired = (codes.values > 0) & (latent_units >= 0)
    firings = pd.DataFrame(
        {
            "position": fired[None].flatten(0, -2).nonzero()[:, 0].cpu().numpy(),
            "latent": codes.indices[fired].cpu().numpy(),
            "unit": latent_units[fired].cpu().numpy(),
            "code": array(codes.values[fired]),
            "share": array(shares.latents[row][fired]),
        }
    )
    read, shown = case.as_read().example, case.example if case.continued is None else case.continued.prompt
    name_of = cache(lambda position: modality.place(read, position, grid))
    placed = firings if grid else firings[:0]
    unit_places = _places(placed, "unit", name_of)
    return Ledger(
        example=case.example,
        text=modality.outline(shown, case.features).text,
        target=case.target.description,
        output=float(shares.output[row]),
        base=float(shares.base[row]),
        codes=array(shares.dictionary.by_unit(codes)),
        position_shares=array(shares.units[row]),
        position_remainder=array(shares.remainder[row]),
        firings=firings,
        names=[unit.name for unit in units],
        places=[unit_places[unit.index] for unit in units],
        n_latents=[len(unit.latents) for unit in units],
        latent_names={latent: latents.name(latent) for latent in firings.latent.unique().tolist()},
        latent_places=_places(placed, "latent", name_of),
        illustrations=Illustrations(modality, read, case.features, grid, firings, latents),
    )


def with_sources(ledgers: list[Ledger], cases: Sequence[Case], batch: Batch) -> list[Ledger]:
    """The ledgers of texts and tables, with the words or columns that made their leading latents fire.

    The batch has a row for each case, or one row with which all of them begin.
    """
    if not (isinstance(cases[0].fit.modality, Text | Tabular | BagOfWords) and cases[0].has_gradient()):
        return ledgers
    asked = [(number, latent) for number, ledger in enumerate(ledgers) for latent in ledger.named_latents()]
    if not asked:
        return ledgers
    firings: list[list[pd.DataFrame]] = [[] for _ in range(len(batch))]
    for number, latent in asked:
        table = ledgers[number].firings
        firings[number % len(batch)].append(table[table.latent == latent])
    scores_by_row = list(map(iter, latent_sources(cases[0], batch, firings).transpose(0, 1)))
    cases = [case.as_read() for case in cases]
    sources: dict[int, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for number, latent in asked:
        case, scores = cases[number], next(scores_by_row[number % len(batch)])
        by_word = case.per_feature(scores[: len(case.features.index)])
        sources[number][latent] = top_words(case.features.names, by_word)
    return [replace(ledger, latent_sources=sources[number]) for number, ledger in enumerate(ledgers)]


def with_captions(ledgers: list[Ledger], latents: Latents) -> list[Ledger]:
    """One pass of the model serves all the ledgers' leading latents."""
    named = sorted({latent for ledger in ledgers for latent in ledger.named_latents()})
    captions = dict(zip(named, latents.captions(named), strict=True))
    return [replace(ledger, latent_captions=captions) for ledger in ledgers]


def _ledgers_by_case(cases: list[Case], n_steps: int, latents: Latents) -> dict[Case, Ledger]:
    by_case = {}
    for group, batch, value in batches_of_cases(cases):
        fit, max_rows = group[0].fit, group[0].batch_size
        shares = estimate_shares(
            fit.reader, fit.units.dictionary, batch, value, n_steps=n_steps, max_rows=max_rows
        )
        together = [ledger_of(case, shares, row, latents) for row, case in enumerate(group)]
        for case, ledger in zip(group, with_sources(together, group, batch), strict=True):
            if len(group) == 1 or math.isclose(ledger.output, case.output, rel_tol=1e-2, abs_tol=1e-5):
                by_case[case] = ledger
            else:  # The model's output depends on the rest of the batch.
                by_case |= _ledgers_by_case([case], n_steps, latents)
    return by_case


def ledgers(cases: Iterator[Case], n_steps: int, batch_size: int, latents: Latents) -> Ledgers:
    """A ledger for each case, in their order."""
    results = Ledgers()
    while chunk := list(islice(cases, batch_size)):
        by_case = _ledgers_by_case(chunk, n_steps, latents)
        together = [by_case[case] for case in chunk]
        writes = chunk[0].hook_point.model.facts.generates_tokens
        results += with_captions(together, latents) if writes else together
    warn_of_errors(results, "example", range(len(results)))
    return results


def warn_of_errors(results: Sequence[Ledger], kind: str, numbers: Sequence[int]) -> None:
    failed = [number for number, ledger in zip(numbers, results, strict=True) if not ledger.adds_up]
    if failed:
        warnings.warn(
            f"The ledger does not add up for {len(failed)} of {len(results)} {kind}s, first for {kind} {failed[0]}: "
            "the output jumps, or its gradient is cut, between the offset and the layer. Do not trust those "
            "shares. Raise n_steps, or test units with intervene(remove=...).",
            stacklevel=4,
        )


def ledger_shares(fit: Fitted, feed: Feed, target: Any, by_position: bool, n_steps: int) -> list[Tensor]:
    """The ledgers' shares by unit and their deltas, as tensors, from padded batches."""

    def measure(_: Feed, batch: Batch, value: ValueFunction) -> tuple[Tensor, Tensor]:
        shares = estimate_shares(
            fit.reader, fit.units.dictionary, batch, value, n_steps=n_steps, max_rows=feed.batch_size
        )
        return shares.units if by_position else shares.totals, shares.delta

    return measure_batches(batch_targets(fit, feed, target), measure)
