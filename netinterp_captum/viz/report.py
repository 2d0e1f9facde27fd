"""``write_report``: a fit as one HTML file."""

import base64
import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.circuits.tracing import trace
from ..analysis.effects import NoClasses, measure_effects
from ..analysis.latents import latents_by_unit
from ..analysis.results import Comparison, ExampleComparison
from ..analysis.sharing import has_examples, redacted_diagnosis, redacted_fit
from ..analysis.story import diagnosis_of, explained, ledgers_for, typical_examples
from ..base.failures import Attempt, is_model_failure
from ..base.files import PathLike, write_atomically
from ..concept_graph import LayerConceptGraph
from ..units.collection import ConceptUnits
from .cards import Card, LatentCard
from .circuits import CircuitView
from .effects import Effects
from .errors import errors_context
from .explanations import comparison_context, results_of
from .labels import ClassNames, Legend
from .measures import Evaluation, basic_measures, measure_stability, stability_is_cheap
from .pages import asset, counted, render
from .pictures import Album, Picture
from .settings import model_name, settings
from .unit_map import caption, lay_out

MAX_COMPARISONS = 50


def _require_same_fit(results: Sequence[ExampleComparison], units: ConceptUnits) -> None:
    own = {(unit.index, *(each.index for each in unit.prototypes)) for unit in units}
    leading = (unit for result in results for unit in result.units)
    if any((unit.index, *(each.index for each in unit.prototypes)) not in own for unit in leading):
        raise ValueError("The comparisons name the units of another fit. Run compare with these concepts.")


def _overview(concepts: LayerConceptGraph, cards: Sequence[Card]) -> dict[str, Any]:
    units = concepts.units
    pictured = any(isinstance(shown.specimen, Picture) for card in cards[:1] for shown in card.top)
    cell_aspect = 0.92 if pictured else 1.4
    has_latents = units.member_kind == "neuron" and units.directions is not None
    summary = [
        *([counted(len(concepts.latents), "latent")] if has_latents else []),
        f"{(units.membership >= 0).sum():,} of {counted(len(units.membership), units.member_kind)}",
        *(
            []
            if units.census is None
            else [f"{len(units.census.rare):,} rare", f"{len(units.census.dead):,} dead"]
        ),
        *([] if units.graph is None else [counted(units.graph.n_edges, "edge")]),
        counted(concepts.fitted.n_examples, "example"),
    ]
    chart = lay_out(units, cell_aspect) if units else None
    return {"summary": summary, "chart": chart, "cell_aspect": cell_aspect, "pictured": pictured}


def _trust(concepts: LayerConceptGraph) -> dict[str, Any]:
    recovery = concepts.recovery
    if recovery is None or math.isnan(recovery.recovered):
        said = "How much of the decision these units recover was not measured. Read each ledger's remainder."
        return {"recovered": None, "recovers_little": False, "trust": said}
    kept = (
        ""
        if math.isnan(recovery.agreement)
        else f", and {recovery.agreement:.0%} of the predictions stay the same"
    )
    by_kl = ""
    if abs(recovery.by_kl - recovery.by_margin) > 0.03:
        by_kl = (
            f" ({max(0, recovery.by_kl):.0%} by KL over all the classes, and {max(0, recovery.by_margin):.0%} of the "
            "margin, which ledgers explain)"
        )
    source = (
        "held-out examples, which the dictionary did not learn from"
        if recovery.is_held_out
        else "fitted examples, which flatters it; evaluate measures it on others"
    )
    said = (
        f"With the layer rebuilt from its units, the output keeps {max(0, recovery.recovered):.0%} of what the "
        f"layer gives it{by_kl}{kept}. On average {recovery.active:.1f} latents are active at a position. "
        f"This was measured on {recovery.n_examples:,} {source}. A name is only a summary of the top examples, "
        "so read those, and the ones further down. Latents repeat less well from fit to fit than units do."
    )
    return {
        "recovered": max(0, recovery.recovered),
        "recovers_little": recovery.recovered < 0.5,
        "trust": said,
    }


def _latents(concepts: LayerConceptGraph, story: dict[str, Any]) -> dict[str, Any]:
    """Each unit's latents. Those that a ledger or a slice names always have prototypes, to which it links."""
    mentioned = {entry.latent for ledger in story["ledgers"] for entry in ledger.entries()}
    if story["diagnosis"] is not None:
        mentioned.update(*story["diagnosis"].slices.latents)
    cards = [list(map(LatentCard.of, latents)) for latents in latents_by_unit(concepts.fitted, mentioned)]
    return {"latent_cards": cards, "latent_names": {card.index: card.name for some in cards for card in some}}


def _require_fits(fits: Sequence[LayerConceptGraph]) -> None:
    if not fits or not all(isinstance(concepts, LayerConceptGraph) for concepts in fits):
        raise TypeError(
            f"write_report takes a fitted LayerConceptGraph or a list of them, not a {type(fits).__name__}."
        )


def _main_fit(fits: Sequence[LayerConceptGraph]) -> LayerConceptGraph:
    return fits[len(fits) * 2 // 3]


def _why(
    fits: Sequence[LayerConceptGraph],
    examples: Any,
    results: Sequence[ExampleComparison],
    effects: Effects | None,
    target: Any,
    options: dict[str, Any],
) -> dict[str, Any]:
    """What the user did not ask for is left out if the model fails on it."""
    concepts, ledgers, circuit, is_asked = _main_fit(fits), [], None, examples is not None
    if not (is_asked or results) and effects is not None and options["additional_forward_args"] is None:
        examples = typical_examples(concepts.fitted, effects.champions()) or None
    with warnings.catch_warnings(), nullcontext() if is_asked else Attempt():
        if not is_asked:
            warnings.simplefilter("ignore")  # The page shows the same doubts beside each result.
        if examples is None:
            ledgers = ledgers_for(concepts, results, target, **options)
        else:
            own, ledgers = explained(concepts, examples, target, is_asked, **options)
            results = [*own, *results]
    if len(fits) > 1:
        first = [each.example for each in results] or typical_examples(
            concepts.fitted, range(len(concepts.units))
        )
        circuit = CircuitView.of(trace(fits, first[0], target, **options)) if first else None
    return {"ledgers": ledgers, "circuit": circuit, **comparison_context(results, MAX_COMPARISONS)}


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
    show_progress: bool = False,
) -> Path:
    """Write one HTML file that needs no network: what the model learned, why it decided, where it fails.

    The file holds the prototypes' texts and pictures as far as the model read them, so share it only where you
    could share the data. It returns the path.

    Args:
        concepts: A fit, or those of ``fit_layers``. They add the first example's circuit, and the rest of the
            report is about the one two thirds along.
        labels: For ``data``: they add its errors and their slices. Without both, up to 2,000 fitted examples
            serve, if their labels are the model's classes.
        examples: Up to ten to explain, by a ledger beside saliency and LIME. The default is two prototypes.
        data: Examples on which to measure each unit's effect on each class, in any form that ``fit`` takes.
            The default is up to 256 of the prototypes, and fewer if they are long texts or large pictures.
        target: For a model without classes, the output to measure effects on: an index, a tuple, or a
            function ``(output, batch)``.
        comparisons: What :func:`compare` returned. The first 50 examples are drawn; the means cover all.
        evaluation: A table to include. If it has a row a ``"unit"``, the list sorts by its columns too.
        class_names: A list, or ``{index: name}``. The default is the model's ``config.id2label``.
        title: The default is the model's name.
        effects: With False, the model runs only for ``labels``, ``examples`` and a circuit.
        stability: Whether to find the units again in half of the kept activations. By default this is done
            for ``GraphCommunities`` and ``SVD`` on up to 4,096 neurons, unless the fit was loaded from a file.

    Example:
        >>> path = write_report(concepts, "report.html", examples=["not bad at all"])
    """
    fits = concepts if isinstance(concepts, Sequence) else [concepts]
    _require_fits(fits)
    fits = list(map(redacted_fit, fits))
    concepts = _main_fit(fits)
    data = list(data) if isinstance(data, Iterator) and labels is not None else data
    fit, units, legend = concepts.fitted, concepts.units, Legend.of(concepts, class_names)
    results = () if comparisons is None else results_of(comparisons)
    _require_same_fit(results, units)
    table = None if evaluation is None else Evaluation.of(evaluation, len(units))

    notes, measured = {}, None
    if effects and units and data is None and not has_examples(concepts):
        notes["effects"] = "Not measured: the fit holds no examples. Pass data= to write_report."
    elif effects and units:
        try:
            found = measure_effects(fit, data, target, additional_forward_args, show_progress)
            measured = Effects.named(found, legend, target, data is None)
            notes["effects"] = measured.method
        except NoClasses as error:
            notes["effects"] = f"Not measured: {error}. Pass target= to write_report."
        except (ValueError, TypeError, RuntimeError) as error:
            if data is not None or target is not None or not is_model_failure(error):
                raise
            notes["effects"] = f"Not measured: {error}"
            warnings.warn(
                f"The report leaves out the units' effects, because the model failed on the prototypes: {error} "
                "Pass data=, or effects=False to silence this.",
                stacklevel=2,
            )
    measures = basic_measures(units, measured) | (table.measures(len(units)) if table else {})
    if units and "stability" not in measures:
        if stability_is_cheap(concepts) if stability is None else stability:
            measures["stability"] = measure_stability(concepts, show_progress)
        else:
            notes["stability"] = "Not measured. Pass stability=True just after fit, or evaluation=."

    options = {"additional_forward_args": additional_forward_args, "show_progress": show_progress}
    story = {
        "ledgers": [],
        "circuit": None,
        "diagnosis": None,
        **comparison_context(results, MAX_COMPARISONS),
    }
    if effects or examples is not None or len(fits) > 1:
        story |= _why(fits, examples, results, measured, target, options)
    if effects or labels is not None:
        diagnosis, source = diagnosis_of(
            concepts, data, labels, class_names, additional_forward_args, show_progress
        )
        if diagnosis is not None:
            story |= errors_context(redacted_diagnosis(diagnosis, concepts), legend) | {
                "diagnosed_on": source
            }
    album = Album()
    cards = [Card.of(unit, legend, album) for unit in units]
    page = render(
        "report.html",
        linked=True,
        title=title or model_name(concepts),
        layer=fit.tap.layer.name or fit.tap.layer.label,
        legend=legend,
        member_kind=units.member_kind,
        key=legend.key(units),
        cards=cards,
        names=[card.name for card in cards],
        caption=caption,
        effects=measured,
        measures=measures,
        values=[{key: measure.of(unit.index) for key, measure in measures.items()} for unit in units],
        evaluation=table,
        settings=settings(concepts, {each.title: each.meaning for each in measures.values()} | notes),
        script_hash=base64.b64encode(hashlib.sha256(asset("report.js").encode()).digest()).decode(),
        **_overview(concepts, cards),
        **_trust(concepts),
        **_latents(concepts, story),
        **story,
    )
    write_atomically(path, page.encode())
    return Path(path)
