"""What ``trace`` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from ...units.concept_units import ConceptUnits
from ...units.excerpts import Excerpt
from ...units.naming import placeholder_name
from ..reporting.latents import LatentSummary
from .exports import as_digraph, latent_title, neuronpedia_graph, plain_records

OUTPUT = "output"
N_PRINTED, N_SOURCES = 4, 2
N_DRAWN = 4  # of a unit's prototypes


@dataclass(frozen=True, eq=False)
class CircuitContext:
    """What drawings and exports need beside the tables.

    Attributes:
        units: Each fit's units.
        latents: For each fit, the nodes' leading latents by their index.
        features, feature_index, excerpt: The example's features, their cells and its outline.
        tokens: A name for each position of the first layer, if its positions are a sequence.
        probability: That of the explained class or token, or NaN.
    """

    units: Sequence[ConceptUnits]
    latents: Sequence[Mapping[int, LatentSummary]]
    features: Sequence[str]
    feature_index: np.ndarray
    excerpt: Excerpt
    tokens: Sequence[str]
    model_name: str
    class_names: Mapping[Any, str]
    probability: float


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """How one output comes about. Every figure is measured by removal, except the column ``estimate``.

    Attributes:
        example: The example as it was given.
        target: What is explained, in words.
        output: The target's value.
        base: Its value with every traced layer at its offset.
        nodes: From the input up. ``kind`` is ``"input"``, ``"unit"``, ``"remainder"`` or ``"output"``. ``layer``
            is an index into the fits. ``position`` is a token's index, a (row, column), None, or an input's
            number among the features; ``where`` names it. ``effect`` is the output's drop without the node,
            and ``estimate`` what the balanced gradient made of that. The output's own effect is its value.
            ``name`` is the unit's. Where a unit has several latents, ``latent`` and ``latent_name`` give the one
            with the largest code at the node's place.
        edges: ``source`` and ``target`` are labels of ``nodes``. ``weight`` is the drop in the target's
            ``code``, or in the output, without the source. ``direct`` is that drop while the circuit's units
            in between are held as they were.
        faithfulness: For the circuit, the mean of random ones of its size, and no units; each with the
            remainders as a part of it, and not. ``alone`` is the output with only that part, and ``without``
            with all but it. ``survives`` and ``lost`` give them as shares of ``output - base``.
            ``keeps_decision`` is 1 if that part alone decides as the model does.
        layers: Each fit's layer, by name.
        order: The fits' indices, in the order in which their layers run.
        n_firing, n_measured: How many unit nodes fire on the example, and how many of those were removed.
        calls: The rows that were run through the model for the removals.
    """

    example: Any
    target: str
    output: float
    base: float
    nodes: pd.DataFrame
    edges: pd.DataFrame
    faithfulness: pd.DataFrame
    layers: Sequence[str]
    order: Sequence[int]
    n_firing: int
    n_measured: int
    calls: int
    context: CircuitContext

    @property
    def title(self) -> str:
        text = " ".join(self.context.excerpt.text.split())
        text = text if len(text) <= 100 else text[:100] + "…"
        return f"The circuit behind {self.target}" + (f" for {text!r}" if text else "")

    @property
    def verdict(self) -> str:
        """Whether the circuit's units are enough for the decision, in a sentence."""
        with_them, alone, *_, empty = self.faithfulness.itertuples()
        figures = (
            f"With only the circuit's units, the output is {alone.alone:+.3g} instead of {self.output:+.3g}"
        )
        if alone.keeps_decision:
            too = (
                f" So does an empty circuit, at {self.base:+.3g}, so that alone proves little."
                if empty.keeps_decision
                else ""
            )
            return f"{figures}. The circuit keeps the decision.{too}"
        if with_them.keeps_decision:
            return (
                f"{figures}. The decision also needs the remainders, so the circuit explains only part of it."
            )
        return (
            f"{figures}. The decision is lost even with the remainders. Raise max_nodes to find more of it."
        )

    def describe(self, label: str) -> str:
        """A node in a few words."""
        node = self.nodes.loc[label]
        if node.kind != "unit":
            return repr(node["name"]) if node.kind == "input" else label
        name = "" if node["name"] == placeholder_name(node.unit) else f" ({node['name']})"
        latent = "" if pd.isna(node.latent) else f", {latent_title(node.latent, node.latent_name)}"
        place = f" at {node['where']!r}" if node["where"] else ""
        return f"layer {node.layer} unit {node.unit}{name}{latent}{place}"

    def sources(self, label: str) -> pd.DataFrame:
        """The edges into a node, strongest first by the lesser of ``weight`` and ``direct``."""
        edges = self.edges[self.edges.target == label]
        strengths = edges[["weight", "direct"]].abs().min(axis=1)
        return edges.loc[strengths.sort_values(ascending=False, kind="stable").index]

    def to_dict(self) -> dict[str, Any]:
        """The figures and tables in plain types, for ``json.dump``. What is missing is None."""
        tables = {"nodes": self.nodes.reset_index(), "edges": self.edges, "faithfulness": self.faithfulness}
        names = ("target", "output", "base", "layers", "order", "n_firing", "n_measured", "calls")
        figures = {name: getattr(self, name) for name in names}
        return figures | {name: plain_records(table) for name, table in tables.items()}

    def to_networkx(self) -> nx.DiGraph:
        """The nodes and edges with their columns as plain attributes, so that GraphML can hold them."""
        return as_digraph(self.nodes, self.edges, target=self.target, output=self.output)

    def to_neuronpedia(self, *, slug: str = "circuit", scan: str | None = None) -> dict[str, Any]:
        """The graph in the JSON schema of Neuronpedia's viewer, for ``json.dump``.

        Args:
            slug: The graph's name there.
            scan: The model's id there. The default is the last part of the model's name.
        """
        return neuronpedia_graph(self, slug, scan or self.context.model_name.rpartition("/")[2])

    def __repr__(self) -> str:
        units = self.nodes[self.nodes.kind == "unit"]
        lines = [
            self.title,
            f"The output is {self.output:+.3g}. These are the strongest of the circuit's {len(units)} nodes, each with "
            "the drop in the output when it is removed, and with the share of its code that each source gives it:",
        ]
        for layer in self.order:
            lines.append(f"layer {layer}: {self.layers[layer]}")
            in_layer = units[units.layer == layer].sort_values("effect", key=abs, ascending=False)
            for label, effect in in_layer.effect[:N_PRINTED].items():
                sources = ", ".join(
                    f"{self.describe(edge.source)} {edge.weight / units.code[label]:+.0%}"
                    for edge in self.sources(label)[:N_SOURCES].itertuples()
                )
                lines.append(f"  {effect:>+9.3g}  {self.describe(label).removeprefix(f'layer {layer} ')}")
                if sources:
                    lines.append(f"{'':15}from {sources}")
            lines.append(f"  {self.nodes.effect[f'layer {layer} remainder']:>+9.3g}  remainder")
        test = self.faithfulness.to_string(index=False, float_format="{:.2f}".format)
        return "\n".join([*lines, "", self.verdict, test])
