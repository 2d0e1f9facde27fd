"""Text as tokenizers and fonts take it."""

import re

SEPARATOR = " ‖ "  # Between the two texts of a pair.
SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Scraped text may hold half a surrogate pair. It becomes one replacement character, so no span moves."""
    return text if text.isascii() or not SURROGATE.search(text) else SURROGATE.sub("\ufffd", text)


def words_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
