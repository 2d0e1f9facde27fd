"""What ``explain`` returns: one output, accounted for by the units."""

import html
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..attribution.ledger import Account, accounts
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

    @property
    def adds_up(self) -> bool:
        size = np.abs(self.shares).sum() + abs(self.remainder)
        return bool(abs(self.delta) <= UNTRUSTED * size + 1e-5 * abs(self.output))

    def to_dataframe(self) -> pd.DataFrame:
        """The units that fired, largest absolute share first, with their largest code."""
        peaks = self.codes.max(tuple(range(self.codes.ndim - 1)), initial=0)
        columns = {
            "name": self.names,
            "share": self.shares,
            "code": peaks,
            "where": (("; " if any(", " in x for x in each) else ", ").join(each) for each in self.places),
        }
        table = pd.DataFrame({name: list(values) for name, values in columns.items()}).rename_axis("unit")
        return table[peaks > 0].sort_values("share", key=abs, ascending=False, kind="stable")

    def entries(self) -> list[Entry]:
        """The leading units, the others, the remainder, the base, any error, and last their sum, the output."""
        table = self.to_dataframe()
        lines = [
            (row.share, int(unit), row["name"], row["where"]) for unit, row in table[:N_SHOWN].iterrows()
        ]
        rest: list[tuple[float, str, str]] = []
        if n_others := len(table[N_SHOWN:]):
            rest.append((table.share[N_SHOWN:].sum(), f"{n_others} other unit{'s' * (n_others > 1)}", ""))
        rest += [
            (self.remainder, "remainder", "(what no unit holds)"),
            (self.base, "base", "(the layer at its offset)"),
        ]
        largest = max(abs(self.output), *(abs(line[0]) for line in (*lines, *rest)))  # type: ignore[arg-type]
        digits = max(0, 2 - int(np.floor(np.log10(largest)))) if 0 < largest < np.inf else 2
        if round(self.delta, digits):
            rest.append(
                (-self.delta, "integration error", "" if self.adds_up else "(too large to trust the shares)")
            )
        whole = [*lines, *((amount, None, *words) for amount, *words in [*rest, (self.output, "output", "")])]
        return [Entry(float(amount), f"{amount:+.{digits}f}", *others) for amount, *others in whole]  # type: ignore[arg-type]

    def _lines(self) -> list[tuple[str, str, str]]:
        def title(each: Entry) -> str:
            return (
                each.name
                if each.unit is None or each.name == f"unit {each.unit}"
                else f"unit {each.unit}: {each.name}"
            )

        return [(each.rounded, title(each), each.where) for each in self.entries()]

    @property
    def _title(self) -> str:
        text = " ".join(self._heading.split())
        return f"Why {self.target}" + (f" for {text[:100] + '…' * (len(text) > 100)!r}?" if text else "?")

    def __repr__(self) -> str:
        lines = self._lines()
        left, middle = (max(len(line[column]) for line in lines) for column in (0, 1))
        rows = (f"  {amount:>{left}}  {entry:<{middle}}  {where}".rstrip() for amount, entry, where in lines)
        return "\n".join([self._title, *rows])

    def _repr_html_(self) -> str:
        row = (
            '<tr><td style="text-align:right">{}</td>'
            + '<td style="text-align:left;padding-left:1em">{}</td>' * 2
            + "</tr>"
        )
        rows = "".join(row.format(*map(html.escape, line)) for line in self._lines())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self._title)}</b></p>'
            f'<table style="margin-left:0">{rows}</table></div>'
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


def _places(case: Case, codes: np.ndarray, shares: np.ndarray) -> list[tuple[str, ...]]:
    grid, names = codes.shape[:-1], {}

    def leading(unit: int) -> tuple[str, ...]:
        firing, sizes = np.flatnonzero(codes[..., unit]), np.abs(shares[..., unit]).ravel()
        best = firing[np.argsort(-sizes[firing], kind="stable")[:N_PLACES]]
        best = best[sizes[best] >= WORTH_NAMING * sizes.max()].tolist()
        names.update(
            {each: case.fit.modality.place(case.example, each, grid) for each in best if each not in names}
        )
        return tuple(dict.fromkeys(names[each] for each in best))

    return [leading(unit) if grid else () for unit in range(codes.shape[-1])]


def _ledger(case: Case, n_steps: int) -> Ledger:
    account = case_account(case, n_steps)
    codes, shares = (each.cpu().double().numpy() for each in (account.codes, account.shares))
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
        places=_places(case, codes, shares),
        _heading=case.fit.modality.outline(case.example, case.features).text,
    )


def ledgers(cases: Iterable[Case], n_steps: int) -> Ledgers:
    found = Ledgers(_ledger(case, n_steps) for case in cases)
    if failed := [number for number, each in enumerate(found) if not each.adds_up]:
        warnings.warn(
            f"The ledger does not add up for {len(failed)} of {len(found)} examples, first for example {failed[0]}: "
            "the output jumps, or its gradient is cut, between the offset and the layer. Do not trust those "
            "shares. Raise n_steps, or test units with intervene(remove=...).",
            stacklevel=3,
        )
    return found
