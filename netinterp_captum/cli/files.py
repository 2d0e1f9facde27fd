"""Examples and labels from users' files and folders."""

import gzip
import json
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .delimited import column_key, has_header, hidden_separator, read_delimited
from .totals import summary_rows

IMAGE_SUFFIXES = {
    *(
        ".jpg",
        ".jpeg",
        ".jfif",
        ".jpe",
        ".pjpeg",
        ".mpo",
        ".jp2",
        ".j2k",
        ".png",
        ".apng",
        ".gif",
        ".webp",
        ".avif",
    ),
    *(".bmp", ".dib", ".tif", ".tiff", ".tga", ".pcx", ".ico", ".qoi", ".ppm", ".pgm", ".pbm", ".pnm"),
}
PAIR_COLUMN = "text_pair"  # The name in transformers' tokenizers and pipelines.
DECIMAL_COMMA = re.compile(r"[+-]?\d+(?:,(\d+))?")


@dataclass(frozen=True)
class Columns:
    text: str = "text"
    label: str | None = None
    pair: str | None = None


@dataclass(frozen=True)
class Data:
    examples: list[Any]
    labels: list[str | None]
    n_skipped: int = 0
    skipped: str = "rows that have no text"
    summaries: tuple[str, ...] = ()  # The titles of the spreadsheet's summary rows, which were left out.

    def spread(self, limit: int | None) -> "Data":
        """Up to ``limit`` examples, evenly spaced, since files are often sorted by label."""
        size = min(limit or len(self.examples), len(self.examples))
        chosen = [i * len(self.examples) // size for i in range(size)]
        return replace(
            self, examples=[self.examples[i] for i in chosen], labels=[self.labels[i] for i in chosen]
        )


def require_image(path: Path) -> Path:
    from ..base.pictures import picture_file, require_readable

    with picture_file(path) as image:
        image.verify()
    with picture_file(path) as image:  # verify() leaves the file unusable.
        require_readable(image)
    return path.resolve()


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
        elif not any(each.is_relative_to(entry.resolve()) for each in above):
            yield from _files_in(entry, above)


def _read_images(folder: Path) -> Data:
    found = list(_files_in(folder))
    files = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise ValueError(
            f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}). For texts, name the file."
        )
    others = sorted({file.suffix.lower() or "no suffix" for file in found} - IMAGE_SUFFIXES)
    labels = _one_spelling([file.relative_to(folder).parent.name.strip() or None for file in files])
    skipped = f"files that are not named as pictures ({', '.join(others[:5])})"
    return Data(list(map(require_image, files)), labels, len(found) - len(files), skipped)


def _read_text(path: Path, encoding: str) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        with opener(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            content = str(file.read())
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip archive ({error}). Copy or pack it again") from error
    except UnicodeError as error:
        raise ValueError(f"it is not whole {encoding} text ({error}). {advice}") from error
    if "\0" in content:
        raise ValueError(f"it is not {encoding} text. {advice}")
    return content


def _read_json_lines(content: str) -> list[Mapping[str, Any]]:
    records = []
    for number, line in enumerate(content.split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}). Write one object a line") from error
        if records and not isinstance(records[-1], dict):
            raise ValueError(
                f'line {number} is not an object such as {{"text": "..."}}. Write one object a line'
            )
    return records


def _read_lines(content: str, columns: Columns) -> Sequence[Mapping[str, Any]]:
    """One text a line, unless it is a table: spreadsheets save those as .txt too."""
    lines = [line for line in content.split("\n") if line.strip()]
    if columns.label or columns.pair or has_header(lines, columns.text):
        return read_delimited(content, columns.text)
    if lines and all(line.startswith("{") and line.rstrip().endswith("}") for line in lines):
        return _read_json_lines(content)
    if separator := hidden_separator(lines):
        raise ValueError(
            f"its lines look like columns divided by {separator!r}, but none is called {columns.text!r}. Add a header "
            "row, or name the column with --text-column. For whole lines, save a .csv with one column"
        )
    return [{columns.text: line} for line in lines]


def _read_records(path: Path, columns: Columns, encoding: str) -> Sequence[Mapping[str, Any]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv", ".tab"):
        return read_delimited(_read_text(path, encoding), columns.text)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json_lines(_read_text(path, encoding))
    if suffix == ".txt":
        return _read_lines(_read_text(path, encoding), columns)
    if suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        return list(parquet.read_table(path).to_pylist())
    raise ValueError("its type is not one of .csv, .tsv, .jsonl, .parquet and .txt. Save it as one of those")


def _column(records: Sequence[Mapping[str, Any]], name: str, flag: str | None) -> list[str | None]:
    """The column's values as stripped text. With a ``flag`` to name it, the column must exist."""
    rows = [{column_key(key): value for key, value in record.items()} for record in records]
    if flag and not any(column_key(name) in row for row in rows):
        raise ValueError(
            f"no column is called {name!r} among {list(records[0])}. Name the right one with {flag}"
        )
    values = [row.get(column_key(name)) for row in rows]
    if any(isinstance(value, dict | list | bytes) for value in values):
        raise ValueError(f"column {name!r} holds lists or objects. Give it one text or number a row")
    return [None if value is None or value != value else str(value).strip() or None for value in values]


def _one_spelling(labels: list[str | None]) -> list[str | None]:
    """Labels that differ only in letter case take their commonest spelling, and amounts a decimal point."""
    counts = Counter(label for label in labels if label)
    numbers = [DECIMAL_COMMA.fullmatch(label) for label in counts]
    if (
        len(counts) > 20
        and all(numbers)
        and (places := {len(each[1]) for each in numbers if each and each[1]})
    ):
        if places == {3}:
            raise ValueError(
                "its labels may have a decimal comma or one for thousands. Write them as 1.234 or 1234"
            )
        return [label and label.replace(",", ".") for label in labels]
    # macOS writes an accent in a folder's name as a character of its own, and letters may be full-width.
    keys = {label: unicodedata.normalize("NFKC", label).casefold() for label in counts}
    spellings = {keys[label]: label for label, _ in reversed(counts.most_common())}
    return [label and spellings[keys[label]] for label in labels]


def read_data(path: Path, columns: Columns, encoding: str = "utf-8") -> Data:
    if path.is_dir():
        return _read_images(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. DATA is a file of texts or a folder of images.")
    try:
        if not (records := _read_records(path, columns, encoding)):
            raise ValueError("it has no rows")
        has_pair = PAIR_COLUMN in {column_key(name) for record in records for name in record}
        if has_pair and columns.pair is None and column_key(columns.text) != PAIR_COLUMN:
            columns = replace(columns, pair=PAIR_COLUMN)
        parts = [_column(records, columns.text, "--text-column")]
        parts += [_column(records, columns.pair, "--pair-column")] if columns.pair else []
        labels = _column(records, columns.label or "label", columns.label and "--label-column")
        is_table = len(records[0]) > 1 or ".txt" not in path.name.lower()
        summaries = summary_rows(records, parts[0], labels) if is_table else {}
        rows = [
            (texts, label)
            for number, (*texts, label) in enumerate(zip(*parts, labels, strict=True))
            if all(texts) and number not in summaries
        ]
        if not rows:
            raise ValueError(f"column {columns.text!r} is empty")
        labels = _one_spelling([label for _, label in rows])
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error
    examples = [tuple(texts) if columns.pair else texts[0] for texts, _ in rows]
    return Data(
        examples, labels, len(records) - len(rows) - len(summaries), summaries=tuple(summaries.values())
    )
