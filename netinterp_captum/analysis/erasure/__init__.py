"""``erase``: a copy of a model, of the same architecture, on whose output a concept has no effect."""

from .pipeline import erase

__all__ = ["erase"]
