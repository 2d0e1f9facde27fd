"""A search for few features whose removal changes the decision. The gradient proposes; the model decides."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..data.batch import Batch
from ..evaluation.faithfulness import deletion_order
from ..units.excerpts import Excerpt
from .case import Case
from .feature_maps import Stop, input_maps
from .games import Game
from .gradients import NoGradient
from .regions import region_places

PROPOSALS = 4
STRIDE = 0.2  # A step removes this share of what is gone already, so that long examples take few steps.
N_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Flip:
    """What :func:`minimal_flip` found for one example.

    Attributes:
        example: The example as it was given.
        features: The names of all its words, regions or columns.
        removed: The indices of those to remove, in the order found. Empty if nothing flipped.
        flipped: Whether the model's decision differs without them. The model was run to see.
        calls: Rows that ran forward through the model.
        changed: The example without them: a text with blanks in it, or else the model's main input.
        inputs: Exactly what the model then gets: call it with ``model(*inputs.args, **inputs.kwargs)``.
        target: What the search lowered, in words.
        output: Its value on the intact example.
        changed_output: Its value on the changed one.
    """

    example: Any
    features: list[str]
    removed: list[int]
    flipped: bool
    calls: int
    changed: Any
    inputs: Batch
    target: str
    output: float
    changed_output: float
    feature_index: np.ndarray
    excerpt: Excerpt = field(default_factory=Excerpt)

    @property
    def headline(self) -> str:
        if not self.flipped:
            return f"No removal was found that flips {self.target} ({self.output:+.3g}) in {self.calls} model calls."
        names = [repr(self.features[i]) for i in self.removed[:N_SHOWN]]
        if self.excerpt.box is not None:
            places = Counter(region_places(self.feature_index)[self.removed])
            names = [f"{place} ({count})" for place, count in places.most_common()]
        elif len(self.removed) > N_SHOWN:
            names.append("…")
        return (
            f"Removing {len(self.removed)} of {len(self.features)} features takes {self.target} from "
            f"{self.output:+.3g} to {self.changed_output:+.3g}: {', '.join(names)}"
        )

    def __repr__(self) -> str:
        is_shown = self.flipped and isinstance(self.changed, str | tuple | list)
        return f"{self.headline}\n  {self.changed!r}" if is_shown else self.headline


class Flips(list[Flip]):
    """A list with one :class:`Flip` for each example, which shows the first ten."""

    def __repr__(self) -> str:
        rest = [f"… and {len(self) - N_SHOWN} more"] if len(self) > N_SHOWN else []
        return "\n".join([*map(repr, self[:N_SHOWN]), *rest])


def _without(n_features: int, removals: list[list[int]]) -> np.ndarray:
    keep = np.ones((len(removals), n_features), bool)
    for row, removed in zip(keep, removals, strict=True):
        row[removed] = False
    return keep


def _feature_scores(case: Case, game: Game, removed: list[int], room: int) -> np.ndarray | None:
    """What each feature adds to the target, by the gradient or, where that says nothing, by omission."""
    keep = _without(case.n_features, [removed])
    if case.has_gradient():
        with suppress(NoGradient):
            start, end = case.ends()
            copy = case.variants(torch.from_numpy(keep))
            (scores,), unknown = input_maps(case, [Stop(copy, case.continuous.values(copy)[0], end - start)])
            if not unknown and np.isfinite(scores).all() and scores[keep[0]].any():
                return scores
    if keep.sum() > room:
        return None
    return -game.play(keep & ~np.eye(case.n_features, dtype=bool))[0]


def _grow(case: Case, game: Game, max_calls: int) -> list[int]:
    """Greedily, features whose removal flips the decision; none if the features or the calls run out first."""
    removed: list[int] = []
    while len(removed) < case.n_features:
        room = max_calls - case.meter.forward - 1 - PROPOSALS
        scores = _feature_scores(case, game, removed, room) if room >= 0 else None
        if scores is None:
            break
        order = deletion_order(scores, case.target.direction)
        order, sure = order[~np.isin(order, removed)].tolist(), int(STRIDE * len(removed))
        sure = min(sure, len(order) - 1)
        trials = [[*removed, *order[:sure], feature] for feature in order[sure : sure + PROPOSALS]]
        values, flipped = game.play(_without(case.n_features, trials))
        best = np.lexsort((case.target.direction * values, ~flipped))[0]
        removed = trials[best]
        if flipped[best]:
            return removed
    return []


def _prune(case: Case, game: Game, removed: list[int], max_calls: int) -> list[int]:
    """Put back each feature that the flip can do without, until there is none or the calls run out."""
    needed: set[int] = set()
    while len(removed) > 1:
        doubtful = [feature for feature in reversed(removed) if feature not in needed]
        doubtful = doubtful[: max(0, min(PROPOSALS, max_calls - case.meter.forward))]
        if not doubtful:
            break
        trials = [[feature for feature in removed if feature != back] for back in doubtful]
        values, flipped = game.play(_without(case.n_features, trials))
        if flipped.any():
            removed, needed = trials[np.lexsort((case.target.direction * values, ~flipped))[0]], set()
        else:
            needed.update(doubtful)
    return removed


def find_flip(case: Case, max_calls: int) -> Flip:
    game = case.feature_game()
    removed = _prune(case, game, _grow(case, game, max_calls), max_calls)
    keep = _without(case.n_features, [removed])
    inputs = case.variants(torch.from_numpy(keep))
    return Flip(
        example=case.example,
        features=list(case.features.names),
        removed=removed,
        flipped=bool(removed),
        calls=case.meter.forward,
        changed=case.fit.modality.changed(case.example, removed, inputs),
        inputs=inputs,
        target=case.target.description,
        output=case.output,
        changed_output=float(game.play(keep)[0][0]) if removed else case.output,
        feature_index=case.features.index.cpu().numpy(),
        excerpt=case.fit.modality.outline(case.example, case.features),
    )
