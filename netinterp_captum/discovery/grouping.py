"""From an autoencoder's firings to their graph, and to what the sample says about the autoencoder."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from ..base.processes import Processes
from ..base.roles import ORDINARY
from ..dictionary.autoencoder import Autoencoder
from ..dictionary.offsets import Sinks
from ..graph import DependencyGraph, learn_sparse_graph
from ..graph.lasso import paper_penalty
from .activations import shared_graph

FLOOR, SELDOM, FEW_TIES = 0.05, 100, 4
SINK_DISTANCE, MIN_RECALL = 4, 0.9


def latent_graph(
    rows: csr_array, alpha: float, min_penalty: float | None, processes: Processes
) -> DependencyGraph:
    """Without ``min_penalty`` the floor is 0.05, but none for a latent that seldom fires or that it leaves few ties.

    The floor keeps the graph small, and alike from one sample to the next. But the members of a large family of
    rare latents meet only once or twice, and their ties lie below it.
    """
    learn = partial(learn_sparse_graph, rows, alpha=alpha)
    firings = np.bincount(rows.indices, minlength=rows.shape[1])
    if min_penalty is not None or paper_penalty(rows.shape[0], len(firings), alpha) >= FLOOR:
        return shared_graph(partial(learn, min_penalty=min_penalty or 0), np.flatnonzero(firings), processes)
    graph = shared_graph(partial(learn, min_penalty=FLOOR), np.flatnonzero(firings >= SELDOM), processes)
    again = (firings > 0) & ((graph.coefficients > 0).sum(axis=1) < FEW_TIES)
    second = shared_graph(learn, np.flatnonzero(again), processes)
    return replace(
        graph,
        coefficients=csr_array(diags_array(1.0 - again) @ graph.coefficients + second.coefficients),
        penalty=np.where(again, second.penalty, graph.penalty),
        residuals=np.where(again, second.residuals, graph.residuals),
    )


def attraction(graph: DependencyGraph) -> csr_array:
    """The edges with a positive coefficient. Unrelated latents get negative ones by competing for a row."""
    positive = csr_array(graph.coefficients.multiply(graph.coefficients > 0))
    return csr_array(positive.maximum(positive.T))


def find_sinks(rows: Tensor, roles: Tensor) -> tuple[Sinks, list[int]]:
    """From a sample: the kinds of special position whose rows lie far from all others, and their roles."""
    ordinary = rows[roles == ORDINARY] if (roles == ORDINARY).sum() > 1 else rows
    means, found = [ordinary.mean(0)], []
    reach = SINK_DISTANCE * ordinary.var(0).sum().sqrt()
    for role in roles[roles != ORDINARY].unique().tolist():
        own = rows[roles == role]
        pair = torch.stack([means[0], own.mean(0)])
        if torch.dist(*pair) > reach and Sinks.of(pair).kinds(own).float().mean() >= MIN_RECALL:
            means.append(pair[1])
            found.append(role)
    return Sinks.of(torch.stack(means)), found


@torch.no_grad()
def explained_variance(autoencoder: Autoencoder, rows: Tensor) -> float:
    codes = autoencoder.encode(rows)
    errors = rows - codes.offset - codes.scale * autoencoder.combine(codes.indices, codes.values)
    return float(1 - errors.square().sum() / (rows - rows.mean(0)).square().sum())
