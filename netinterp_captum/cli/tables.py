"""Tables in CSV and TSV files, as people and spreadsheets save them.

The header is found by its column's name, since ``csv.Sniffer`` and pandas cannot skip a title, and the Sniffer
misses the separator of some tables of free text.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

SEPARATORS = "\t,;|"
NO_SEPARATOR = "\x1f"
HEADER_WITHIN, TITLE_WITHIN = 30, 3  # lines
QUOTED = re.compile(r'"(?:[^"]|"")*"')
SUMMARY_TITLE = re.compile(
    r"\W*(?P<certain>grand |sub[- ]?|zwischen|sous-)?"
    r"(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|average|avg|mean|median|count|min|max|合计|总计|合計|итого)"
    r"( (count|rows|records|general|général))?[\W\d]*(rows|records|items)?\W*",
    re.IGNORECASE,
)
FIGURE = re.compile(r"[\W\d]+")

Row = Mapping[str, Any]


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _headers(lines: list[str], column: str) -> Iterator[tuple[int, str]]:
    """The index of each line that names the column, and the separator that gives it the most cells."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        cells = {separator: split_line(line, separator) for separator in SEPARATORS}
        widths = {key: len(row) for key, row in cells.items() if column_key(column) in map(column_key, row)}
        if widths:
            separator = max(widths, key=widths.__getitem__)
            yield index, separator if widths[separator] > 1 else NO_SEPARATOR


def has_header(lines: list[str], column: str) -> bool:
    """Whether lines that may be plain texts are a table. The column's name alone counts only in the first."""
    for index, separator in _headers(lines, column):
        below = lines[index + 1 : index + 100]
        if (index, separator) == (0, NO_SEPARATOR) or 2 * sum(separator in line for line in below) > len(
            below
        ):
            return True
    return False


def headerless_separator(lines: list[str]) -> str | None:
    """What divides most lines into columns: a tab, or a mark beside a first or last field that keeps coming back."""
    lines = [line.strip() for line in lines[:1000]]
    if 2 * sum("\t" in line for line in lines) > len(lines):
        return "\t"
    for separator, side in itertools.product(SEPARATORS[1:], (0, -1)):
        fields = [line.split(separator)[side].strip() for line in lines if separator in line]
        are_short = all(len(field.split()) <= 2 for field in fields)
        if len(fields) >= max(4, 0.95 * len(lines)) and are_short and len(set(fields)) <= len(fields) / 2:
            return separator
    return None


def _numbered_rows(lines: list[str], separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        # Many TSV files quote nothing. Where each line is a whole row, a stray quote must not join lines.
        for number, line in enumerate(lines, first):
            cells = line.rstrip("\n").split("\t")
            yield (
                number,
                [cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell for cell in cells],
            )
        return
    reader, number = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {number} has a stray quotation mark ({error}). Put the whole text in quotes and double those "
            "inside it"
        ) from error


def read_table(content: str, column: str) -> list[Row]:
    """The rows below the header that names ``column``. Every value stays text."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(content).readlines()
    headers = list(_headers(lines, column))
    if not headers:
        splits = itertools.starmap(split_line, itertools.product(lines[:3], SEPARATORS))
        raise ValueError(
            f"no column is called {column!r} among {max(splits, key=len, default=[])!r:.200}. Name the right one "
            "with --text-column, or add a header row"
        )
    # The name alone heads a table of one column, unless a wider header follows and makes it a title.
    wide = [(at, mark) for at, mark in headers if mark != NO_SEPARATOR and at <= headers[0][0] + TITLE_WITHIN]
    start, separator = (wide or headers)[0]
    (_, header), *numbered = _numbered_rows(lines[start:], separator, start + 1)
    names = [column_key(name) for name in header if name.strip()]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"several columns are called {name!r}. Rename all but one")
    rows: list[Row] = []
    for number, cells in numbered:
        if not "".join(cells).strip() or cells == header:
            continue
        if "".join(cells[len(header) :] + header[len(cells) :]).strip():
            raise ValueError(
                f"line {number} has {len(cells)} fields where the header has {len(header)}. Put texts that hold "
                f"{separator!r} in quotes, and remove lines that are not rows of the table"
            )
        rows.append(dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
    return rows


def _summary_title(row: Row, text: str | None) -> re.Match[str] | None:
    """A title such as "Total" in place of the text or, where the text is only a count, in the row's first cell."""
    if text and not FIGURE.fullmatch(text):
        return SUMMARY_TITLE.fullmatch(text)
    cells = (str(cell).strip() for cell in row.values() if cell is not None)
    return SUMMARY_TITLE.fullmatch(next(filter(None, cells), ""))


def summary_rows(rows: Sequence[Row], texts: list[str | None], labels: list[str | None]) -> dict[int, str]:
    """The titles of the rows that a spreadsheet has added to sum up the others, by their index.

    "Average" may also be a review. A summary has a label that is none of the classes or, without classes to tell
    by, it closes the table.
    """
    titles = {index: title for index, title in enumerate(map(_summary_title, rows, texts)) if title}
    ordinary = [index for index, text in enumerate(texts) if text and index not in titles]
    if not ordinary:
        return {}
    classes = {labels[index] for index in ordinary}
    has_classes = any(classes) and len(classes) <= max(2, len(ordinary) / 2)
    summaries = {}
    for index, title in titles.items():
        label, is_last = labels[index], index > ordinary[-1]
        if label is not None and not FIGURE.fullmatch(label) and texts[index] == title.string:
            continue
        if has_classes and label is not None and label in classes:
            if is_last and texts[index]:
                raise ValueError(
                    f"its row {title.string!r} near the end may be an example or a summary of the others. Remove "
                    "it or, if it is an example, move it up"
                )
        elif is_last or title["certain"] or (has_classes and label not in classes):
            summaries[index] = title.string
    return summaries
