"""A continuation's table of prompt words by tokens, as a figure and for pages."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from ..analysis.reporting.ledgers import ExplainedContinuation
from .axes import LITERAL, axes_for, empty_plot, set_title
from .highlights import levels_of
from .inputs import relative
from .style import AGAINST, FOR, MUTED, shorten

MAX_WORDS, MAX_TOKENS = 60, 40


@dataclass(frozen=True, eq=False)
class WordTable:
    """What is drawn of a continuation. Each column is scaled to its largest score.

    Attributes:
        rows: The places of the words that are shown: all, or the strongest of a long prompt.
        weights: ``(rows, tokens)``, from -1 to 1.
        tokens: Their names, in which white space is visible.
    """

    rows: np.ndarray
    weights: np.ndarray
    tokens: list[str]
    probabilities: list[str]
    note: str

    @classmethod
    def of(cls, result: ExplainedContinuation) -> "WordTable":
        weights = np.stack([relative(column) for column in result.scores.T], 1)
        rows = np.sort(np.argsort(-abs(weights).max(1), kind="stable")[:MAX_WORDS])
        tokens = [token.strip() or repr(token) for token in result.tokens]
        probabilities = [f"{p:.0%}" if p >= 0.005 else "<1%" for p in np.exp(result.log_probabilities)]
        note = "Orange raises the token and blue lowers it. Each column has its own scale."
        if len(rows) < len(weights):
            note += f" These are the {len(rows)} strongest of {len(weights)} words."
        return cls(rows, weights[rows], tokens, probabilities, note)

    @property
    def levels(self) -> np.ndarray:
        return levels_of(self.weights)


def plot_continuation(result: ExplainedContinuation, *, ax: Axes | None = None) -> Axes:
    """The words behind each token of a continuation: a row for each prompt word, and a column for each token.

    Example:
        >>> (why,) = language_concepts.explain(["the film is"], Continuation(max_new_tokens=3))
        >>> ax = plot_continuation(why)
    """
    if not isinstance(result, ExplainedContinuation):
        raise TypeError(
            f"plot_continuation takes one result of explain(prompts, Continuation()), not a {type(result).__name__}."
        )
    if not result.words:
        return empty_plot(ax, "The prompt has no words.")
    table = WordTable.of(result)
    weights, note = table.weights[:, :MAX_TOKENS], table.note.replace(" These", "\nThese")
    n_words, n_tokens = weights.shape
    if n_tokens < len(table.tokens):
        note += f"\nThese are the first {n_tokens} of {len(table.tokens)} tokens."
    width = max(6.5, 1.5 + 0.42 * n_tokens)
    ax = axes_for(ax, width, 2.1 + 0.2 * n_words)
    shades = LinearSegmentedColormap.from_list("signed", [AGAINST, "white", FOR])
    ax.imshow(weights, cmap=shades, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    ax.set_yticks(range(n_words), [shorten(result.words[row], 22) for row in table.rows], **LITERAL)
    ax.set_xticks(range(n_tokens), table.probabilities[:n_tokens], color=MUTED, **LITERAL)
    ax.set_xlabel(f"The token's probability\n{note}", size=9, color=MUTED)
    top = ax.secondary_xaxis("top")
    names = [shorten(token, 16) for token in table.tokens[:n_tokens]]
    top.set_xticks(range(n_tokens), names, rotation=45, ha="left", rotation_mode="anchor", **LITERAL)
    for side in (ax, top):
        side.tick_params(length=0, labelsize=9)
        side.spines[:].set_visible(False)
    ax.grid(False)
    set_title(ax, shorten(f"Why {result.text!r}?", 10 * (width - 1.5)))
    return ax
