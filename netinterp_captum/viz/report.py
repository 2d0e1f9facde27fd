"""``write_report``: a fit as one HTML file."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import __version__
from ..analysis.circuits.tracing import trace
from ..analysis.comparison import Comparison, ExampleComparison
from ..analysis.diagnosis import Diagnosis
from ..analysis.reporting.examples import (
    Explained,
    explain_chosen,
    explain_examples,
    has_no_classes,
    ledgers_for,
    typical_prototypes,
)
from ..analysis.reporting.latents import latents_by_unit
from ..analysis.reporting.ledgers import Continuation, Ledger, redacted_ledgers
from ..analysis.reporting.measurements import diagnose_for_report
from ..analysis.sharing import page_redactor, redacted_diagnosis, redacted_fit
from ..base.files import PathLike, write_atomically
from ..base.progress import stages
from ..concept_graph import LayerConceptGraph
from ..modalities import Tabular
from ..units.concept_units import ConceptUnits
from .circuits import circuit_context
from .comparisons import as_comparison
from .effects import report_effects
from .examples import ImageCache
from .legend import ClassNames, Legend
from .measures import evaluation_table, unit_measures
from .pages import render
from .style import shorten
from .unit_view import UnitView

MAX_COMPARISONS = 50


def _require_same_fit(comparison: Comparison, units: ConceptUnits) -> None:
    def identity(unit: Any) -> tuple[int, ...]:
        return unit.index, *(prototype.index for prototype in unit.prototypes)

    if not {identity(unit) for result in comparison for unit in result.units} <= set(map(identity, units)):
        raise ValueError("The comparisons name the units of another fit. Run compare with these concepts.")


def _model_name(concepts: LayerConceptGraph) -> str:
    name = getattr(concepts.fitted.hook_point.model.config, "name_or_path", None)
    if isinstance(name, str) and name:
        return Path(name).name if Path(name).is_absolute() else name  # A shared report keeps folders private.
    function = concepts.fitted.hook_point.model.function
    return getattr(function, "__name__", type(function).__name__)


def _modality_name(modality: Any) -> str:
    name = type(modality).__name__
    if isinstance(modality, Tabular):  # Its baseline may be a whole row, with columns that are not read.
        name += f"(feature_names={list(map(str, modality.feature_names))})"
    elif dataclasses.is_dataclass(modality):
        name = re.sub(r"np\.\w+\((.*?)\)", r"\1", repr(modality))  # Names often come as NumPy strings.
    return "plain tensors" if name == "Modality" else shorten(name, 400)


def _settings(concepts: LayerConceptGraph) -> dict[str, dict[str, Any]]:
    """What made the fit, under headings. The page leaves out what is None or False."""
    fit, units = concepts.fitted, concepts.units
    reading = {
        "model": _model_name(concepts),
        **vars(fit.hook_point.layer.site),
        "layer": fit.hook_point.layer.label,
        "modality": _modality_name(fit.modality),
        "pool": fit.reader.pool,
        "mask": fit.reader.mask and "a function of the inputs",
        "examples": fit.n_examples,
        "rows of activations": fit.n_rows,
    }
    discovery = {
        "discovery": repr(fit.discovery),
        "neurons": units.n_neurons,
        "latents": len(concepts.latents),
        f"{units.member_kind}s in no unit": int((units.membership < 0).sum()),
    }
    if units.census is not None:
        discovery |= {"autoencoder": repr(units.census), "variance that it explains": units.census.explained}
    if units.graph is not None:
        discovery["lasso penalty"] = float(np.median(units.graph.penalty))
        discovery |= {
            "edges": units.graph.n_edges,
            "density": units.graph.density,
            "modularity": units.graph.modularity,
        }
    return {"Model and data": reading, "Graph and units": discovery}


def _mentioned_latents(ledgers: Sequence[Ledger], diagnosis: Diagnosis | None) -> set[int]:
    """Those that a ledger or the diagnosis names, and links to."""
    latents = {entry.latent for ledger in ledgers for entry in ledger.entries() if entry.latent is not None}
    if diagnosis is not None:
        latents.update(diagnosis.causes.latent.dropna(), *diagnosis.slices.latents)
    return latents


def write_report(
    concepts: LayerConceptGraph | Sequence[LayerConceptGraph],
    path: PathLike,
    *,
    data: Any = None,
    labels: Any = None,
    examples: Any = None,
    target: Any = None,
    comparisons: Comparison | ExampleComparison | None = None,
    evaluation: pd.DataFrame | None = None,
    class_names: ClassNames = None,
    title: str | None = None,
    effects: bool = True,
    stability: bool | None = None,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> Path:
    """Write one HTML file that needs no network: what the model learned, why it decided, where it fails.

    It opens on a picture's concepts and their heat maps, on a language model's continuation, or on a classifier's
    confusions. It holds the prototypes' texts and pictures as far as the model read them, so share it only where you
    could share the data. It returns the path.

    Args:
        concepts: A fit, or those of ``fit_layers``. They add the first example's circuit, and the rest of the
            report is about the one two thirds along.
        labels: For ``data``: they add its errors and their slices. Without both, a sample of the fitted
            examples serves (about 25,000 tokens or 100 pictures), if their labels are the model's classes.
        examples: Up to ten to explain, by a ledger or, for a language model, by the six tokens that it writes next.
            The default is a prototype and the most confident error.
        data: Examples on which to measure each unit's effect on each class, in any form that ``fit`` takes.
            The default is up to 256 of the prototypes, and fewer if they are long texts or large pictures.
        target: For a model without classes, the output to measure effects on: an index, a tuple, or a
            function ``(output, batch)``. A :class:`Continuation` explains what the model writes for ``examples``.
        comparisons: What :func:`compare` returned, to show saliency, LIME or other methods beside the concepts.
            The first 50 examples are drawn; the means cover all.
        evaluation: A table to include. If it has a row for each ``"unit"``, the list sorts by its columns too.
        class_names: A list, or ``{index: name}``. The default is the model's ``config.id2label``.
        title: The default is the model's name.
        effects: With False, the model runs only for ``labels``, ``examples`` and a circuit.
        stability: Whether to find the units again in half of the kept activations. By default this is done
            for ``GraphCommunities`` and ``SVD`` on up to 4,096 neurons, unless the fit was loaded from a file.

    Example:
        >>> path = write_report(concepts, "report.html", examples=["not bad at all"])
    """
    fits = concepts if isinstance(concepts, Sequence) else [concepts]
    if not fits or not all(isinstance(fit, LayerConceptGraph) for fit in fits):
        raise TypeError(
            f"write_report takes a fitted LayerConceptGraph or a list of them, not a {type(concepts).__name__}."
        )
    concepts = fits[len(fits) * 2 // 3]
    fit, legend = concepts.fitted, Legend.of(concepts, class_names)
    data = list(data) if isinstance(data, Iterator) and labels is not None else data
    comparison = Comparison(()) if comparisons is None else as_comparison(comparisons)
    _require_same_fit(comparison, fit.units)
    table = None if evaluation is None else evaluation_table(evaluation, len(fit.units))
    if isinstance(target, Continuation) and examples is None:
        raise ValueError("A report on a Continuation needs its prompts. Pass them as examples=.")

    extra, output_target = additional_forward_args, None if isinstance(target, Continuation) else target
    options: dict[str, Any] = {"additional_forward_args": extra, "show_progress": show_progress}
    measured = effects_note = diagnosis = diagnosed_on = None
    if effects and fit.units:
        measured, effects_note = report_effects(concepts, legend, data, output_target, extra, show_progress)
    measures = unit_measures(concepts, measured, table, stability, show_progress)
    if effects or labels is not None:
        diagnosis, diagnosed_on = diagnose_for_report(
            concepts, data, labels, class_names, extra, show_progress
        )
        diagnosis = diagnosis and redacted_diagnosis(diagnosis, concepts)

    redactor = page_redactor(concepts)
    with stages("Cutting the examples to what the model read", show_progress):
        redacted = redacted_fit(concepts, redactor)
    leaders = list(range(len(fit.units))) if measured is None else measured.ranked_units()
    explained = Explained()
    if examples is not None:
        explained = explain_examples(concepts, examples, target, **options)
    elif effects and not comparison and extra is None and (measured is not None or has_no_classes(fit)):
        explained = explain_chosen(concepts, redacted.fitted, leaders, diagnosis, target, **options)
    compared_ledgers = ledgers_for(concepts, comparison, output_target, **options) if effects else []
    circuit = {"circuit": None}
    if len(fits) > 1:
        candidates = [*explained.traceable, *(result.example for result in comparison)]
        candidates += [best.example for best in typical_prototypes(redacted.fitted, leaders)]
        shown = [redacted if one is concepts else redacted_fit(one, page_redactor(one)) for one in fits]
        if candidates:
            traced = trace(shown, candidates[0], output_target, **options)
            named = replace(traced.context, class_names=legend.class_names)
            circuit = circuit_context(replace(traced, context=named))

    of_tokens = [ledger for result in explained.continuations for ledger in result.ledgers]
    mentioned = _mentioned_latents([*explained.ledgers, *compared_ledgers, *of_tokens], diagnosis)
    latents = latents_by_unit(fit, mentioned, redactor, show_progress)
    layer = fit.hook_point.layer
    cache: ImageCache = {}
    views = [UnitView(unit, legend, cache) for unit in redacted.units]
    with stages("Drawing the report", show_progress):
        page = render(
            "report/report.html",
            legend,
            title=title or _model_name(concepts),
            fit=redacted.fitted,
            layer=layer.name or layer.label,
            views=views,
            unit_names={view.unit.index: view.name for view in views},
            latents=latents,
            latent_names={latent.index: latent.name for of_unit in latents for latent in of_unit},
            effects=measured,
            effects_note=effects_note,
            measures=measures,
            values=[
                {key: measure.of_unit(unit.index) for key, measure in measures.items()} for unit in fit.units
            ],
            evaluation=table,
            explained=redacted_ledgers(explained.ledgers, fit, redactor),
            notes=explained.notes,
            continuations=explained.continuations,
            comparison=Comparison((*explained.comparisons, *comparison)),
            ledgers=redacted_ledgers(compared_ledgers, fit, redactor),
            n_shown=MAX_COMPARISONS,
            diagnosis=diagnosis,
            diagnosed_on=diagnosed_on,
            settings=_settings(concepts),
            versions={
                "netinterp_captum": __version__,
                "captum": version("captum"),
                "torch": version("torch"),
            },
            **circuit,
        )
    write_atomically(path, page.encode())
    return Path(path)
