"""Examples and labels from users' files and folders."""

import gzip
import json
import os
import re
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .tables import (
    SEPARATORS,
    Row,
    column_key,
    has_header,
    headerless_separator,
    read_table,
    split_line,
    summary_rows,
)

IMAGE_SUFFIX = re.compile(
    r"\.(p?jpe?g|jpe|jfif|mpo|jp2|j2k|a?png|gif|webp|avif|bmp|dib|tiff?|tga|pcx|ico|qoi|p[pgbn]m)",
    re.IGNORECASE,
)
PAIR_COLUMN = "text_pair"  # The name in transformers' tokenizers and pipelines.
DECIMAL_COMMA = re.compile(r"[+-]?\d+(?:,(\d+))?")
MAX_CLASSES = 20  # More distinct numbers than this are amounts.
UTF_8 = "utf-8-sig"  # With or without a byte order mark.

Labels = list[str | None]


@dataclass(frozen=True)
class Columns:
    text: str = "text"
    label: str | None = None
    pair: str | None = None


def read_data(path: Path, columns: Columns, encoding: str = UTF_8) -> tuple[list[Any], Labels]:
    """The pictures' paths in a folder, or the texts in a file, and their labels."""
    if path.is_dir():
        return _read_images(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. DATA is a file of texts or a folder of images.")
    with _reading(path):
        rows = _read_rows(path, columns, encoding)
        if not rows:
            raise ValueError("it has no rows")
        texts = _column(rows, columns.text, "--text-column")
        labels = _column(rows, columns.label or "label", columns.label and "--label-column")
        pairs = _column(rows, columns.pair or PAIR_COLUMN, columns.pair and "--pair-column")
        has_pairs = columns.pair or (any(pairs) and column_key(columns.text) != PAIR_COLUMN)
        is_table = len(rows[0]) > 1 or ".txt" not in path.name.lower()
        summaries = summary_rows(rows, texts, labels) if is_table else {}
        kept = [
            i for i in range(len(rows)) if texts[i] and (pairs[i] or not has_pairs) and i not in summaries
        ]
        if not kept:
            raise ValueError(
                f"column {columns.pair if any(texts) and columns.pair else columns.text!r} is empty"
            )
        labels = _in_one_spelling([labels[i] for i in kept])
    if len(kept) + len(summaries) < len(rows):
        _warn_of_leaving_out(f"{len(rows) - len(kept) - len(summaries):,} rows that have no text")
    if summaries:
        _warn_of_leaving_out(
            f"the spreadsheet's summary rows: {', '.join(dict.fromkeys(summaries.values()))}"
        )
    return [(texts[i], pairs[i]) if has_pairs else texts[i] for i in kept], labels


def relabelled(labels: Labels, path: Path, encoding: str = UTF_8) -> Labels:
    """Each label replaced by the class that the file at ``path`` gives it, if it gives one."""
    keys = {_label_key(label) for label in labels if label}
    with _reading(path):
        content = _read_text(path, encoding)
        if path.suffix.lower() == ".json":
            entries = json.loads(content)
            if not isinstance(entries, dict) or not all(isinstance(x, str | int) for x in entries.values()):
                raise ValueError('it is not an object such as {"folder": "class"}')
            readings = [list(entries.items())]
        else:  # The right separator is the one after which the most labels are found.
            readings = [_first_and_rest(content, separator) for separator in SEPARATORS + " "]
        pairs = max(readings, key=lambda reading: sum(_label_key(label) in keys for label, _ in reading))
        classes: dict[str, str] = {}
        for label, name in pairs:
            if _label_key(label) in keys and classes.setdefault(_label_key(label), str(name)) != str(name):
                raise ValueError(f"it gives {label!r} two classes. Keep one")
        if not classes:
            raise ValueError(
                f"it gives a class to none of the labels {sorted(keys)[:3]}. Write a folder's name or a label, a "
                "comma and its class on each line"
            )
    return [label and classes.get(_label_key(label), label) for label in labels]


def _first_and_rest(content: str, separator: str) -> list[tuple[str, Any]]:
    """A class's name may hold the separator, as ImageNet's "tench, Tinca tinca" does."""
    rows = (list(filter(None, map(str.strip, split_line(line, separator)))) for line in content.splitlines())
    return [(cells[0], f"{separator.strip()} ".join(cells[1:])) for cells in rows if len(cells) > 1]


def require_image(path: Path) -> Path:
    from ..base.pictures import picture_file, require_readable

    with picture_file(path) as image:
        image.verify()
    with picture_file(path) as image:  # verify() leaves the file unusable.
        require_readable(image)
    return path.resolve()


def _warn_of_leaving_out(what: str) -> None:
    warnings.warn(f"left out {what}", stacklevel=3)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def _files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Through links too, except those that lead back up."""
    above |= {folder.resolve()}
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if not entry.exists():
            raise FileNotFoundError(
                f"{entry} is a link to {os.readlink(entry)}, which is missing. Mend or remove it."
            )
        if not entry.is_dir():
            yield entry
        elif not any(ancestor.is_relative_to(entry.resolve()) for ancestor in above):
            yield from _files_in(entry, above)


def _read_images(folder: Path) -> tuple[list[Any], Labels]:
    files = list(_files_in(folder))
    images = [file for file in files if IMAGE_SUFFIX.fullmatch(file.suffix)]
    if not images:
        raise ValueError(
            f"{folder} holds no images, such as .jpg, .png or .tif files. For texts, name the file."
        )
    if len(images) < len(files):
        others = {file.suffix.lower() or "no suffix" for file in set(files) - set(images)}
        suffixes = ", ".join(sorted(others)[:5])
        _warn_of_leaving_out(
            f"{len(files) - len(images):,} files that are not named as pictures ({suffixes})"
        )
    labels = [image.relative_to(folder).parent.name.strip() or None for image in images]
    return list(map(require_image, images)), _in_one_spelling(labels)


def _read_text(path: Path, encoding: str) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            content = str(file.read())
        if "\0" in content:  # UTF-16 without a byte order mark decodes as UTF-8, into nonsense.
            raise UnicodeError("it holds NUL characters, which no text does")
        return content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip archive ({error}). Copy or pack it again") from error
    except UnicodeError as error:
        raise ValueError(
            f"{error}. Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from error


def _read_rows(path: Path, columns: Columns, encoding: str) -> list[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv", ".tab"):
        return read_table(_read_text(path, encoding), columns.text)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_rows(_read_text(path, encoding))
    if suffix == ".txt":
        return _text_rows(_read_text(path, encoding), columns)
    if suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        return list(parquet.read_table(path).to_pylist())
    raise ValueError("its type is not one of .csv, .tsv, .jsonl, .parquet and .txt. Save it as one of those")


def _json_rows(content: str) -> list[Row]:
    rows = []
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not JSON ({error.msg}). Write one object on each line"
            ) from error
        if not isinstance(rows[-1], dict):
            raise ValueError(
                f'line {number} is not an object such as {{"text": "..."}}. Write one on each line'
            )
    return rows


def _text_rows(content: str, columns: Columns) -> list[Row]:
    """One text on each line, unless it is a table: spreadsheets save those as .txt too."""
    lines = [line for line in content.split("\n") if line.strip()]
    if columns.label or columns.pair or has_header(lines, columns.text):
        return read_table(content, columns.text)
    if all(line.startswith("{") and line.rstrip().endswith("}") for line in lines):
        return _json_rows(content)
    separator = headerless_separator(lines)
    if separator:
        raise ValueError(
            f"its lines look like columns divided by {separator!r}, but none is called {columns.text!r}. Add a header "
            "row, or name the column with --text-column. For whole lines, save a .csv with one column"
        )
    return [{columns.text: line} for line in lines]


def _column(rows: Sequence[Row], name: str, flag: str | None) -> list[str | None]:
    """The column's values as stripped text. With a ``flag`` to name it, the column must exist."""
    by_key = [{column_key(key): value for key, value in row.items()} for row in rows]
    if flag and not any(column_key(name) in row for row in by_key):
        raise ValueError(
            f"no column is called {name!r} among {list(rows[0])}. Name the right one with {flag}"
        )
    values = [row.get(column_key(name)) for row in by_key]
    if any(isinstance(value, dict | list | bytes) for value in values):
        raise ValueError(f"column {name!r} holds lists or objects. Give it one text or number in each row")
    return [None if value is None or value != value else str(value).strip() or None for value in values]


def _label_key(label: str) -> str:
    """macOS writes an accent in a folder's name as a character of its own, and letters may be full-width."""
    return unicodedata.normalize("NFKC", label).strip().casefold()


def _in_one_spelling(labels: Labels) -> Labels:
    """Labels that differ only in letter case take their commonest spelling, and amounts a decimal point."""
    counts = Counter(label for label in labels if label)
    numbers = [DECIMAL_COMMA.fullmatch(label) for label in counts]
    if len(counts) > MAX_CLASSES and all(numbers):
        if {len(number[1]) for number in numbers if number and number[1]} == {3}:
            raise ValueError("its labels may have a decimal comma or one for thousands. Write 1.234 or 1234")
        return [label and label.replace(",", ".") for label in labels]
    spellings = {_label_key(label): label for label, _ in reversed(counts.most_common())}
    return [label and spellings[_label_key(label)] for label in labels]
