"""Whether two graphs have the same shape, whatever the numbering of their neurons."""

import time
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from ..graph import DependencyGraph

MAX_NODES = 512


@dataclass(frozen=True)
class Inconsistency:
    """How far apart two graphs are.

    Attributes:
        score: ``edit_distance`` over the larger number of edges. It is 0 for isomorphic graphs, and at most 2
            for graphs with equally many nodes.
        edit_distance: The fewest insertions and deletions of edges and nodes that were found to turn one graph
            into the other.
        lower_bound: No fewer can do it.
    """

    score: float
    edit_distance: int
    lower_bound: int

    @property
    def exact(self) -> bool:
        """False if the time ran out, so that ``score`` is only an upper bound."""
        return self.edit_distance == self.lower_bound


def _adjacency(graph: Any) -> sparse.csr_array:
    """Symmetric booleans, without loops."""
    if isinstance(graph, DependencyGraph):
        graph = graph.adjacency
    elif isinstance(graph, nx.Graph):
        graph = nx.to_scipy_sparse_array(graph, weight=None) if len(graph) else np.zeros((0, 0))
    if not (sparse.issparse(graph) or isinstance(graph, np.ndarray)):
        raise TypeError(
            f"Pass a fit's .graph, an adjacency array or a NetworkX graph, not a {type(graph).__name__}."
        )
    if graph.ndim != 2 or graph.shape[0] != graph.shape[1]:
        raise ValueError(f"An adjacency array has shape (nodes, nodes), not {graph.shape}.")
    joined = sparse.csr_array(graph) != 0
    upper = sparse.triu(joined + joined.T, 1)
    return sparse.csr_array(upper + upper.T)


def _without_singletons(edges: sparse.csr_array) -> sparse.csr_array:
    joined = np.flatnonzero(np.diff(edges.indptr))
    return edges[joined][:, joined]


def _bound_and_pairing(
    first: np.ndarray, second: np.ndarray, order: np.ndarray, done: int
) -> tuple[int, np.ndarray]:
    """A lower bound on the edits of every pairing that starts with ``order[:done]``, and one such pairing.

    Pairing two more nodes costs their differing edges to the paired nodes, and at least half the difference of
    their degrees among the rest, since each of those edges has two ends.
    """
    second = second[np.ix_(order, order)]
    mine, theirs = first[done:, :done], second[done:, :done]
    degrees = first[done:, done:].sum(1)[:, None] - second[done:, done:].sum(1)
    costs = mine @ (1 - theirs).T + (1 - mine) @ theirs.T + abs(degrees) / 2
    rows, columns = linear_sum_assignment(costs)
    bound = abs(first - second)[:done, :done].sum() / 2 + costs[rows, columns].sum()
    return int(np.ceil(bound)), np.concatenate([order[:done], order[done:][columns]])


def _edits_after_swaps(first: np.ndarray, second: np.ndarray, order: np.ndarray, deadline: float) -> int:
    """The edits of a pairing, after swapping two partners for as long as that saves some."""
    second = second[np.ix_(order, order)]
    while time.monotonic() < deadline:
        shared = first @ second
        kept = shared.diagonal()
        gains = shared + shared.T - kept - kept[:, None] + 2 * first * second
        i, j = np.unravel_index(gains.argmax(), gains.shape)
        if gains[i, j] <= 0:
            break
        second[[i, j]] = second[[j, i]]
        second[:, [i, j]] = second[:, [j, i]]
    return int(abs(first - second).sum()) // 2


def _edge_edits(first: np.ndarray, second: np.ndarray, deadline: float) -> tuple[int, int]:
    """Upper and lower bounds, by branch and bound over the pairings of two equally large graphs' nodes."""
    size, rng = len(first), np.random.default_rng(0)
    busiest = np.argsort(-first.sum(1), kind="stable")  # Pairing them first raises the bound soonest.
    first = first[np.ix_(busiest, busiest)]
    # The first guess pairs each node with its own number, which suits two graphs of one layer.
    best = _edits_after_swaps(first, second, busiest, deadline)
    stack = [(*_bound_and_pairing(first, second, busiest, 0), 0)]
    while stack and time.monotonic() < deadline:
        bound, order, done = stack.pop()
        if bound >= best:
            continue
        # A search that cannot finish stays in one corner, so it also tries pairings from elsewhere.
        for guess in (order, rng.permutation(size)):
            best = min(best, _edits_after_swaps(first, second, guess, deadline))
        branches = []
        for choice in range(done, size):
            if time.monotonic() >= deadline:
                branches = [(bound, order, done)]
                break
            swapped = order.copy()
            swapped[[done, choice]] = order[[choice, done]]
            raised, completed = _bound_and_pairing(first, second, swapped, done + 1)
            branches.append((max(bound, raised), completed, done + 1))
        stack += sorted((branch for branch in branches if branch[0] < best), key=lambda branch: -branch[0])
    return best, min([best, *(bound for bound, _, _ in stack)])


def graph_inconsistency(first: Any, second: Any, *, timeout: float = 5.0) -> Inconsistency:
    """The inconsistency of Naik, Jain and Muis (2019, equation 2): edit distance over the larger edge count.

    Weights and the numbering of the nodes are ignored. As many nodes without edges as both graphs have are
    set aside first, which leaves the distance as it is.

    Args:
        first, second: Each a fit's ``.graph``, an adjacency array ``(nodes, nodes)`` or a NetworkX graph, with
            at most 512 nodes that have edges. On wider layers, use :func:`match_units`.
        timeout: Seconds to search. Beyond about 12 nodes it seldom finishes, and the result has bounds.

    Example:
        >>> graph_inconsistency(nx.path_graph(4), nx.cycle_graph(4))
        Inconsistency(score=0.25, edit_distance=1, lower_bound=1)
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
    deadline, graphs = time.monotonic() + timeout, [_adjacency(first), _adjacency(second)]
    cores = [_without_singletons(graph) for graph in graphs]
    size = max(core.shape[0] for core in cores)
    if size > MAX_NODES:
        raise ValueError(
            f"Edit distance is limited to {MAX_NODES} nodes with edges, and one graph has {size:,}. Compare wide "
            "layers by their units' scores, with match_units."
        )
    one, other = (np.pad(core.toarray().astype(np.float32), (0, size - core.shape[0])) for core in cores)
    upper, lower = _edge_edits(one, other, deadline) if size else (0, 0)
    nodes, edges = abs(graphs[0].shape[0] - graphs[1].shape[0]), max(core.nnz // 2 for core in cores)
    return Inconsistency((upper + nodes) / max(1, edges), upper + nodes, lower + nodes)


def isomorphic(first: Any, second: Any) -> bool:
    """Whether renumbering one graph's nodes gives the other's edges. Graphs are as in :func:`graph_inconsistency`.

    Example:
        >>> isomorphic(nx.path_graph(3), nx.star_graph(2))
        True
    """
    one, other = _adjacency(first), _adjacency(second)
    if one.shape != other.shape or one.nnz != other.nnz:
        return False
    if (one != other).nnz == 0:
        return True
    cores = [nx.from_scipy_sparse_array(_without_singletons(graph)) for graph in (one, other)]
    for core in cores:
        # Colours that describe each node's surroundings spare the search nearly all of its wrong turns.
        nx.set_node_attributes(core, dict(core.degree), "colour")
        hashes = nx.weisfeiler_lehman_subgraph_hashes(core, node_attr="colour", iterations=4)
        nx.set_node_attributes(core, {node: rounds[-1] for node, rounds in hashes.items()}, "colour")
    return bool(nx.vf2pp_is_isomorphic(*cores, node_label="colour"))
