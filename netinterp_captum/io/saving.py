"""A fit's settings on their way into a file, and checked against the model on their way out."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch

from ..base.failures import Attempt, is_resource_failure
from ..base.files import PathLike
from ..data.batch import Batch
from ..fitting.adaptation import readapted
from ..fitting.examination import attach, examine
from ..fitting.fit import Fit, checksums
from ..modalities import Modality, Tabular
from ..model.layer import Layer
from ..model.model import Model
from ..model.site import Site
from ..model.tap import Tap
from ..units.collection import ConceptUnits
from .packing import Packer, Unpackable
from .redaction import Redactor, all_prototypes, without_examples
from .storage import read_fit, write_fit
from .stored import StoredFit
from .thumbnails import with_stand_ins
from .verification import gather_evidence, made_up_like, verify

ANYWAY = "To use its units all the same, pass strict=False."


def remembered(modality: Modality) -> dict[str, Any]:
    values = {name: getattr(modality, name) for name in modality.remembered}
    values = {name: x.to_dict() if isinstance(x, pd.Series) else x for name, x in values.items()}
    if isinstance(modality, Tabular) and isinstance(values["baseline"], Mapping):  # It may have more columns.
        names = set(map(str, modality.feature_names))
        values["baseline"] = {name: x for name, x in values["baseline"].items() if str(name) in names}
    return values


def reminded(modality: Any, saved: Mapping[str, Any]) -> Modality:
    """A setting that the user has changed from its default stays as it is."""
    changes = {
        name: saved[name]
        for name in modality.remembered
        if name in saved
        and repr(getattr(modality, name)) == repr(getattr(type(modality), name)) != repr(saved[name])
    }
    return dataclasses.replace(modality, **changes) if changes else modality


def _savable(batch: Batch | None) -> Batch | None:
    try:
        Packer().pack(batch and (batch.inputs, batch.extra))
    except Unpackable:
        return None
    return batch


def _redacted(fit: Fit) -> ConceptUnits:
    units = Redactor.of(fit.modality).units(fit.units)
    pairs = zip(all_prototypes(fit.units), all_prototypes(units), strict=True)
    if any(whole.example is not None and saved.example is None for whole, saved in pairs):
        warnings.warn(
            "Some examples are left out of the file, because the part that the model was given cannot be told from "
            "the rest: they are paths, or the modality no longer reads them or reads them at random. A prototype's "
            ".index finds its example in your data.",
            stacklevel=4,
        )
    return units


def save_fit(path: PathLike, fit: Fit, examples: bool) -> None:
    tap, site = fit.tap, fit.tap.layer.site
    fit = dataclasses.replace(
        fit, units=_redacted(fit) if examples else without_examples(fit.units, fit.modality, fit.latents)
    )
    trial = _savable(fit.trial_batch) if examples and fit.trial_batch else None
    stand_in = (
        made_up_like(fit.trial_batch, tap.layer) if trial is None and fit.trial_batch is not None else None
    )
    row_length = None
    with Attempt():
        row_length = fit.row_length()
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
        evidence=gather_evidence(fit, trial or stand_in),
        facts=dataclasses.asdict(tap.model.facts),
        row_length=row_length,
    )
    write_fit(path, stored)


def _tap(path: PathLike, layer: Layer, stored: StoredFit) -> Tap:
    width, batch = stored.units.n_neurons, stored.trial_batch or stored.evidence.batch
    if batch is None:
        return Tap(layer, stored.layout, stored.n_calls, width, stored.ndim)
    try:
        tap = Tap.calibrate(layer, batch)
    except (RuntimeError, IndexError, TypeError) as error:
        if is_resource_failure(error):
            raise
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


def load_fit(
    path: PathLike,
    model: Model,
    modality: Modality,
    module: Any,
    mask: Callable[..., Any] | None,
    encoder: Callable[..., Any] | None,
    strict: bool,
) -> Fit:
    stored = read_fit(path, encoder)
    batch = stored.trial_batch or stored.evidence.batch
    modality = readapted(reminded(modality, stored.remembered), model, stored.remembered, batch)
    units = with_stand_ins(stored.units, stored.thumbnails)
    where = stored.layer if module is None else module
    if where is None:
        raise ValueError(f"{path} was fitted through a function, so it has no layer name. Pass layer=module.")
    if stored.has_mask and mask is None:
        raise ValueError(f"{path} was fitted with a mask function, which no file can hold. Pass it as mask=.")
    is_same_kind = stored.modality == type(modality).__name__
    if strict and not is_same_kind:
        wanted = (
            "without a modality" if stored.modality == "Modality" else f"with modality={stored.modality}(...)"
        )
        raise ValueError(f"{path} was fitted {wanted}. Load it in the same way. {ANYWAY}")
    site = where if isinstance(where, Site) else Site(where, **stored.site)
    rows = [] if stored.trial_batch is None else stored.trial_batch.split(1)
    shown = next((each.example for unit in units for each in unit.prototypes), None)
    shown = shown if is_same_kind else None
    model = Model(model.forward_func, {**stored.overrides, **model.overrides})
    model, sample = examine(model, modality, lambda _: [(shown, row) for row in rows])
    if not rows:  # There is nothing to find the facts out on.
        known = vars(model.facts)
        model = model.knowing(**{name: value for name, value in stored.facts.items() if name in known})
    layer = Layer.find(model, site)
    tap = _tap(path, layer, stored)

    reader, modality = attach(tap, modality, sample or stored.trial_batch, mask, stored.pool)
    weight = next(itertools.chain(*(module.parameters() for module in reversed(layer.lineage()))), None)
    if weight is not None and not weight.is_meta:
        units.dictionary.follow(weight)
    fit = Fit(
        reader,
        modality,
        stored.discovery,
        units,
        stored.trial_batch or (batch and batch.take(torch.arange(0))),
        stored.checksums,
        stored.n_examples,
        stored.n_rows,
        stored.recovery,
        stored.reason,
        saved_row_length=stored.row_length,
    )
    verdict = verify(fit, stored) if is_same_kind else None
    if verdict is None or verdict.difference is not None:
        if verdict is not None and strict:
            raise ValueError(f"{path} was fitted {verdict.difference}. {ANYWAY}")
        return dataclasses.replace(fit, recovery=None)
    recovery = stored.recovery if verdict.is_certain else None
    return dataclasses.replace(fit, checksums=checksums(layer), recovery=recovery)
