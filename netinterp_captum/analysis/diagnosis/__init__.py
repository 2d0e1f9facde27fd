"""``diagnose``: where a model fails, in terms of its classes, units and latents."""

from .pipeline import diagnose, diagnosed
from .result import Diagnosis, Mistake

__all__ = ["Diagnosis", "Mistake", "diagnose", "diagnosed"]
