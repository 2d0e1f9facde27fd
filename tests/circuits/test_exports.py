"""A circuit as networkx, GraphML, plain JSON and Neuronpedia's graph."""

import json

import networkx as nx
import numpy as np
import pytest

from netinterp_captum import trace
from tests.circuits.planted import BY_NEURONS, EXAMPLE, planted_fits


def assert_fits_neuronpedia(graph, circuit):
    """What its schema requires, and what its viewer assumes beyond that."""
    graph = json.loads(json.dumps(graph, allow_nan=False))
    assert set(graph) == {"metadata", "qParams", "nodes", "links"}
    tokens, ids = graph["metadata"]["prompt_tokens"], [node["node_id"] for node in graph["nodes"]]
    assert all(
        isinstance(x, str) for x in [*tokens, *(graph["metadata"][k] for k in ("slug", "scan", "prompt"))]
    )
    assert len(set(ids)) == len(circuit.nodes)
    for node in graph["nodes"]:
        assert all(
            isinstance(node[key], str) for key in ("node_id", "layer", "feature_type", "jsNodeId", "clerp")
        )
        assert isinstance(node["feature"], int) and 0 <= node["ctx_idx"] < len(tokens)
        assert node["layer"] == "E" or int(node["layer"]) > 0
    units = [node for node in graph["nodes"] if node["unit"] is not None]
    assert [node["unit"] for node in units] == circuit.nodes.unit.dropna().tolist()
    # The viewer reads a number as a hosted feature's index, or as its layer and five digits of index.
    assert all(2**24 < node["feature"] < 2**31 and node["feature"] // 10**5 > 1000 for node in units)
    assert [link["weight"] for link in graph["links"]] == circuit.edges.weight.tolist()
    assert all({link["source"], link["target"]} <= set(ids) for link in graph["links"])
    return float(graph["nodes"][-1]["clerp"].split("(p=")[1].split(")")[0])


def test_exports(example_names, tmp_path):
    planted = planted_fits(BY_NEURONS)
    circuit = trace(planted, EXAMPLE)
    chance = assert_fits_neuronpedia(circuit.to_neuronpedia(), circuit)
    assert chance == pytest.approx(1 / (1 + np.exp(-7)), abs=1e-3)
    circuit = trace([example_names["concepts"]], "the plot was never good", max_nodes=8)
    assert_fits_neuronpedia(circuit.to_neuronpedia(), circuit)
    nx.write_graphml(circuit.to_networkx(), tmp_path / "circuit.graphml")
    graph = nx.read_graphml(tmp_path / "circuit.graphml")
    assert (
        nx.is_directed_acyclic_graph(graph)
        and dict(graph.nodes(data="effect")) == circuit.nodes.effect.to_dict()
    )
    assert sorted(graph.edges(data="weight")) == sorted(
        circuit.edges.iloc[:, :3].itertuples(index=False, name=None)
    )
    plain = json.loads(json.dumps(circuit.to_dict(), allow_nan=False))
    assert [node["node"] for node in plain["nodes"]] == circuit.nodes.index.tolist()
