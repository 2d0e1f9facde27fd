"""``erase``: its arguments, and its steps in order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ...concept_graph import LayerConceptGraph
from ...model.surgery import ModelCopy
from ..diagnosis.outcomes import typed_labels
from ..selection import Selection, UnitOrLatent
from .goal import Goal
from .report import announce, codes_left, cost_of, cost_to_kept, require_fixed
from .search import best_edit

MAX_NEURONS, MAX_CLASSES, MIN_EXAMPLES = 8192, 100, 8


def erase(
    concepts: LayerConceptGraph,
    units: UnitOrLatent | Iterable[UnitOrLatent],
    data: Any,
    *,
    labels: Any = None,
    keep: Any = None,
    class_names: Any = None,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> nn.Module:
    """Return a copy of the model on whose output these units or latents have no effect.

    Only the values of existing weights change, so ``state_dict`` and ``save_pretrained`` keep the fix. The edit is
    folded into a linear layer where that does the job, and is trained into the weights otherwise. It is checked on
    a quarter of the examples, which it is not made from.

    Args:
        units: Units' numbers, or latents. Define a unit by the same examples with and without its concept.
        data: Ordinary examples, on which all else is kept as it was. A few hundred are enough. The best are
            new to the model, since some of those lie near its decisions.
        labels: One for each example. They add the accuracy before and after. For a discovered concept they also
            show what the model has copied from it to other latents, which is then erased too.
        keep: Examples that resemble the concept's, and whose outputs must not change. If the pairs show that a job
            implies no gender, these would show that "father" still does. They are trained on and checked apart.
        class_names: As in :func:`diagnose`.

    Returns:
        The model. Its dictionary ``erasure`` says ``where`` the edit went. ``effect_before`` and ``effect_after``
        say how far the concept moves the output on the held-out examples: for a classifier, the margin of the
        classes that it raises over those that it lowers. ``most_left`` is the largest share of that effect that may be
        left. If ``scatter`` is not 0, those figures are about the examples' common shift, and each example still
        moves by so much, up or down. ``changed`` is the share of the predictions on ``data`` that differ, ``kl`` their
        mean divergence, and ``changed_in_keep`` that share on the held-out examples of ``keep``. ``left`` is not about
        the output: it is the share of the concept's code that is still in the layer, and may stay high while the model
        ignores it. ``folded`` is always true, and says that the architecture is the original's.

    Raises:
        ValueError: Unless the held-out examples show, with 95% confidence, that at most a quarter of the
            effect is left or reversed, and the outputs on ``data`` and ``keep`` are not harmed.

    Example:
        >>> network, rows = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(500, 4)
        >>> fixed = erase(LayerConceptGraph(network, "0").fit(rows), [0], rows)
        >>> abs(fixed.erasure["effect_after"]) < fixed.erasure["effect_before"] / 4
        True
    """
    fit = concepts.fitted
    chosen = Selection.of(fit.units, units).without_emptied_units()
    if not chosen:
        raise ValueError("There is no unit to erase. Pass their numbers, as in erase(concepts, [3], data).")
    if fit.hook_point.width > MAX_NEURONS:
        raise ValueError(
            f"Erasure takes at most {MAX_NEURONS:,} neurons, and this layer has {fit.hook_point.width:,}. "
            "Fit a narrower one."
        )
    feed = fit.feed(data, labels, batch_size, additional_forward_args, show_progress)
    if len(feed.examples) < MIN_EXAMPLES:
        raise ValueError(
            f"An erasure cannot be checked on {len(feed.examples)} examples. Pass a few hundred."
        )
    kept_feed = (
        None if keep is None else fit.feed(keep, None, batch_size, additional_forward_args, show_progress)
    )
    typed = typed_labels(fit, feed.labels())
    has_classes = typed.kind == "classes" and len(set(typed.values())) <= MAX_CLASSES
    numbers = pd.factorize(
        pd.Series([typed.get(index) if has_classes else None for index in feed.examples.indices])
    )[0]
    classes = pd.DataFrame(numbers[:, None] == np.arange(numbers.max() + 1), feed.examples.indices)
    with torch.inference_mode(False), torch.enable_grad():
        student = ModelCopy(fit.hook_point, feed.first(2).map(Tensor.detach))
        goal = Goal(fit, feed, chosen, classes, kept_feed)
        edit, check = best_edit(goal, student)
        require_fixed(goal, check)
        student.load(edit.weights)
    for name, weight in student.root.named_parameters():
        weight.requires_grad_(student.original_weights[name].requires_grad)
    erasure = {
        "units": chosen.labels,
        "where": edit.where,
        "folded": True,
        "n_examples": len(feed.examples),
        "n_held_out": check.worst.n_examples,
        "effect_before": check.worst.before,
        "effect_after": check.worst.after,
        "effect_left": abs(check.worst.left),
        "most_left": check.worst.most_left,
        "scatter": check.worst.scatter,
        "left": codes_left(goal, student, edit),
        **cost_of(goal, student, typed, class_names),
        **cost_to_kept(goal, student),
    }
    defined = [concept for concept, definition in enumerate(chosen.definitions) if definition]
    if defined:
        erasure["paired"] = len(defined) == len(goal.pairs)
    vars(student.root)["erasure"] = erasure
    announce(goal, check, erasure)
    return student.root
