"""The earlier entry points, until analysis/layers.py calls writer.py and reader.py."""

from contextlib import nullcontext
from typing import Any

from .container import read_fits
from .writer import save_fits as save_fits


def unpacked(path: Any) -> Any:
    return nullcontext(read_fits(path))
