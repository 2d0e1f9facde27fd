"""Which words of one text meet which of another, as a figure and for pages."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from ..analysis.reporting.ledgers import PairLedger
from .axes import LITERAL, axes_for, empty_plot, set_title
from .highlights import levels_of
from .style import AGAINST, FOR, MUTED, shorten

MAX_ROWS, MAX_COLUMNS = 40, 24
WORTH_WRITING = 0.2  # Of the largest cell.


@dataclass(frozen=True, eq=False)
class AlignmentTable:
    """The words that are drawn: all, or the strongest of a long text. ``weights`` are the cells from -1 to 1."""

    rows: list[str]
    columns: list[str]
    weights: np.ndarray
    labels: np.ndarray
    note: str

    @classmethod
    def of(cls, ledger: PairLedger) -> "AlignmentTable":
        sizes = ledger.alignment.abs().to_numpy()
        rows, columns = (
            np.sort(np.argsort(-sizes.max(axis, initial=0), kind="stable")[:count])
            for axis, count in ((1, MAX_ROWS), (0, MAX_COLUMNS))
        )
        shown = ledger.alignment.iloc[rows, columns]
        weights = shown.to_numpy() / (sizes.max(initial=0) or 1)
        labels = np.where(abs(weights) >= WORTH_WRITING, np.char.mod("%.2f", shown.to_numpy()), "")
        note = f"A cell is what its two words add together. The cells sum to the cosine, {ledger.output:.2f}."
        if shown.shape != sizes.shape:
            note += " Only the strongest words are shown."
        return cls(list(shown.index), list(shown.columns), weights, labels, note)

    @property
    def levels(self) -> np.ndarray:
        return levels_of(self.weights)


def plot_alignment(ledger: PairLedger, *, ax: Axes | None = None) -> Axes:
    """A pair's alignment: a row for each word of the first text, and a column for each word of the second.

    Args:
        ledger: What ``explain`` returns for one pair of texts on an embedding model.
    """
    if not isinstance(ledger, PairLedger):
        raise TypeError(
            "plot_alignment takes the ledger of a pair on an embedding model, such as concepts.explain([(first, "
            f"second)])[0], not a {type(ledger).__name__}."
        )
    if ledger.alignment.empty:
        return empty_plot(ax, "One of the texts has no words.")
    table = AlignmentTable.of(ledger)
    n_rows, n_columns = table.weights.shape
    ax = axes_for(ax, max(6.5, 1.5 + 0.45 * n_columns), 1.8 + 0.28 * n_rows)
    shades = LinearSegmentedColormap.from_list("signed", [AGAINST, "white", FOR])
    ax.imshow(table.weights, cmap=shades, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    for row, column in np.argwhere(table.labels != ""):
        ax.text(column, row, table.labels[row, column], ha="center", va="center", size=8, color="black")
    rows, columns = ([shorten(word, 18) for word in words] for words in (table.rows, table.columns))
    ax.xaxis.tick_top()
    ax.set_yticks(range(n_rows), rows, **LITERAL)
    ax.set_xticks(range(n_columns), columns, rotation=45, ha="left", rotation_mode="anchor", **LITERAL)
    ax.set_xlabel(table.note.replace(" Only", "\nOnly"), size=9, color=MUTED)
    ax.tick_params(length=0, labelsize=9)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    set_title(ax, "Which words make the texts alike?")
    return ax
