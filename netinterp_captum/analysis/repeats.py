"""Finding the examples that give the model the same input."""

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.feed import Feed
from ..evaluation.copies import WIDTH, copy_groups, sketch


def _sketch(batch: Batch) -> np.ndarray:
    tensors = (value for value in (*batch.inputs.values(), *batch.extra) if isinstance(value, Tensor))
    parts = [tensor.detach().cpu() for tensor in tensors if tensor.shape[:1] == (len(batch),)]
    return sketch(
        [part.to(torch.float64 if part.is_floating_point() else torch.int64).numpy() for part in parts]
    )


def input_sketches(feed: Feed, examples: np.ndarray, batch: Batch) -> np.ndarray:
    """One row for each of a batch's examples. Texts are encoded again, alone, so that padding plays no part."""
    if feed.encoder.lengths([]) is None:
        return _sketch(batch)
    alone = (feed.encode(np.array([index]), [feed.examples[index]]) for index in examples)
    return np.concatenate(list(map(_sketch, alone)))


def repeat_groups(feed: Feed, examples: np.ndarray) -> np.ndarray:
    """For each of these sorted examples, the number that it shares with its copies. The model does not run."""
    sketches = np.empty((len(examples), WIDTH))
    for some, batch, _ in feed.batches(examples, title=None):
        sketches[examples.searchsorted(some)] = input_sketches(feed, some, batch)
    return copy_groups(sketches)
