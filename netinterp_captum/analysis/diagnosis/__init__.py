"""``diagnose``: where a model fails, in terms of its classes, units and latents."""

from .pipeline import Diagnosis, Mistake, diagnose, diagnosed

__all__ = ["Diagnosis", "Mistake", "diagnose", "diagnosed"]
