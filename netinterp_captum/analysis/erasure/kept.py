"""Examples that resemble a concept's, and whose outputs must stay as they are all the same."""

from dataclasses import dataclass

import numpy as np

from ...base.sampling import shuffled
from ...data.feed import Feed
from ...model.model import Model
from .outputs import FixedOutputs, OutputSpace
from .pairs import MAX_HELD_OUT, MIN_PAIRS
from .survey import HELD_OUT_EVERY


@dataclass(frozen=True, eq=False)
class Kept:
    """``outputs`` are the original model's. The edit is made from the ``training`` examples alone."""

    feed: Feed
    outputs: FixedOutputs
    training: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, feed: Feed, space: OutputSpace, model: Model) -> "Kept":
        count = len(feed.examples)
        if count < MIN_PAIRS:
            raise ValueError(
                f"keep has {count} examples, which are too few to learn from and to check. Pass {MIN_PAIRS} or more."
            )
        held_out, training = np.split(
            shuffled(feed.examples.indices), [min(count // HELD_OUT_EVERY, MAX_HELD_OUT)]
        )
        return cls(feed, FixedOutputs(space, model, feed), training, held_out)
