"""Released names, whose code is in `data.batch`."""

from ..data.batch import Batch, Key

__all__ = ["Batch", "Key"]
