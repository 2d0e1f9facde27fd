"""``minimal_flip``: the least that must go for the model to decide otherwise."""

import warnings
from typing import Any

from ..attribution.tasks import Margin
from ..attributor import LayerConceptGraph
from ..explain.case import cases
from ..explain.flips import PROPOSALS, Flip, Flips, find_flip
from ..explain.substitutes import Substitutes, with_removal

__all__ = ["Flip", "Flips", "minimal_flip"]


def minimal_flip(
    concepts: LayerConceptGraph,
    inputs: Any,
    target: Any = None,
    *,
    removal: Substitutes | None = None,
    threshold: float | None = None,
    max_calls: int = 500,
    batch_size: int = 16,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> Flips:
    """Search each example for few words, regions or columns whose removal changes the model's decision.

    Every flip was seen on the model, and none of its features can be put back alone, unless the calls ran out.
    A smaller set may still exist.

    Args:
        target, removal, threshold: As in :func:`compare`. The default target is the prediction's margin.
        max_calls: The most rows to run forward through the model for one example.

    Returns:
        One result an example, with ``features``, the indices ``removed``, ``flipped``, ``calls`` and the
        ``changed`` example.

    Example:
        >>> (flip,) = minimal_flip(concepts, ["the plot is not bad at all"])
        >>> words = [flip.features[index] for index in flip.removed]
    """
    if max_calls <= PROPOSALS:
        raise ValueError(f"max_calls must be at least {PROPOSALS + 1}, not {max_calls}.")
    fit = concepts.fitted
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    each = cases(
        fit, feed, Margin(over_any=True) if target is None and threshold is None else target, threshold
    )
    flips = Flips(find_flip(case, max_calls) for case in with_removal(each, removal))
    is_lone = (
        threshold is None and not concepts.facts.threshold and concepts.facts.task in ("score", "similarity")
    )
    if is_lone and all(not flip.flipped and 0 <= flip.output <= 1 for flip in flips):
        warnings.warn(
            "No decision flipped, and the output lies between 0 and 1. If it is a probability, pass threshold=0.5.",
            stacklevel=2,
        )
    return flips
