"""One pass over the data: where the concepts fire, what they add to the layer, and which examples are held out."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...base.rows import Rows
from ...data.feed import Feed
from ...dictionary import Dictionary
from ...explain.class_shares import require_numbers
from ...fitting.fit import Fit
from ...graph import Moments
from .outputs import FixedOutputs

HELD_OUT_EVERY = 4


@dataclass(frozen=True, eq=False)
class Survey:
    """All but ``peaks`` comes from the training examples alone.

    Attributes:
        peaks: Each example's largest code of each concept, by the example's index.
        mean_codes: ``(concepts,)``, over the rows.
        directions: ``(concepts, neurons)``: what each concept adds to a row for each 1 of its code, on average.
        moments: Those of each row, followed by its codes and by its example's class.
    """

    peaks: pd.DataFrame
    training: np.ndarray
    held_out: np.ndarray
    mean_codes: Tensor
    directions: Tensor
    moments: Moments


def _peak_codes(rows: Rows, codes: Tensor) -> np.ndarray:
    """``(examples, concepts)``: the largest of each example's ``codes``, which have a row for each of ``rows``."""
    peaks = np.zeros((len(rows.examples), codes.shape[1]))
    np.maximum.at(peaks, rows.ordinals()[0], codes.cpu().numpy())
    return peaks


def take_survey(
    fit: Fit, feed: Feed, concepts: Dictionary, classes: pd.DataFrame, outputs: FixedOutputs
) -> Survey:
    """``classes`` has a row for each example, with a 1 in the column of its class."""
    peaks, held_out, moments = [], [], Moments()
    n_seen: Counter[bytes] = Counter()
    part_sums = torch.zeros(len(concepts), fit.hook_point.width)
    for indices, batch, _ in feed.batches(title="Reading the layer"):
        rows = fit.reader.for_codes.rows(indices, batch, *outputs.read(fit.hook_point, indices, batch))
        require_numbers(rows.values, rows.keys()[0])
        codes = concepts.encode(rows.values)
        totals = concepts.by_unit(codes)
        peaks.append(pd.DataFrame(_peak_codes(rows, totals), rows.examples))
        # Examples are counted apart by which concepts fire, so that a rare one is on both sides.
        for index, fires in zip(rows.examples, peaks[-1].to_numpy() > 0, strict=True):
            n_seen[fires.tobytes()] += 1
            if n_seen[fires.tobytes()] % HELD_OUT_EVERY == 2:
                held_out.append(index)
        owners = rows.keys()[0]
        kept = np.flatnonzero(~np.isin(owners, held_out[-len(rows.examples) :]))
        for concept, only_it in enumerate(torch.eye(len(concepts))):
            part_sums[concept] += concepts.part(codes, only_it)[kept].sum(0).cpu()
        in_class = torch.tensor(classes.loc[owners].to_numpy(np.float32)).to(totals)
        moments.update(torch.cat([rows.values, totals, in_class], 1)[kept])
    training = np.setdiff1d(feed.examples.indices, held_out)
    mean_codes = torch.from_numpy(moments.mean[fit.hook_point.width :][: len(concepts)]).float()
    directions = part_sums / (moments.count * mean_codes[:, None]).clamp(min=1e-30)
    return Survey(
        pd.concat(peaks).sort_index(), training, np.array(held_out, int), mean_codes, directions, moments
    )
