"""The earlier entry points, until concept_graph.py calls writer.py and reader.py."""

from typing import Any

from ..fitting.fit import Fit
from ..modalities import Modality
from . import reader
from .container import SavedFit, read_fit
from .writer import save_fit as save_fit


def remembered(modality: Modality) -> dict[str, Any]:
    return modality.saved_settings()


def reminded(modality: Modality, saved: Any) -> Modality:
    return modality.restored(saved)


def load_fit(path: Any, model: Any, modality: Any, layer: Any, mask: Any, encoder: Any, strict: bool) -> Fit:
    saved = path if isinstance(path, SavedFit) else read_fit(path)
    return reader.load_fit(saved, model.forward_func, modality, layer, mask, model.overrides, encoder, strict)
