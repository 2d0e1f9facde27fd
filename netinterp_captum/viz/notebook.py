"""HTML for results that end a notebook's cell. It has no script, so it also shows in exported notebooks."""

from collections.abc import Sequence

from sklearn.exceptions import NotFittedError

from ..analysis.circuits.result import Circuit
from ..analysis.counterfactuals import Flip, Flips
from ..analysis.latents import Latent, LatentSummary, leading_latents
from ..analysis.results import Comparison, ExampleComparison
from ..concept_graph import LayerConceptGraph
from ..units.collection import ConceptUnit, ConceptUnits
from .cards import Card, LatentCard
from .circuits import circuit_html
from .explanations import Backdrop, comparison_context, results_of
from .labels import Legend
from .pages import counted, render
from .pictures import Album

N_UNITS = 100
N_EXAMPLES, N_FLIPS, N_LATENTS = 5, 10, 6
MAX_PICTURES = 150


def _listing(
    units: ConceptUnits, legend: Legend, facts: Sequence[str] = (), latents: Sequence[Sequence[Latent]] = ()
) -> str:
    album = Album()
    cards = []
    for unit in units[:N_UNITS]:
        cards.append(Card.of(unit, legend, album, N_EXAMPLES))
        if len(album.opened) > MAX_PICTURES:  # They are stored in the notebook.
            break
    summary = [
        *facts,
        f"{(units.membership >= 0).sum():,} of {counted(len(units.membership), units.member_kind)}",
    ]
    return render(
        "notebook.html",
        view="units",
        units=units,
        cards=cards,
        summary=summary,
        legend=legend,
        latents=latents,
    )


def _units_html(units: ConceptUnits) -> str:
    return _listing(units, Legend.of(units))


def _concepts_html(concepts: LayerConceptGraph) -> str | None:
    try:
        fit = concepts.fitted
    except NotFittedError:
        return None  # The notebook then shows the plain repr.
    return _listing(
        fit.units,
        Legend.of(concepts),
        [
            f"layer {fit.tap.layer.name or fit.tap.layer.label}",
            counted(fit.n_examples, "example"),
            *([counted(len(fit.latents), "latent")] if fit.units.directions is not None else []),
            *([str(fit.recovery)] if fit.recovery else []),
        ],
        [[fit.latents[latent] for latent in ranked[:N_LATENTS]] for ranked in leading_latents(fit)[:N_UNITS]],
    )


def _unit_html(unit: ConceptUnit) -> str:
    legend = Legend({}, {})  # Colours chosen for one unit would differ from those of the whole fit.
    return render("notebook.html", view="unit", card=Card.of(unit, legend, Album()), legend=legend)


def _latent_html(latent: Latent) -> str:
    card = LatentCard.of(LatentSummary(latent.index, latent.name, latent.prototypes))
    return render("notebook.html", view="latent", card=card, unit=latent.unit, legend=Legend({}, {}))


def _comparison_html(comparison: Comparison | ExampleComparison) -> str | None:
    if not (results := results_of(comparison)):
        return None
    context = comparison_context(results, N_EXAMPLES)
    return render("notebook.html", view="comparison", legend=Legend.of(()), names=None, **context)


def _flips_html(flips: Flips | Flip) -> str:
    flips = Flips([flips]) if isinstance(flips, Flip) else flips
    return render(
        "notebook.html", view="flips", backdrops=list(map(Backdrop.of, flips[:N_FLIPS])), total=len(flips)
    )


def register() -> None:
    """Give the results their views from here, since their own modules lie below this one.

    Jupyter, Colab, VS Code, marimo and Quarto all look for ``_repr_html_``, whereas a formatter would serve
    only an IPython that was running at import.
    """
    views = {
        LayerConceptGraph: _concepts_html,
        ConceptUnits: _units_html,
        ConceptUnit: _unit_html,
        Latent: _latent_html,
        Comparison: _comparison_html,
        ExampleComparison: _comparison_html,
        Flips: _flips_html,
        Flip: _flips_html,
        Circuit: circuit_html,
    }
    for kind, view in views.items():
        kind._repr_html_ = view  # type: ignore[attr-defined]
