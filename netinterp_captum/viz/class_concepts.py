"""``plot_class_importance``: the concepts that make a class, or that tell two classes apart."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..base.classes import ClassLabels, class_index
from ..concept_graph import LayerConceptGraph
from .concept_rows import CROP_SIZE, HEADER, MARGIN, RowLayout, blank_sheet, figure_of
from .explanation_view import ConceptRow, concept_row, signed
from .legend import ClassNames, Legend

MAX_CLASSES, MAX_ROWS = 4, 20
BLOCK_GAP = 0.35  # In inches.


def _chosen_classes(importance: pd.DataFrame, classes: Any, legend: Legend, labels: ClassLabels) -> list[int]:
    if classes is None:
        classes = importance.columns
    elif isinstance(classes, str) or not isinstance(classes, Iterable):
        classes = [classes]
    numbers = {name: index for index, name in legend.class_names.items()}
    chosen = []
    for item in classes:
        if isinstance(item, str):
            item = numbers[item] if item in numbers else class_index(labels, item)
        if item not in importance.columns:
            known = ", ".join(legend.target_name(int(index)) for index in importance.columns[:10])
            raise ValueError(
                f"The table has no column for {legend.target_name(int(item))}, since no example was of that class. "
                f"It has {known}."
            )
        chosen.append(int(item))
    if not 1 <= len(chosen) <= MAX_CLASSES:
        raise ValueError(
            f"The figure holds 1 to {MAX_CLASSES} classes, not {len(chosen)}. Choose with classes=."
        )
    return chosen


def _rows(concepts: LayerConceptGraph, shares: pd.Series, k: int, legend: Legend) -> list[ConceptRow]:
    kind, rows = str(shares.index.name), []
    for index, share in shares[shares > 0].nlargest(k).items():
        concept = concepts.units[index] if kind == "unit" else concepts.latents[index]
        numbers = (
            f"unit {index}" if kind == "unit" else f"latent {index} of unit {concepts.latents[index].unit}"
        )
        illustration = concepts.latents.illustration(kind, index)
        rows.append(concept_row(legend.concept_name(concept.name), numbers, share, illustration, CROP_SIZE))
    return rows


def plot_class_importance(
    concepts: LayerConceptGraph,
    importance: pd.DataFrame,
    classes: int | str | Iterable[int | str] | None = None,
    *,
    k: int = 5,
    class_names: ClassNames = None,
) -> Figure:
    """For each class, the ``k`` concepts that add most to it, with their prototypes.

    Args:
        importance: What ``class_importance`` returns for these concepts. With ``between``, the figure shows what
            tells the two classes apart.
        classes: A class's name or index, or up to four. The default is all the table's.

    Example:
        >>> importance = class_importance(concepts, texts, of="latents", between=(0, 1))
        >>> figure = plot_class_importance(concepts, importance, class_names=["negative", "positive"])
    """
    if not (isinstance(concepts, LayerConceptGraph) and isinstance(importance, pd.DataFrame)):
        raise TypeError(
            "Pass a fitted LayerConceptGraph, and then the table that class_importance gave for it."
        )
    if importance.index.name not in ("unit", "latent"):
        raise ValueError('The table needs an index named "unit" or "latent", as class_importance gives it.')
    if not 1 <= k <= MAX_ROWS:
        raise ValueError(f"k must be from 1 to {MAX_ROWS}, not {k}.")
    legend = Legend.of(concepts, class_names)
    chosen = _chosen_classes(importance, classes, legend, concepts.fitted.hook_point.model.class_labels)
    names = {index: legend.target_name(index) for index in chosen}
    rivals = [legend.target_name(index) for index in importance.attrs.get("between", ())]
    if rivals:
        title, measure = f"What tells {rivals[0]} and {rivals[1]} apart?", "lead over the other"
    else:
        title, measure = f"What speaks for {' or '.join(names.values())}?", "score"
    subtitle = (
        f"A bar is what the concept adds to a class's {measure}, on average over that class's examples."
    )

    blocks = [_rows(concepts, importance[index], k, legend) for index in chosen]
    all_rows = [row for rows in blocks for row in rows]
    layouts = [RowLayout(rows, all_rows) for rows in blocks]
    height = HEADER + sum(layout.height + BLOCK_GAP for layout in layouts) - BLOCK_GAP + MARGIN
    ax = blank_sheet(max(layout.width for layout in layouts) + 2 * MARGIN, height, title, subtitle)
    top, largest = HEADER, max((row.share for row in all_rows), default=0)
    for name, layout in zip(names.values(), layouts, strict=True):
        heading = f"For {name}" if layout.rows else f"No concept speaks for {name}"
        amounts = [signed(row.share, largest) for row in layout.rows]
        layout.draw(ax, MARGIN, top, amounts, [heading, "", "Its best examples in the fitted data"])
        top += layout.height + BLOCK_GAP
    return figure_of(ax)
