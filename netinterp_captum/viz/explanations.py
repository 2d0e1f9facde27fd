"""``plot_explanation``: which concepts decided, where they are, and what they look like."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..analysis.reporting.ledgers import ExplainedContinuation, Ledger
from .axes import draw_picture
from .concept_rows import (
    CROP_SIZE,
    DARK_GREY,
    HEADER,
    LINE,
    MARGIN,
    RowLayout,
    blank_sheet,
    figure_of,
    text_width,
    write,
)
from .continuations import plot_continuation
from .explanation_view import ConceptRow, ExplanationView
from .legend import ClassNames, Legend
from .style import AGAINST, FOR

EXAMPLE_WIDTH = 2.4  # In inches.
WORD_SIZE, WORD_LINE = 8.5, 0.21

PlacedWord = tuple[str, Sequence[ConceptRow], float, float]


def _placed_words(view: ExplanationView) -> list[PlacedWord]:
    """Each word with its concepts, and its x and y in a column. A table's columns each have a line."""
    placed: list[PlacedWord] = []
    x, y = 0.0, WORD_LINE / 2
    for word, concepts in view.words:
        width = text_width(word, WORD_SIZE) + 0.08 * len(concepts) + 0.05
        if x and (x + width > EXAMPLE_WIDTH or view.excerpt.kind == "record"):
            x, y = 0, y + WORD_LINE
        placed.append((word, concepts, x, y))
        x += width
    return placed


def _draw_words(ax: Axes, placed: Sequence[PlacedWord]) -> None:
    for word, concepts, x, y in placed:
        room = EXAMPLE_WIDTH - 0.08 * len(concepts)
        box = concepts and {
            "boxstyle": "round,pad=0.12",
            "fc": concepts[0].colour,
            "ec": DARK_GREY,
            "lw": 0.4,
        }
        text = write(ax, word, MARGIN + x, HEADER + y, room, WORD_SIZE, bbox=box or None)
        if concepts:
            letters = "".join(row.letter for row in concepts)
            ax.annotate(letters, (1, 0.45), (2, 0), text, "offset points", size=6, weight="bold")


def _draw_account_and_key(ax: Axes, view: ExplanationView, note: Sequence[str], y: float) -> None:
    for number, (amount, name) in enumerate(view.account, 1):
        weight = "bold" if number == len(view.account) else "normal"
        if weight == "bold":
            ax.plot([MARGIN, MARGIN + EXAMPLE_WIDTH], [y - LINE / 2] * 2, color=DARK_GREY, lw=0.5)
        write(ax, amount, MARGIN + 0.5, y, 0.55, ha="right", weight=weight)
        write(ax, name, MARGIN + 0.6, y, EXAMPLE_WIDTH - 0.6, weight=weight)
        y += LINE
    y += LINE / 2
    for colour, meaning in zip((FOR, AGAINST), view.sides[::-1], strict=True):
        for step in range(5):
            shade = to_rgba(colour, (step + 1) / 5)
            ax.add_patch(Rectangle((MARGIN + 0.1 * step, y - 0.055), 0.1, 0.11, color=shade, lw=0))
        write(ax, meaning, MARGIN + 0.6, y, EXAMPLE_WIDTH - 0.6)
        y += LINE
    for number, line in enumerate(note):
        write(ax, line, MARGIN, y + 0.03 + 0.75 * LINE * number, EXAMPLE_WIDTH, 7, color=DARK_GREY)


def plot_explanation(
    ledger: Ledger | ExplainedContinuation,
    *,
    k: int = 5,
    of: str | None = None,
    class_names: ClassNames = None,
) -> Figure:
    """One prediction as a figure: which concepts decided it, where they are, and what they look like.

    The example has its leading concepts marked. Each of them has a row with its share as a bar, its heat map or its
    words, and its prototypes. The other concepts and the remainder follow. The model does not run.

    Args:
        ledger: One item of what ``explain`` returns. A continuation is drawn by :func:`plot_continuation`, and each
            of its ``.ledgers`` as any other.
        k: How many concepts get a row, up to 10.
        of: Whether those are ``"latents"`` or ``"units"``. The default is latents. It is units for the paper's
            method, and for a picture whose leading latents have no class while its larger leading units do.
        class_names: A list, or ``{index: name}``, for a model whose configuration has no names.

    Example:
        >>> (why,) = concepts.explain(["not bad at all"])
        >>> figure = plot_explanation(why)
    """
    if isinstance(ledger, list) and len(ledger) == 1:
        return plot_explanation(ledger[0], k=k, of=of, class_names=class_names)
    if isinstance(ledger, ExplainedContinuation):
        return figure_of(plot_continuation(ledger))
    if not isinstance(ledger, Ledger):
        raise TypeError(
            f"plot_explanation takes one ledger, such as concepts.explain(inputs)[0], not a {type(ledger).__name__}."
        )
    view = ExplanationView(ledger, Legend.of((), class_names), k, of, CROP_SIZE)
    layout = RowLayout(view.rows)
    note, words = textwrap.wrap(view.key, 43), _placed_words(view) if view.picture is None else []
    if view.picture is None:
        example_height = words[-1][3] + WORD_LINE / 2 if words else 0
    else:
        example_height = EXAMPLE_WIDTH / max(1, view.picture.aspect)
    left_height = example_height + LINE * (len(view.account) + len(note) + 4)
    left = MARGIN + EXAMPLE_WIDTH + 0.2
    width, height = left + layout.width + MARGIN, HEADER + max(layout.height, left_height) + MARGIN
    ax = blank_sheet(width, height, view.title, f"{view.subtitle} {view.caution}")
    noun = "picture" if view.picture else "row" if view.excerpt.kind == "record" else "text"
    write(ax, f"The {noun} and its concepts", MARGIN, HEADER - 0.1, EXAMPLE_WIDTH, color=DARK_GREY)
    if view.picture is not None:
        draw_picture(ax, view.picture, MARGIN, HEADER, EXAMPLE_WIDTH)
    _draw_words(ax, words)
    _draw_account_and_key(ax, view, note, HEADER + example_height + 1.3 * LINE)
    examples = "Its best examples in the fitted data"
    if layout.has_text:
        examples = "Where it is here, and its best examples in the fitted data"
    amounts = [view.amount(row.share) for row in view.rows]
    layout.draw(ax, left, HEADER, amounts, ["Concept, and what it adds", "Where", examples])
    return figure_of(ax)
