"""What the erased model should give: the original's output, with each concept held at its mean in the data.

The mean stays, since a concept's absence is evidence to the model too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...base.sampling import subsample
from ...data.feed import Feed
from ...fitting.fit import Fit
from ...model.hook_point import Edit
from ...model.surgery import Affine
from ..presence import presence_threshold
from ..selection import Selection
from .kept import Kept
from .leace import Eraser
from .outputs import FixedOutputs, OutputSpace
from .pairs import MIN_PAIRS, Pairs, find_pairs
from .survey import take_survey

MAX_REGRESSED, MIN_GROUP = 2000, 8
CLEAR = 3.0  # standard errors
INDEPENDENT = 0.95  # The share of its variance that lies within the classes.
HOW_TO_PAIR = (
    f"Define it by {MIN_PAIRS} or more examples and by the same examples without the concept, "
    "in the same order"
)


@dataclass(frozen=True, eq=False)
class Targets:
    """Outputs, less each concept's slope times the ``excess`` of an example's amount of it over the mean."""

    outputs: FixedOutputs
    excess: pd.DataFrame
    slopes: dict[int, Tensor]

    def __call__(self, indices: np.ndarray) -> list[Tensor]:
        targets = self.outputs(indices)
        for concept, slope in self.slopes.items():
            amounts = self.excess[concept].loc[indices].tolist()
            targets = [target - amount * slope for target, amount in zip(targets, amounts, strict=True)]
        return targets


def _amounts(peaks: pd.Series) -> pd.Series:
    """How much of a concept each example holds. Where it is clearly there or not, the rest of its code is noise."""
    threshold = presence_threshold(peaks.to_numpy())
    return peaks if threshold is None else 1.0 * (peaks > threshold)


def _is_independent(amounts: pd.Series, classes: pd.DataFrame) -> bool:
    """Whether a concept is clearly there or not, and hardly goes with the class. It then holds no real evidence."""
    labelled = classes.any(axis=1)
    within = amounts[labelled].groupby(classes[labelled].idxmax(axis=1)).var(ddof=0)
    shares = classes[labelled].mean()
    return amounts.nunique() == 2 and (within * shares).sum() >= INDEPENDENT * amounts[labelled].var(ddof=0)


class Goal:
    """The concepts are of two kinds, which the attributes number as ``chosen`` does.

    A concept with pairs should move the output by nothing. Any other is ablated: its code at each position is held
    at its mean. The model may have copied it to other latents and positions, which labels can show: whatever it
    still adds to the output within a class is taken away too.

    Attributes:
        pairs: Those of each concept that has them.
        gaps: What each of those adds to the output on average, if the output has one place.
        ablated: The other concepts, whose ``directions`` are taken out of the rows.
        original: The original model's outputs on the data.
        kept: The user's examples whose outputs must stay, if there are any.
    """

    def __init__(
        self, fit: Fit, feed: Feed, chosen: Selection, classes: pd.DataFrame, keep: Feed | None
    ) -> None:
        self.fit, self.feed, self.chosen = fit, feed, chosen
        self.space = OutputSpace(fit.hook_point.model, feed)
        self.kept = None if keep is None else Kept.of(keep, self.space, fit.hook_point.model)
        self.pairs: dict[int, Pairs] = {}
        self._has_classes = self.space.has_one_place and classes.shape[1] > 1
        for concept, definition in enumerate(chosen.definitions):
            pairs = definition and find_pairs(fit, self.space, definition.trials, feed)
            if pairs:
                self.pairs[concept] = pairs
            elif definition and not self._has_classes:
                raise self._unpaired(concept)
        self.ablated = [concept for concept in range(len(chosen)) if concept not in self.pairs]
        self.original, self._classes = FixedOutputs(self.space, fit.hook_point.model, feed), classes
        self.survey = take_survey(fit, feed, chosen.dictionary, classes, self.original)
        amounts = self.survey.peaks.apply(_amounts)
        self._excess = amounts - amounts.loc[self.survey.training].mean()
        for concept in self.ablated:
            self._require_firing(concept)
            if chosen.definitions[concept] and not _is_independent(amounts[concept], classes):
                raise self._unpaired(concept)
        self.eraser, self.directions = Eraser(self.survey), self.survey.directions[self.ablated]
        if self.ablated:
            self.directions = self.eraser.lengthened(self.directions, self.ablated)
        self.gaps = {
            concept: pairs.mean_gap() for concept, pairs in self.pairs.items() if self.space.has_one_place
        }

    def name(self, concept: int) -> str:
        item = self.chosen.items[concept]
        if isinstance(item, int):
            return f"unit {item} {self.fit.units[item].name!r}"
        return f"latent {item.index} {item.name!r}"

    def _unpaired(self, concept: int) -> ValueError:
        return ValueError(
            f"The fit holds no pairs for {self.name(concept)}, so erasing it would also erase whatever else tells "
            f"its examples from its counterexamples, which can reverse a shortcut. {HOW_TO_PAIR}. For a classifier "
            "it may also do to pass data and labels= in which the concept is as common in one class as in another."
        )

    def _require_firing(self, concept: int) -> None:
        halves = self.survey.training, self.survey.held_out
        if not all((self._excess.loc[examples, concept] > 0).any() for examples in halves):
            raise ValueError(
                f"On this data {self.name(concept)} never fires, or too seldom to learn an edit on some examples "
                "and to check it on others. Pass data in which it comes and goes."
            )

    def _regress(self, targets: Targets) -> Iterator[tuple[int, Tensor, bool]]:
        """For each ablated concept: what it adds to the targets within a class, and whether that is beyond chance."""
        labelled = self._classes.index[self._classes.any(axis=1)]
        examples = subsample(np.intersect1d(self.survey.training, labelled), MAX_REGRESSED)
        if not len(examples):
            return
        outputs = torch.cat(targets(examples))
        values = (outputs - outputs.mean(1, keepdim=True) if self.space.has_logits else outputs).cpu().numpy()
        causes = np.c_[self._excess.loc[examples, self.ablated], self._classes.loc[examples]].astype(float)
        inverse = np.linalg.pinv(causes.T @ causes + 1e-9 * np.diag(np.square(causes).sum(0)), hermitian=True)
        slopes = inverse @ causes.T @ values
        noise = np.square(values - causes @ slopes).sum() / max(1, len(examples) - causes.shape[1])
        for concept, slope, variance in zip(self.ablated, slopes, noise * inverse.diagonal(), strict=False):
            yield concept, torch.from_numpy(slope).to(outputs), np.square(slope).sum() > CLEAR**2 * variance

    def ablate(self, rows: Tensor) -> Tensor:
        """The rows with the ablated concepts' codes held at their means."""
        excess = self.chosen.dictionary.codes(rows) - self.survey.mean_codes.to(rows.device)
        return (rows - excess[..., self.ablated] @ self.directions.to(excess)).to(rows.dtype)

    def _under(self, edit: Edit) -> Targets:
        return Targets(
            FixedOutputs(self.space, partial(self.fit.hook_point.run, edit=edit), self.feed), self._excess, {}
        )

    @cached_property
    def targets(self) -> Targets:
        """The outputs on the data without the ablated concepts."""
        if not self.ablated:
            return Targets(self.original, self._excess, {})
        targets = self._under(self.ablate)
        regressed = self._regress(targets) if self._has_classes else ()
        return replace(targets, slopes={concept: slope for concept, slope, is_clear in regressed if is_clear})

    def linear_targets(self, edit: Edit) -> Targets:
        """The same with an affine edit in place of the ablation. Weights can learn that, and often not the other."""
        targets, spread = self._under(edit), self.targets.slopes
        regressed = self._regress(targets) if spread else ()
        return replace(
            targets, slopes={concept: slope for concept, slope, _ in regressed if concept in spread}
        )

    def lost_gaps(self, output: Tensor, target: Tensor, concepts: Iterable[int]) -> Tensor:
        """What an ordinary example rightly loses, since it holds some of these concepts with pairs.

        Their codes may be wrong about that. An edit that ignores a concept is not: the output moves by its gap.
        """
        lost, distance = torch.zeros_like(target), self.space.distance
        for gap in (self.gaps[concept] for concept in concepts):
            if 2 * distance(output, target - lost - gap) < distance(output, target - lost):
                lost = lost + gap
        return lost

    @cached_property
    def is_strong(self) -> pd.Series:
        """For each example, whether an ablated concept is stronger in it than on average."""
        return (self._excess[self.ablated] > 0).any(axis=1)

    @cached_property
    def balance(self) -> pd.Series:
        """Weights of the examples under which strong and weak ones count alike, in each class.

        Where a concept goes with a class, only the few exceptions show whether it is gone or the class is.
        """
        keys = [self.is_strong]
        if self.targets.slopes:
            keys.append(self._classes.idxmax(axis=1))
        return 1 / (self.is_strong.groupby(keys).transform("size") + MIN_GROUP)


@dataclass(frozen=True, eq=False)
class Teacher:
    """What weights can learn of the goal: an affine edit in place of the ablation, if any, and its outputs.

    Attributes:
        is_reference: Whether the effect is measured against these outputs, in place of the goal's. A linear reading
            of a diffuse code is right only on average, and a few held-out examples could not tell that noise from
            an effect. What they can show is that the model has lost all that the reading takes away.
    """

    edit: Affine | None
    targets: Targets
    is_reference: bool = False
