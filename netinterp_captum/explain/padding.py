"""Padding in plain tensors, which is neither a feature nor part of a tagger's prediction."""

import torch
from torch import Tensor

from ..data.batch import Batch
from ..modalities import Features
from ..model.reader import Reader


def unpadded(reader: Reader, batch: Batch, features: Features) -> tuple[Features, Tensor | None]:
    """The features of a batch of one example without its padding, and which output positions are real.

    The user's mask may also pick some real positions out of others, so those that it leaves out count as
    padding only if the input has one value at all of them.
    """
    main = batch.inputs[batch.main][0].cpu()
    mask = reader.given_mask(batch, tuple(main.shape))
    if mask is None:
        return features, None
    real = mask[0].bool().cpu()
    if main.shape[: real.ndim] == real.shape:
        cells = real.view(*real.shape, *[1] * (main.ndim - real.ndim)).expand_as(main)
    elif main.shape[1:] == real.shape:  # Channels come first.
        cells = real.expand_as(main)
    else:
        return features, None
    if reader.mask is not None and len(main[~cells].unique()) > 1:
        return features, None
    names = [features.names[cell] for cell in features.index[cells].tolist()]
    kept = Features(names, torch.where(cells, cells.flatten().cumsum(0).view_as(cells) - 1, -1))
    return kept, None if "decoder_input_ids" in batch.inputs else real
