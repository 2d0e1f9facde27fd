"""Tables of nodes and edges in the forms that other programs read."""

from typing import Any

import networkx as nx
import pandas as pd

from ... import __version__

# The viewer knows a node's role only by these names.
FEATURE_TYPES = {
    "input": "embedding",
    "unit": "cross layer transcoder",
    "remainder": "mlp reconstruction error",
    "output": "logit",
}
# For some models the viewer looks a node's number up in a dictionary that it hosts, and shows that feature's
# explanation in place of the node's name. No dictionary reaches this number. A negative one would be read as 0.
FIRST_UNIT_NUMBER = 2_000_000_000


def latent_title(latent: int, name: str) -> str:
    """An unnamed latent gives its number once."""
    return name if name == f"latent {latent}" else f"latent {latent} ({name})"


def plain_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows of Python's own types, with None for what is missing."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def as_digraph(nodes: pd.DataFrame, edges: pd.DataFrame, **about: Any) -> nx.DiGraph:
    def attributes(record: dict[str, Any]) -> dict[str, Any]:
        return {key: str(x) if isinstance(x, tuple) else x for key, x in record.items() if x is not None}

    graph = nx.DiGraph(**about)
    graph.add_nodes_from(zip(nodes.index, map(attributes, plain_records(nodes)), strict=True))
    graph.add_edges_from(
        (row.pop("source"), row.pop("target"), attributes(row)) for row in plain_records(edges)
    )
    return graph


def _token_places(context: Any, nodes: dict[str, dict[str, Any]]) -> tuple[list[str], dict[str, int]]:
    """The viewer's row of tokens, and each node's place in it.

    For a text those are the layer's positions. Otherwise each region or column that a node names has a place.
    """
    index = context.feature_index.ravel().tolist()
    tokens = list(context.tokens) if len(context.tokens) == len(index) else []
    follows_tokens, places = bool(tokens), {}
    for label, node in nodes.items():
        position, where = node["position"], node["where"]
        if follows_tokens and node["kind"] == "input" and position in index:
            places[label] = index.index(position)
        elif follows_tokens and isinstance(position, int) and tokens[position : position + 1] == [where]:
            places[label] = position
        elif where:
            if where not in tokens:
                tokens.append(where)
            places[label] = tokens.index(where)
    tokens = tokens or [""]
    return tokens, {label: places.get(label, len(tokens) - 1) for label in nodes}


def neuronpedia_graph(circuit: Any, slug: str, scan: str) -> dict[str, Any]:
    records = dict(zip(circuit.nodes.index, plain_records(circuit.nodes), strict=True))
    tokens, places = _token_places(circuit.context, records)
    nodes: dict[str, dict[str, Any]] = {}
    for number, (label, node) in enumerate(records.items()):
        kind, name = node["kind"], node["name"]
        if node["latent"] is not None:
            name += f", {latent_title(node['latent'], node['latent_name'])}"
        if kind in ("input", "output"):
            layer = "E" if kind == "input" else str(len(circuit.order) + 1)
        else:  # From 1: the viewer fails on a graph whose highest layer is 0.
            layer = str(circuit.order.index(node["layer"]) + 1)
        if kind == "unit":
            feature = FIRST_UNIT_NUMBER + node["unit"]
        else:
            feature = {"input": node["position"], "remainder": -1, "output": 0}[kind]
        node_id = f"{layer}_{feature}_{places[label]}"
        if any(other["node_id"] == node_id for other in nodes.values()):
            node_id += f"_{number}"
        nodes[label] = {
            "node_id": node_id,
            "jsNodeId": node_id,
            "feature": feature,
            "unit": node["unit"],
            "latent": node["latent"],
            "layer": layer,
            "ctx_idx": places[label],
            "feature_type": FEATURE_TYPES[kind],
            # The viewer cuts the probability out of the output's name, and fails without one.
            "clerp": f"{name} (p={circuit.context.probability:.3f})" if kind == "output" else name,
            "activation": node["code"],
            "effect": node["effect"],
        }
    ids = {label: node["node_id"] for label, node in nodes.items()}
    return {
        "metadata": {
            "slug": slug,
            "scan": scan,
            "prompt": circuit.context.excerpt.text,
            "prompt_tokens": tokens,
            "info": {
                "description": "Concept units. A link weighs the drop in its target when its source is removed.",
                "generator": {"name": "netinterp_captum", "version": __version__},
            },
        },
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": list(nodes.values()),
        "links": [
            {"source": ids[edge.source], "target": ids[edge.target], "weight": float(edge.weight)}
            for edge in circuit.edges.itertuples()
        ],
    }
