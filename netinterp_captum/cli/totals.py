"""The rows that a spreadsheet adds to sum up the others."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

TITLE = re.compile(
    r"\W*(?P<certain>grand |sub[- ]?|zwischen|sous-)?"
    r"(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|average|avg|mean|median|count|min|max|合计|总计|合計|итого)"
    r"( (count|rows|records|general|général))?[\W\d]*(rows|records|items)?\W*",
    re.IGNORECASE,
)
FIGURE = re.compile(r"[\W\d]+")


def _title(record: Mapping[str, Any], text: str | None) -> re.Match[str] | None:
    """A title such as "Total" in place of the text or, where the text is only a count, in the row's first cell."""
    if text and not FIGURE.fullmatch(text):
        return TITLE.fullmatch(text)
    cells = (str(cell).strip() for cell in record.values() if cell is not None)
    return TITLE.fullmatch(next(filter(None, cells), ""))


def summary_rows(
    records: Sequence[Mapping[str, Any]], texts: Sequence[str | None], labels: Sequence[str | None]
) -> dict[int, str]:
    """Each summary row's title, by its index.

    "Average" may also be a review. A summary has a label that is none of the classes or, without classes to tell
    by, it closes the table.
    """
    titles = {row: title for row, title in enumerate(map(_title, records, texts)) if title}
    ordinary = [row for row, text in enumerate(texts) if text and row not in titles]
    if not ordinary:
        return {}
    classes = {labels[row] for row in ordinary}
    has_classes = any(classes) and len(classes) <= max(2, len(ordinary) / 2)
    summaries = {}
    for row, title in titles.items():
        label, is_last = labels[row], row > ordinary[-1]
        is_figure = label is None or bool(FIGURE.fullmatch(label))
        if not is_figure and texts[row] == title.string:
            continue
        if has_classes and label is not None and label in classes:
            if is_last and texts[row]:
                raise ValueError(
                    f"its row {title.string!r} near the end may be an example or a summary of the others. Remove "
                    "it or, if it is an example, move it up"
                )
        elif is_last or title["certain"] or (has_classes and label not in classes):
            summaries[row] = title.string
    return summaries
