"""Tables in CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

SEPARATORS = "\t,;|"
NO_SEPARATOR = "\x1f"
HEADER_WITHIN = 30
QUOTED = re.compile(r'"(?:[^"]|"")*"')


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], column: str) -> tuple[int, str]:
    """The line that names the column, and the separator with which it does. Lines above it are a title."""
    found = [
        (len(cells) == 1, number, -len(cells), separator)
        for number, line in enumerate(lines[:HEADER_WITHIN])
        for separator in SEPARATORS
        if column_key(column) in map(column_key, cells := _cells(line, separator))
    ]
    if not found:
        widest = max((_cells(line, each) for line in lines[:3] for each in SEPARATORS), key=len, default=[])
        raise ValueError(
            f"no column is called {column!r} among {widest!r:.200}. Name the right one with --text-column, or "
            "add a header row"
        )
    lone = [entry for entry in found if entry[0]]
    # A lone name is the header of a one-column table, unless a wider header follows it as its title.
    alone, number, _, separator = min(found) if not lone or min(found)[1] <= lone[0][1] + 3 else lone[0]
    return number, NO_SEPARATOR if alone else separator


def has_header(lines: list[str], column: str) -> bool:
    """Whether lines that may be plain texts are a table. The word alone counts only in the first."""
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in SEPARATORS:
            cells, below = _cells(line, separator), lines[number + 1 : number + 100]
            is_table = len(cells) > 1 and 2 * sum(separator in each for each in below) > len(below)
            if column_key(column) in map(column_key, cells) and (is_table or not (number or cells[1:])):
                return True
    return False


def hidden_separator(lines: list[str]) -> str | None:
    """What divides most lines into columns: a tab, or a mark beside a first or last field that keeps coming back."""
    some = [line.strip() for line in lines[:1000]]
    if 2 * sum("\t" in line for line in some) > len(some):
        return "\t"
    for separator, side in itertools.product(SEPARATORS[1:], (0, -1)):
        fields = [line.split(separator)[side].strip() for line in some if separator in line]
        are_short = all(len(each.split()) <= 2 for each in fields)
        if len(fields) >= max(4, 0.95 * len(some)) and are_short and len(set(fields)) <= len(fields) / 2:
            return separator
    return None


def _rows(lines: list[str], separator: str, offset: int) -> Iterator[tuple[int, list[str]]]:
    counts = {line.count(separator) for line in lines if line.strip()}
    if separator == "\t" and len(counts) == 1:
        # Many TSV files quote nothing. Where each line is a whole row, a stray quote must not join lines.
        for number, line in enumerate(lines, offset + 1):
            cells = line.rstrip("\n").split("\t")
            yield (
                number,
                [cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell for cell in cells],
            )
        return
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield offset + start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {offset + start} has a stray quotation mark ({error}). Put the whole text in quotes and double "
            "those inside it"
        ) from error


def read_delimited(content: str, column: str) -> list[dict[str, str]]:
    """The rows below the header that names ``column``. Every value stays text."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(content).readlines()
    start, separator = _find_header(lines, column)
    rows = _rows(lines[start:], separator, start)
    header = next(rows)[1]
    names = [column_key(name) for name in header if name.strip()]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"several columns are called {repeated[0]!r}. Rename all but one")
    records = []
    for number, cells in rows:
        if not "".join(cells).strip() or cells == header:
            continue
        if "".join(cells[len(header) :]).strip() or "".join(header[len(cells) :]).strip():
            raise ValueError(
                f"line {number} has {len(cells)} fields where the header has {len(header)}. Put texts that hold "
                f"{separator!r} in quotes, and remove lines that are not rows of the table"
            )
        records.append(dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
    return records
