"""The reader of format 1. It is frozen: it names every field, so that the classes are free to change."""

from collections.abc import Callable, Mapping
from typing import Any

from scipy.sparse import csr_array

from ..capture.layout import Layout
from ..data.batch import Batch
from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..graph import DependencyGraph
from ..modalities.kinds import with_kind
from ..units.collection import ConceptUnit, ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.scores import Scorer
from .stored import StoredFit, UnsavedDiscovery

Record = Mapping[str, Any]
ExcerptReader = Callable[[Record, Any], Excerpt]


def excerpt(record: Record, example: Any) -> Excerpt:
    """From a prototype's record."""
    shown = record["excerpt"]
    plain = Excerpt(
        text=shown["text"],
        word=shown["word"],
        span=shown["span"],
        word_index=shown["word_index"],
        token_spans=shown["token_spans"],
        box=shown["box"],
    )
    return with_kind(plain, example, isinstance(record["position"], int))


def _prototype(record: Record, examples: Mapping[int, Any], excerpt: ExcerptReader) -> Prototype:
    example = examples[record["index"]]
    return Prototype(
        index=record["index"],
        score=record["score"],
        example=example,
        position=record["position"],
        label=record["label"],
        excerpt=excerpt(record, example),
        profile=record["profile"],
    )


def _unit(record: Record, examples: Mapping[int, Any], excerpt: ExcerptReader) -> ConceptUnit:
    def prototypes(records: list[Record]) -> tuple[Prototype, ...]:
        return tuple(_prototype(each, examples, excerpt) for each in records)

    return ConceptUnit(
        index=record["index"],
        neurons=record["neurons"],
        name=record["name"],
        prototypes=prototypes(record["prototypes"]),
        label_counts=record["label_counts"],
        top_words=record["top_words"],
        quantiles={quantile: prototypes(some) for quantile, some in record["quantiles"].items()},
        histogram=record["histogram"],
        neighbors=record["neighbors"],
    )


def scorer(record: Record) -> Scorer:
    return Scorer(
        weights=record["weights"],
        bias=record["bias"],
        unit_rows=record["unit_rows"],
        link=record["link"],
        compress=record["compress"],
    )


def _graph(record: Record, width: int) -> DependencyGraph:
    return DependencyGraph(
        coefficients=csr_array(record["coefficients"], shape=(width, width)),
        penalty=record["penalty"],
        residuals=record["residuals"],
        rule=record["rule"],
        communities=record["communities"],
    )


def _discovery(record: Record) -> Discovery:
    if (given := record["fields"]) is None:
        return UnsavedDiscovery(record["description"])
    if record["kind"] == "SVD":
        return SVD(n_units=given["n_units"], unit_rows=given["unit_rows"])
    return GraphCommunities(
        n_units=given["n_units"],
        alpha=given["alpha"],
        min_penalty=given["min_penalty"],
        rule=given["rule"],
        standardize=given["standardize"],
        partition=given["partition"],
        resolution=given["resolution"],
        refine=given["refine"],
        seed=given["seed"],
    )


def read(content: Record, examples: Mapping[int, Any], excerpt: ExcerptReader = excerpt) -> StoredFit:
    """``examples`` are the prototypes' own, by their index."""
    settings, width = content["settings"], content["n_neurons"]
    site, layout, trial = settings["site"], settings["layout"], settings["probe"]
    return StoredFit(
        units=ConceptUnits(
            units=tuple(_unit(record, examples, excerpt) for record in content["units"]),
            n_neurons=width,
            scorer=scorer(content["scorer"]),
            graph=content["graph"] and _graph(content["graph"], width),
        ),
        discovery=_discovery(settings["discovery"]),
        layer=site["layer"],
        site={name: site[name] for name in ("output", "call", "neuron_axis", "batch_axis", "use_input")},
        layout=Layout(
            batch_axis=layout["batch_axis"], neuron_axis=layout["neuron_axis"], folded=layout["folded"]
        ),
        n_calls=settings["n_calls"],
        ndim=settings["ndim"],
        modality=settings["modality"],
        has_mask=settings["mask"],
        pool=settings["pool"],
        trial_batch=trial and Batch.of(trial["inputs"], trial["extra"]),
        checksums=settings["checksums"],
        n_examples=settings["n_examples"],
        n_rows=settings["n_rows"],
    )
