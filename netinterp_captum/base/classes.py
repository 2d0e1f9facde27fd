"""The names of a model's classes."""

from collections import Counter
from typing import Any

MANY = 100


def configured_names(config: Any) -> dict[Any, str]:
    """Hugging Face's names, without the placeholders that every configuration has.

    ImageNet's are lists of synonyms. Among that many classes, the first stands for the list if no other has it.
    """
    given = getattr(config, "id2label", None) or {}
    names = {key: str(name) for key, name in given.items() if name != f"LABEL_{key}"}
    firsts = Counter(name.split(", ")[0] for name in names.values())
    return {
        key: first if len(names) > MANY and firsts[first := name.split(", ")[0]] == 1 else name
        for key, name in names.items()
    }
