"""The one dictionary and its coders: ``row = offset + the sum of code x direction + remainder``. Tensors only."""

from .codes import Codes
from .dictionary import Dictionary

__all__ = ["Codes", "Dictionary"]
