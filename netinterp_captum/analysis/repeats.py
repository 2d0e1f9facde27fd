"""Examples that stand in the data several times. A copy is no new evidence, and must not test its original."""

from functools import lru_cache

import numpy as np
import torch
from scipy.spatial import KDTree, distance
from torch import Tensor

from ..base.sampling import subsample
from ..data.batch import Batch
from ..data.feed import Feed

SKETCH_WIDTH, N_MEASURED = 16, 500
NEIGHBOURHOOD = 0.05  # The share of the examples that count as an example's neighbours.
NEARNESS = 0.03  # A copy is this much nearer than the edge of a typical neighbourhood.
ROUNDING = 1e-9


@lru_cache(maxsize=8)
def _projection(number: int, size: int) -> np.ndarray:
    return np.random.default_rng(number).standard_normal((size, SKETCH_WIDTH))


def _sketch(batch: Batch) -> np.ndarray:
    """A random projection of each example's inputs."""
    tensors = (value for value in (*batch.inputs.values(), *batch.extra) if isinstance(value, Tensor))
    sketches = np.zeros((len(batch), SKETCH_WIDTH))
    for number, tensor in enumerate(tensor for tensor in tensors if tensor.shape[:1] == (len(batch),)):
        values = np.nan_to_num(tensor.detach().cpu().to(torch.float64).reshape(len(batch), -1).numpy())
        # Neighbouring ids are not alike, and a column of large amounts must not drown the others.
        values = np.arcsinh(values) if tensor.is_floating_point() else np.sin(1 + values**2)
        sketches += values @ _projection(number, values.shape[1])
    return sketches


def repeat_groups(feed: Feed, examples: np.ndarray) -> np.ndarray:
    """For each of these sorted examples, a number from 0 up that it shares with its copies and near copies."""
    sketches = np.empty((len(examples), SKETCH_WIDTH))
    if feed.modality.lengths([]) is None:
        for indices, batch, _ in feed.batches(examples, title=None):
            sketches[examples.searchsorted(indices)] = _sketch(batch)
    else:  # Texts are encoded alone, so that padding plays no part.
        sketches = np.concatenate([_sketch(feed.one(index)) for index in examples])
    measured = sketches[subsample(range(len(sketches)), N_MEASURED)]
    radius = ROUNDING * abs(sketches).max()
    distances = (row[row > radius] for row in distance.cdist(measured, measured))
    edges = [np.quantile(row, NEIGHBOURHOOD) for row in distances if len(row)]
    if edges:
        radius = max(radius, NEARNESS * np.median(edges))
    tree, leaders = KDTree(sketches), np.full(len(sketches), -1)
    # Only a group's first example draws others in, so that no chain joins unlike ones.
    for row, point in enumerate(sketches):
        if leaders[row] < 0:
            near = np.array(tree.query_ball_point(point, radius))
            leaders[near[leaders[near] < 0]] = row
    return np.unique(leaders, return_inverse=True)[1]


def one_per_group(groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """A mask with one example of each group. It is a random one, since the data may be sorted by label."""
    order = np.random.default_rng(seed).permutation(len(groups))
    chosen = np.zeros(len(groups), bool)
    chosen[order[np.unique(groups[order], return_index=True)[1]]] = True
    return chosen
