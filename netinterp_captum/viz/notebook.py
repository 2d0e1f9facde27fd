"""HTML for results that end a notebook's cell. It has no script, so it also shows in exported notebooks."""

from typing import Any

from sklearn.exceptions import NotFittedError

from ..analysis.circuits.circuit import Circuit
from ..analysis.comparison import Comparison, ExampleComparison
from ..analysis.counterfactuals import Flip, Flips
from ..analysis.diagnosis import Diagnosis
from ..analysis.reporting.latents import Latent, leading_latents
from ..analysis.reporting.ledgers import ExplainedContinuation, Ledger
from ..concept_graph import LayerConceptGraph
from ..units.concept_units import ConceptUnit, ConceptUnits
from .circuits import circuit_html
from .comparisons import as_comparison
from .examples import ImageCache
from .legend import Legend
from .pages import render
from .unit_view import UnitView

N_UNITS, N_EXAMPLES = 100, 5
MAX_PICTURES = 150  # They are stored in the notebook.


def _units_html(units: ConceptUnits, legend: Legend | None = None, **of_fit: Any) -> str:
    legend, views = legend or Legend.of(units), []
    cache: ImageCache = {}
    for unit in units[:N_UNITS]:
        views.append(UnitView(unit, legend, cache, N_EXAMPLES))
        if views[-1].top and len(cache) > MAX_PICTURES:
            break
    return render("notebook/units.html", legend, units=units, views=views, **of_fit)


def _concepts_html(concepts: LayerConceptGraph) -> str | None:
    try:
        fit = concepts.fitted
    except NotFittedError:
        return None  # The notebook then shows the plain repr.
    layer = fit.hook_point.layer.name or fit.hook_point.layer.label
    return _units_html(
        fit.units, Legend.of(concepts), fit=fit, layer=layer, leading_latents=leading_latents(fit)
    )


def _comparison_html(comparison: Comparison | ExampleComparison) -> str | None:
    comparison = as_comparison(comparison)
    return (
        render("notebook/comparison.html", comparison=comparison, n_shown=N_EXAMPLES) if comparison else None
    )


def register_views() -> None:
    """Give the results their views from here, since their own modules lie below this one.

    Jupyter, Colab, VS Code, marimo and Quarto all look for ``_repr_html_``, whereas a formatter would serve
    only an IPython that was running at import.
    """
    views = {
        LayerConceptGraph: _concepts_html,
        ConceptUnits: _units_html,
        # Its legend is empty, since colours chosen for one unit would differ from those of the whole fit.
        ConceptUnit: lambda unit: render("notebook/unit.html", view=UnitView(unit, Legend(), {})),
        Latent: lambda latent: render("notebook/latent.html", latent=latent),
        Ledger: lambda ledger: render("notebook/ledger.html", ledger=ledger),
        Comparison: _comparison_html,
        ExampleComparison: _comparison_html,
        Flips: lambda flips: render("notebook/flips.html", flips=flips),
        Flip: lambda flip: render("notebook/flips.html", flips=[flip]),
        Circuit: circuit_html,
        ExplainedContinuation: lambda result: render("notebook/continuation.html", continuations=[result]),
        Diagnosis: lambda diagnosis: render("notebook/diagnosis.html", diagnosis=diagnosis),
    }
    for result_type, view in views.items():
        result_type._repr_html_ = view  # type: ignore[attr-defined]
