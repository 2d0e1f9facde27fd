"""``minimal_flip``: the least that must go for the model to decide otherwise."""

from typing import Any

from ..concept_graph import LayerConceptGraph
from ..explain.case import cases
from ..explain.flips import PROPOSALS, Flip, Flips, find_flip
from ..explain.substitutes import Substitutes, with_removal
from ..explain.targets import per_example
from ..explain.tasks import Margin, require_known_threshold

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
    show_progress: bool | None = None,
) -> Flips:
    """Search each example for few words, regions or columns whose removal changes the model's decision.

    Every flip was seen on the model, and none of its features can be put back alone, unless the calls ran out.
    A smaller set may still exist.

    Args:
        target, removal, threshold: As in :func:`compare`.
        max_calls: The most rows to run forward through the model for one example.

    Returns:
        One result for each example, with ``features``, the indices ``removed``, ``flipped``, ``calls`` and the
        ``changed`` example.

    Example:
        >>> (flip,) = minimal_flip(concepts, ["the plot is not bad at all"])
        >>> words = [flip.features[index] for index in flip.removed]
    """
    if max_calls <= PROPOSALS:
        raise ValueError(f"max_calls must be at least {PROPOSALS + 1}, not {max_calls}.")
    fit = concepts.fitted
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    objective = Margin(over_any=True) if target is None and threshold is None else target
    examples = with_removal(cases(fit, feed, objective, threshold), removal)
    flips = Flips(find_flip(case, max_calls) for case in examples)
    if threshold is None and all(not flip.flipped and 0 <= flip.output <= 1 for flip in flips):
        require_known_threshold(fit.hook_point.model, feed.first(1), per_example(target, len(flips))[0])
    return flips
