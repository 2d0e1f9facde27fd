"""A fit's settings on their way into a file, and checked against the model on their way out."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from ..base.files import PathLike
from ..capture.layer import Layer
from ..capture.model import Model
from ..capture.site import Site
from ..capture.tap import Tap
from ..discovery.hierarchy import InsideFamily, outermost
from ..discovery.latents import Latents
from ..modalities import Modality
from .examination import attach, examine
from .fit import Fit, checksums
from .format3 import unsaved_encoder
from .packing import Packer, Unpackable
from .redaction import without_examples
from .storage import read_fit, write_fit
from .stored import StoredFit
from .thumbnails import thumbnails, with_stand_ins


def remembered(modality: Modality) -> dict[str, Any]:
    values = {name: getattr(modality, name) for name in modality.remembered}
    return {name: x.to_dict() if isinstance(x, pd.Series) else x for name, x in values.items()}


def reminded(modality: Any, saved: Mapping[str, Any]) -> Modality:
    """A setting that the user has changed from its default stays as it is."""
    changes = {
        name: saved[name]
        for name in modality.remembered
        if name in saved
        and repr(getattr(modality, name)) == repr(getattr(type(modality), name)) != repr(saved[name])
    }
    return dataclasses.replace(modality, **changes) if changes else modality


def save_fit(path: PathLike, fit: Fit, examples: bool) -> None:
    if not examples:
        fit = dataclasses.replace(fit, units=without_examples(fit.units), trial_batch=None)
    tap, site, trial = fit.tap, fit.tap.layer.site, fit.trial_batch
    try:
        Packer().pack(trial and (trial.inputs, trial.extra))
    except Unpackable:
        trial = None
    stored = StoredFit(
        units=fit.units,
        discovery=fit.discovery,
        layer=tap.layer.name,
        site={
            name: getattr(site, name) for name in ("output", "call", "neuron_axis", "batch_axis", "use_input")
        },
        layout=tap.layout,
        n_calls=tap.n_calls,
        ndim=tap.ndim,
        modality=type(fit.modality).__name__,
        has_mask=fit.reader.mask is not None,
        pool=fit.reader.pool,
        trial_batch=trial,
        checksums=fit.checksums,
        n_examples=fit.n_examples,
        n_rows=fit.n_rows,
        recovery=fit.recovery,
        reason=fit.reason,
        overrides=tap.model.overrides,
        remembered=remembered(fit.modality),
        dtype=tap.model.dtype,
        thumbnails=thumbnails(fit.units, fit.modality),
    )
    write_fit(path, stored)


def _tap(path: PathLike, layer: Layer, stored: StoredFit) -> Tap:
    width = stored.units.n_neurons
    if stored.trial_batch is None:
        return Tap(layer, stored.layout, stored.n_calls, width, stored.ndim)
    try:
        tap = Tap.calibrate(layer, stored.trial_batch)
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(
            f"This model does not run on the inputs that {path} was fitted on ({error}). Load the file with "
            f"the model that it was fitted to, whose layer has a width of {width} neurons."
        ) from error
    if tap.width != width:
        raise ValueError(
            f"{path} was fitted to a width of {width} neurons, but layer {layer.label} of this model has "
            f"{tap.width}. Load the file with the model that it was fitted to, or fit anew."
        )
    return tap


def _reproduces_a_prototype(fit: Fit) -> bool:
    """True too where that cannot be tried, as when the example's file has moved."""
    unit = next((unit for unit in fit.units if unit.prototypes), None)
    if unit is None or fit.trial_batch is None or fit.trial_batch.extra or unit.prototypes[0].example is None:
        return True
    best = unit.prototypes[0]
    try:
        score = fit.scores(fit.feed([best.example] * 2), "example")[0, unit.index]
    except OSError:
        return True
    except (IndexError, RuntimeError, ValueError):
        return False
    return math.isclose(score, best.score, rel_tol=0.05, abs_tol=0.01)


def _with_encoder(path: PathLike, stored: StoredFit, encoder: Callable[..., Any] | None) -> StoredFit:
    whole, families = outermost(stored.discovery), stored.units.families
    if not (isinstance(whole, Latents) and families is not None and whole.encoder is unsaved_encoder):
        if encoder is not None:
            raise ValueError(f"{path} was not fitted with an encoder of your own. Leave encoder= out.")
        return stored
    if encoder is None:
        raise ValueError(
            f"{path} was fitted with an encoder that is code, which no file can hold. Pass it as encoder=."
        )
    whole = dataclasses.replace(whole, encoder=encoder)
    families = dataclasses.replace(families, autoencoder=whole.autoencoder)
    inside = stored.discovery
    return dataclasses.replace(
        stored,
        units=dataclasses.replace(stored.units, scorer=families, sparse_codes=families),
        discovery=dataclasses.replace(inside, whole=whole) if isinstance(inside, InsideFamily) else whole,
    )


def load_fit(
    path: PathLike,
    model: Model,
    modality: Modality,
    module: Any,
    mask: Callable[..., Any] | None,
    encoder: Callable[..., Any] | None = None,
) -> Fit:
    stored = _with_encoder(path, read_fit(path), encoder)
    modality = reminded(modality, stored.remembered)
    units, has_moved = with_stand_ins(stored.units, stored.thumbnails)
    where = stored.layer if module is None else module
    if where is None:
        raise ValueError(f"{path} was fitted through a function, so it has no layer name. Pass layer=module.")
    if stored.has_mask and mask is None:
        raise ValueError(f"{path} was fitted with a mask function, which no file can hold. Pass it as mask=.")
    site = where if isinstance(where, Site) else Site(where, **stored.site)
    rows = [] if stored.trial_batch is None else stored.trial_batch.split(1)
    shown = next((each.example for unit in units for each in unit.prototypes), None)
    shown = shown if stored.modality == type(modality).__name__ else None
    model = Model(model.forward_func, {**stored.overrides, **model.overrides})
    model, sample = examine(model, modality, lambda _: [(shown, row) for row in rows])
    layer = Layer.find(model, site)
    tap = _tap(path, layer, stored)

    same_weights = all(stored.checksums.get(part, value) == value for part, value in checksums(layer).items())
    same_modality = stored.modality == type(modality).__name__
    if not same_weights:
        warnings.warn(
            f"The model's weights differ from those that {path} was fitted to, so its units may not describe "
            "this model. Load the original weights, or fit anew.",
            stacklevel=3,
        )
    if not same_modality:
        warnings.warn(
            f"{path} was fitted with modality={stored.modality}(...). Pass the same to load, or new "
            "inputs will be read differently.",
            stacklevel=3,
        )
    reader, modality = attach(tap, modality, sample or stored.trial_batch, mask, stored.pool)
    fit = Fit(
        reader,
        modality,
        stored.discovery,
        units,
        stored.trial_batch,
        stored.checksums,
        stored.n_examples,
        stored.n_rows,
        stored.recovery,
        stored.reason,
    )
    if same_weights and same_modality and not has_moved and not _reproduces_a_prototype(fit):
        warnings.warn(
            f"A prototype in {path} no longer gets its saved score, so this modality reads examples differently. "
            "Pass the tokenizer, preprocessing, columns or encoder that the fit used.",
            stacklevel=3,
        )
    return fit
