"""What ``explain`` returns: one output, accounted for by the units."""

import html
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..base.errors import require_choice
from .accounts import Account, accounts
from .case import Case

N_SHOWN, N_PLACES = 6, 3
WORTH_NAMING = 0.2  # of the share at the unit's leading place
UNTRUSTED = 0.1  # of the sum of the ledger's absolute entries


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


@dataclass(frozen=True, eq=False)
class _FiredLatents:
    """``table`` has each latent's ``unit``, ``share`` and largest ``code``, largest absolute share first."""

    table: pd.DataFrame
    names: Mapping[int, str]
    places: Mapping[int, tuple[str, ...]]
    shared_units: frozenset[int]  # Those that have several latents.

    def leader(self, unit: int, share: float) -> int | None:
        """The unit's latent that pushes furthest the way the unit does. None if the unit is its only latent."""
        shares = self.table.share[self.table.unit == unit]
        return int((shares * np.sign(share)).idxmax()) if unit in self.shared_units else None


@dataclass(frozen=True, eq=False, repr=False)
class Ledger:
    """One example's ``output = base + shares.sum() + remainder - delta``.

    Attributes:
        example: The example as it was given.
        target: What is explained, in words.
        output: The target's value.
        base: Its value with the layer at its offset.
        shares: ``(units,)``: what each unit adds. A silent unit's is exactly 0.
        remainder: What the rest of the layer adds, which no unit holds.
        delta: The error of the sum, which comes from integrating in steps.
        codes: ``(*positions, units)``.
        position_shares: ``(*positions, units)``: the shares before they are summed over positions.
        names: Each unit's name.
        places: For each unit, the words or regions where it fired and added most.
        latent_shares: What each latent that fired adds, by its index. A unit's share is the sum of its latents'.
    """

    example: Any
    target: str
    output: float
    base: float
    shares: np.ndarray
    remainder: float
    delta: float
    codes: np.ndarray
    position_shares: np.ndarray
    names: Sequence[str]
    places: Sequence[tuple[str, ...]]
    _heading: str = field(default="")
    _latents: "_FiredLatents" = field(kw_only=True)

    @property
    def latent_shares(self) -> pd.Series:
        return self._latents.table["share"].sort_index()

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
        """The ``"units"`` or ``"latents"`` that fired, largest absolute share first, with their largest code."""
        require_choice("of", of, ("units", "latents"))
        if of == "latents":
            table = self._latents.table.copy()
            table.insert(0, "name", [self._latents.names[latent] for latent in table.index])
            return table.assign(where=[_joined(self._latents.places[latent]) for latent in table.index])
        peaks = self.codes.max(tuple(range(self.codes.ndim - 1)), initial=0)
        columns = {
            "name": self.names,
            "share": self.shares,
            "code": peaks,
            "where": map(_joined, self.places),
        }
        table = pd.DataFrame({name: list(values) for name, values in columns.items()}).rename_axis("unit")
        return table[peaks > 0].sort_values("share", key=abs, ascending=False, kind="stable")

    def entries(self) -> list[Entry]:
        """The leading units, the others, the remainder, the base, any error, and last their sum, the output.

        A unit's entry names its leading latent, and says where that fired.
        """
        table = self.to_dataframe()
        leaders, others = table[:N_SHOWN], table[N_SHOWN:]
        largest = max(
            abs(self.output),
            abs(self.base),
            abs(self.remainder),
            abs(others.share.sum()),
            *abs(leaders.share),
        )
        digits = max(0, 2 - int(np.floor(np.log10(largest)))) if 0 < largest < np.inf else 2

        def entry(amount: float, name: str, where: str = "", unit: int | None = None) -> Entry:
            return Entry(float(amount), f"{amount:+.{digits}f}", unit, name, where)

        entries = []
        for unit, row in leaders.iterrows():
            line, latent = (
                entry(row.share, row["name"], row["where"], int(unit)),
                self._latents.leader(unit, row.share),
            )
            if latent is not None:
                where = _joined(self._latents.places[latent])
                line = line._replace(where=where, latent=latent, latent_name=self._latents.names[latent])
            entries.append(line)
        if len(others):
            entries.append(
                entry(others.share.sum(), f"{len(others)} other unit{'s' if len(others) > 1 else ''}")
            )
        entries.append(entry(self.remainder, "remainder", "(what no unit holds)"))
        entries.append(entry(self.base, "base", "(the layer at its offset)"))
        if round(self.delta, digits):
            entries.append(
                entry(
                    -self.delta,
                    "integration error",
                    "" if self.adds_up else "(too large to trust the shares)",
                )
            )
        return [*entries, entry(self.output, "output")]

    def _lines(self) -> list[tuple[str, ...]]:
        """Amount, unit, latent and place. The latents' column is left out if it would be empty."""

        def title(kind: str, number: int | None, name: str) -> str:
            return name if number is None or name == f"{kind} {number}" else f"{kind} {number}: {name}"

        lines = [
            (
                line.rounded,
                title("unit", line.unit, line.name),
                title("latent", line.latent, line.latent_name),
                line.where,
            )
            for line in self.entries()
        ]
        return [line if any(other[2] for other in lines) else (*line[:2], line[3]) for line in lines]

    @property
    def caution(self) -> str:
        """What a reader must know before the shares, if anything."""
        if not self.is_mostly_remainder:
            return ""
        return "This output is mostly remainder: the units do not explain it. Fit on more examples like this one."

    @property
    def _title(self) -> str:
        text = " ".join(self._heading.split())
        return f"Why {self.target}" + (f" for {text[:100] + '…' * (len(text) > 100)!r}?" if text else "?")

    def __repr__(self) -> str:
        lines = self._lines()
        first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
        rows = [
            "  ".join(["", amount.rjust(first), *map(str.ljust, rest, others)]).rstrip()
            for amount, *rest in lines
        ]
        return "\n".join(filter(None, [self._title, self.caution, *rows]))

    def _repr_html_(self) -> str:
        def row(amount: str, *rest: str) -> str:
            cells = "".join(
                f'<td style="text-align:left;padding-left:1em">{html.escape(text)}</td>' for text in rest
            )
            return f'<tr><td style="text-align:right">{amount}</td>{cells}</tr>'

        caution = f"<p>{self.caution}</p>" if self.caution else ""
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self._title)}</b></p>{caution}'
            f'<table style="margin-left:0">{"".join(row(*line) for line in self._lines())}</table></div>'
        )


class Ledgers(list[Ledger]):
    """A list with one :class:`Ledger` an example, which shows the first ten."""

    def _rest(self) -> list[str]:
        return [f"… and {len(self) - 10} more"] * (len(self) > 10)

    def __repr__(self) -> str:
        return "\n\n".join([*map(repr, self[:10]), *self._rest()])

    def _repr_html_(self) -> str:
        return "".join([*(each._repr_html_() for each in self[:10]), *self._rest()])


def case_account(case: Case, n_steps: int = 50) -> Account:
    fit = case.fit
    return accounts(
        fit.reader, fit.units.dictionary, case.batch, case.goal.readout, n_steps, case.batch_size
    )[0]


def _places(firings: pd.DataFrame, by: str, name_of: Callable[[int], str]) -> dict[int, tuple[str, ...]]:
    """For each unit or latent, the names of the positions where it added most."""
    sizes = firings.groupby([by, "position"]).share.sum().abs().sort_values(ascending=False, kind="stable")
    sizes = (
        sizes[sizes >= WORTH_NAMING * sizes.groupby(level=by).transform("max")]
        .groupby(level=by)
        .head(N_PLACES)
    )
    places: dict[int, dict[str, None]] = defaultdict(dict)
    for owner, position in sizes.index:
        places[owner][name_of(position)] = None
    return defaultdict(tuple, {owner: tuple(names) for owner, names in places.items()})


def _firings(case: Case, account: Account) -> pd.DataFrame:
    """One row for each position and latent of a unit that fired there."""
    parts = account.latents.indices, account.latents.values, account.latent_shares
    indices, values, shares = (part[None].flatten(0, -2).cpu().numpy() for part in parts)
    units = case.fit.units.dictionary.latent_units.cpu().numpy()[indices]
    fired = (values > 0) & (units >= 0)
    columns = {"latent": indices, "unit": units, "share": shares.astype(float), "code": values.astype(float)}
    return pd.DataFrame(
        {"position": fired.nonzero()[0]} | {name: cells[fired] for name, cells in columns.items()}
    )


def _ledger(case: Case, n_steps: int, name_of_latent: Callable[[int], str]) -> Ledger:
    account, units = case_account(case, n_steps), case.fit.units
    codes, shares = (each.cpu().double().numpy() for each in (account.codes, account.shares))
    firings, grid = _firings(case, account), codes.shape[:-1]
    name_of = cache(lambda position: case.fit.modality.place(case.example, position, grid))
    unit_places, latent_places = (
        _places(firings if grid else firings[:0], by, name_of) for by in ("unit", "latent")
    )
    table = firings.groupby("latent").agg({"unit": "first", "share": "sum", "code": "max"})
    latents = _FiredLatents(
        table.sort_values("share", key=abs, ascending=False, kind="stable"),
        {latent: name_of_latent(latent) for latent in table.index.tolist()},
        latent_places,
        frozenset(unit.index for unit in units if len(unit.latents) > 1),
    )
    return Ledger(
        example=case.example,
        target=case.target_in_words,
        output=account.output,
        base=account.base,
        shares=shares.sum(tuple(range(shares.ndim - 1))),
        remainder=account.remainder,
        delta=account.delta,
        codes=codes,
        position_shares=shares,
        names=[unit.name for unit in case.fit.units],
        places=[unit_places[unit.index] for unit in units],
        _heading=case.fit.modality.outline(case.example, case.features).text,
        _latents=latents,
    )


def ledgers(cases: Iterable[Case], n_steps: int, name_of_latent: Callable[[int], str]) -> Ledgers:
    found = Ledgers(_ledger(case, n_steps, name_of_latent) for case in cases)
    if failed := [number for number, each in enumerate(found) if not each.adds_up]:
        warnings.warn(
            f"The ledger does not add up for {len(failed)} of {len(found)} examples, first for example {failed[0]}: "
            "the output jumps, or its gradient is cut, between the offset and the layer. Do not trust those "
            "shares. Raise n_steps, or test units with intervene(remove=...).",
            stacklevel=3,
        )
    return found
