"""Splitting a weighted graph into communities. A *membership* gives each node's community, or -1 for none."""

from collections.abc import Callable

import graspologic_native
import networkx as nx
import numpy as np
from community import community_louvain
from scipy.sparse import csgraph, csr_array

METHODS = ("leiden", "louvain", "components")
SEARCH_STEPS = 12


def count_units(membership: np.ndarray) -> int:
    return int(membership.max(initial=-1)) + 1


def indicator(membership: np.ndarray) -> np.ndarray:
    """``(units, nodes)``: 1 where the node is in the unit."""
    return (membership == np.arange(count_units(membership))[:, None]).astype(np.float32)


def renumber(membership: np.ndarray, min_size: int = 1) -> np.ndarray:
    """The same groups numbered from 0 without gaps; those below ``min_size`` dissolve into -1."""
    kept = np.bincount(membership[membership >= 0]) >= min_size
    return np.append(np.where(kept, kept.cumsum() - 1, -1), -1)[membership]


def subgraph(adjacency: csr_array, kept: np.ndarray) -> csr_array:
    """The graph with only the edges between nodes that the mask keeps."""
    inner = csr_array(adjacency * kept * kept[:, None])
    inner.eliminate_zeros()
    return inner


def _leiden(adjacency: csr_array, resolution: float, seed: int) -> dict[int, int]:
    arrays = (
        adjacency.indptr.astype(np.int64),
        adjacency.indices.astype(np.int32),
        adjacency.data.astype(float),
    )
    return graspologic_native.leiden_csr(*arrays, adjacency.shape[0], resolution, iterations=2, seed=seed)[1]


def _louvain(adjacency: csr_array, resolution: float, seed: int) -> dict[int, int]:
    network = nx.from_scipy_sparse_array(adjacency)
    return community_louvain.best_partition(network, resolution=resolution, random_state=seed)


def detect_communities(adjacency: csr_array, method: str, resolution: float, seed: int) -> np.ndarray:
    """Each node's community, numbered from 0, or -1 for a node without edges."""
    membership = np.full(adjacency.shape[0], -1)
    joined = np.flatnonzero(adjacency.sum(axis=1))
    if len(joined):
        # Louvain's result depends on the order of the edges, even with a seed.
        inner = adjacency[joined][:, joined].sorted_indices()
        if method == "components":
            membership[joined] = csgraph.connected_components(inner, directed=False)[1]
        else:
            by_node = (_leiden if method == "leiden" else _louvain)(inner, resolution, seed)
            membership[joined[list(by_node)]] = list(by_node.values())
    return renumber(membership)


def merge_smallest(adjacency: csr_array, membership: np.ndarray, n_units: int) -> np.ndarray:
    """While there are too many communities, the smallest joins the one it is most tied to, or dissolves."""
    for count in range(count_units(membership), n_units, -1):
        smallest = membership == np.bincount(membership[membership >= 0]).argmin()
        outside = (membership >= 0) & ~smallest
        ties = np.bincount(membership[outside], (smallest @ adjacency)[outside], minlength=count)
        membership = renumber(np.where(smallest, ties.argmax() if ties.any() else -1, membership))
    return membership


def search_resolution(split: Callable[[float], np.ndarray], n_units: int) -> np.ndarray:
    """Of the partitions ``split(resolution)`` that a search meets, the coarsest with ``n_units`` or more.

    Where no resolution gives that many, the one with the most.
    """
    low, high = 0.0, np.inf
    resolution = float(np.clip(n_units / 18, 1, 8))
    seen: list[np.ndarray] = []
    for _ in range(SEARCH_STEPS):
        seen.append(split(resolution))
        count = count_units(seen[-1])
        if n_units <= count <= 1.03 * n_units:
            break
        # Far too high a resolution also gives few communities: it leaves most neurons on their own.
        shattered = 2 * np.sum(seen[-1] >= 0) <= np.sum(seen[0] >= 0)
        low, high = (low, resolution) if count > n_units or shattered else (resolution, high)
        factor = np.clip(1.015 * n_units / max(count, 1), 0.2, 5) ** 1.2
        guess = resolution * (max(factor, 1.5) if high == np.inf and len(seen) > 2 else factor)
        resolution = float(guess if low < guess < high else np.sqrt(low * high) or high / 2)
    return min(seen, key=lambda tried: (count_units(tried) < n_units, abs(count_units(tried) - n_units)))


def leiden_communities(adjacency: csr_array, n_units: int, seed: int, min_size: int = 2) -> np.ndarray:
    """That many of Leiden's communities, or as many as the graph can be cut into."""

    def split(resolution: float) -> np.ndarray:
        return renumber(detect_communities(adjacency, "leiden", resolution, seed), min_size)

    return merge_smallest(adjacency, search_resolution(split, n_units), n_units)
