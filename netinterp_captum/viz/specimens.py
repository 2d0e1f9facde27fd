"""Temporary, until tests/modalities/test_facts.py calls unit_prototypes."""

from typing import Any

from .examples import unit_prototypes


def specimens(*arguments: Any) -> list[Any]:
    return [shown for _, shown in unit_prototypes(*arguments)]
