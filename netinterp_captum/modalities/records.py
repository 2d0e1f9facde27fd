"""Which texts of a record, such as a row of a table, are its example."""

import re
from collections.abc import Collection, Mapping
from typing import Any

# The usual names of two texts, in the order that models take them.
PAIRS = (
    ("text", "text_pair"),
    ("text", "text_target"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
TEXT_NAME = re.compile(
    r"text|sentence|question|answer|query|passage|document|premise|hypothesis|title|body|content|prompt|response"
    r"|completion|instruction|system|summary|choice|option|claim|evidence|input|output"
)
ABOUT_NAME = re.compile(
    r"(^|[\W_])(labels?|class|category|topic|genre|sentiment|tags?|id|idx|name|author|user|e?mail|phone|address"
    r"|city|country|date|time|timestamp|at|url|path|file|filename|lang|language|split|type)($|[\W_])"
)
# Two words, or two characters of a script that writes no spaces.
PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{2}")


def _strings(value: Any) -> list[str]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [part for part in parts if isinstance(part, str) and part.strip()]


def require_no_other_text(record: Mapping[Any, Any], read_keys: Collection[Any], read_text: str) -> None:
    """Refuse a record with a further text. Identifiers, labels and the like only describe the example."""
    lost = []
    for key, value in record.items():
        name = str(key).lower()
        if key in read_keys or ABOUT_NAME.search(name):
            continue
        unread = [text for text in _strings(value) if text.strip() not in read_text]
        if unread and (TEXT_NAME.search(name) or any(map(PROSE.search, unread))):
            lost.append(key)
    if lost:
        raise ValueError(
            f"The columns {lost} hold text that would not reach the model beside {list(read_keys)}. Pass only the "
            "columns that the model reads: name a pair 'text' and 'text_pair', or join the texts into one."
        )


def texts_of(record: Mapping[Any, Any]) -> tuple[Any, ...]:
    """The record's one text, or its pair of texts."""
    keys = {str(key).lower(): key for key, value in record.items()}
    if "text_pair" in keys and not isinstance(record[keys["text_pair"]], str | list | tuple):
        del keys["text_pair"]
    for names in (*PAIRS, ("text",), ("sentence",)):
        if set(names) <= set(keys):
            chosen = [keys[name] for name in names]
            break
    else:
        chosen = [key for key, value in record.items() if isinstance(value, str)]
        if len(chosen) != 1:
            raise ValueError(
                f"It is not clear which of the columns {list(record)} holds the text. Pass that column alone, or "
                "name it 'text', and the second text of a pair 'text_pair'."
            )
    texts = tuple(record[key] for key in chosen)
    require_no_other_text(record, chosen, " ".join(part for text in texts for part in _strings(text)))
    return texts
