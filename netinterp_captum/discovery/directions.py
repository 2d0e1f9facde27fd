"""From units' scores to directions that add up to the rows: dictionary learning that starts at the units."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..units.offsets import Offsets
from ..units.scores import Scorer
from ..units.sparse import SparseCodes, stressed_length
from .activations import Activations
from .emphasis import find_emphasis
from .kinds import find_offsets

SAMPLE_VALUES, STARTING_ROWS, BATCH_ROWS = 2**26, 8192, 2048
BLOCK_VALUES = 2**23
WARMING_ROUNDS, FORGETTING_ROUNDS, ROUNDS, TUNING_ROUNDS = 12, 16, 24, 4
ANCHOR = 0.1  # The pull of a direction's start, beside that of the rows in which it fires.
ACTIVE, ACTIVE_SHARE = 9.7, 0.45
MIN_PENALTY, FIRST_PENALTY, MAX_PENALTY = 0.01, 0.2, 0.7
SHORT_ROW = 0.05  # of the median length
FEW_UNITS, WORTH_MOVING = 32, 0.75


def _drawn(activations: Activations) -> tuple[Tensor, Tensor]:
    return activations.mixed_sample(SAMPLE_VALUES // activations.moments.n_neurons)


def _centre(rows: Tensor, offsets: Offsets) -> Tensor:
    """Subtract from each row its kind's mean, in place. Returns which rows are ordinary."""
    kinds = torch.cat([offsets.kinds(block) for block in rows.split(256)])
    for block, own in zip(rows.split(256), kinds.split(256), strict=True):
        block -= offsets.means[own]
    return kinds == 0


@dataclass(frozen=True, eq=False)
class Material:
    """Shuffled rows of every role, less their kind's mean, and a dictionary that lacks only directions."""

    deviations: Tensor
    ordinary: Tensor
    blank: SparseCodes

    @classmethod
    def of(cls, activations: Activations, emphasised: bool = True) -> "Material":
        rows, roles = _drawn(activations)
        offsets = find_offsets(rows, roles)
        ordinary = _centre(rows, offsets)
        emphasis = find_emphasis(activations.gradients if emphasised else (), rows[:BATCH_ROWS])
        lengths = stressed_length(rows[:BATCH_ROWS], emphasis)
        shortest = SHORT_ROW * float(lengths[lengths > 0].median()) if lengths.any() else 1.0
        return cls(rows, ordinary, SparseCodes(rows[:0].clone(), offsets, emphasis, FIRST_PENALTY, shortest))

    @classmethod
    def again(cls, activations: Activations, blank: SparseCodes) -> "Material":
        """The material that gave this ``blank``."""
        rows = _drawn(activations)[0]
        return cls(rows, _centre(rows, blank.offsets), blank)

    def batches(self) -> "itertools.cycle[tuple[Tensor, Tensor]]":
        count = max(1, len(self.deviations) // BATCH_ROWS)
        return itertools.cycle(
            zip(
                self.deviations.tensor_split(count),
                self.ordinary[:, None].float().tensor_split(count),
                strict=True,
            )
        )


def starting_directions(
    activations: Activations, scorer: Scorer, blank: SparseCodes, n_rivals: int
) -> Tensor:
    """For each unit, the mean direction of the rows that score highest on it."""
    rows = activations.sample(STARTING_ROWS).cpu()
    blocks = rows.split(
        max(1, BLOCK_VALUES // rows.shape[1])
    )  # Each step below makes a copy of what it is given.
    scores = torch.cat([scorer(block) for block in blocks])
    top = scores.topk(max(1, min(len(rows) // 4, 2 * len(rows) // n_rivals)), dim=0).indices
    for block in blocks:
        block -= blank.offsets.mean_of(block)
    lengths = torch.cat([stressed_length(block, blank.emphasis) for block in blocks])
    weights = 1 / lengths.clamp(min=blank.min_length)
    return normalize((torch.zeros(len(rows), scorer.n_units).scatter_(0, top, 1) * weights).T @ rows)


def _wanted(dictionary: SparseCodes) -> float:
    return min(ACTIVE, max(1.0, ACTIVE_SHARE * len(dictionary.directions)))


def _retuned(dictionary: SparseCodes, codes: Tensor, wanted: float) -> SparseCodes:
    """With a penalty nearer to the one at which ``wanted`` units are active in a row."""
    ratio = min(2.0, max(0.5, float((codes > 0).sum(1).float().mean()) / wanted))
    return replace(dictionary, penalty=min(MAX_PENALTY, max(MIN_PENALTY, dictionary.penalty * ratio)))


def _shift(dictionary: SparseCodes) -> Tensor:
    return dictionary.offsets.origins[0] - dictionary.offsets.means[0]


def _shifted(dictionary: SparseCodes, shift: Tensor) -> SparseCodes:
    origins = dictionary.offsets.means.clone()
    origins[0] += shift
    return replace(dictionary, offsets=replace(dictionary.offsets, origins=origins))


def _learn(material: Material, dictionary: SparseCodes, moves_offset: bool) -> SparseCodes:
    """Each round codes a batch, then solves for the directions. Every row counts as if it had length 1.

    Few units are active at first, so that each settles on rows of its own before they share the rest.
    """
    count, start = len(dictionary), dictionary.directions
    anchors = torch.cat([start[:count], torch.zeros_like(start[:1])]).double()
    products, targets = torch.zeros(count + 1, count + 1).double(), torch.zeros_like(anchors)
    for done, (batch, ordinary) in zip(range(ROUNDS), material.batches(), strict=False):
        deviations = batch - ordinary * _shift(dictionary) if moves_offset else batch
        codes = dictionary.code_deviations(deviations, smooth=True)
        lengths = stressed_length(deviations, dictionary.emphasis).clamp(min=dictionary.min_length)
        # The offset's shift is one more direction, whose code is the same in every ordinary row.
        scale = moves_offset * dictionary.min_length / SHORT_ROW
        causes = torch.cat([codes[:, :count], ordinary * scale], 1) / lengths
        effects = batch - codes[:, count:] @ start[count:] if dictionary.n_hidden else batch
        memory = 0.5 if done < FORGETTING_ROUNDS else 1.0
        products = memory * products + (causes.T @ causes).double()
        targets = memory * targets + ((causes / lengths).T @ effects).double()
        pull = 1e-3 + torch.cat([ANCHOR * products.diagonal()[:-1], torch.zeros(1)])
        solved = torch.linalg.solve(products + pull.diag(), targets + pull[:, None] * anchors).float()
        dictionary = replace(dictionary, directions=torch.cat([normalize(solved[:-1]), start[count:]]))
        if not dictionary.n_hidden:
            warmth = min(1.0, 0.2 + 0.8 * done / WARMING_ROUNDS)
            dictionary = _retuned(dictionary, codes, max(1.0, warmth * _wanted(dictionary)))
        if moves_offset:
            dictionary = _shifted(dictionary, scale * solved[-1])
    return dictionary


def _error(material: Material, dictionary: SparseCodes) -> float:
    batch, ordinary = next(material.batches())
    deviations = batch - ordinary * _shift(dictionary)
    left = deviations - dictionary.code_deviations(deviations) @ dictionary.directions
    return float(stressed_length(left, dictionary.emphasis).square().sum())


def learn_from(material: Material, start: Tensor) -> SparseCodes:
    """Codes are never negative, so a few units may cover the rows far better from their edge than their mean."""
    dictionary = replace(material.blank, directions=start)
    centred = _learn(material, dictionary, moves_offset=False)
    if len(start) >= FEW_UNITS:
        return centred
    moved = _learn(material, dictionary, moves_offset=True)
    return moved if _error(material, moved) < WORTH_MOVING * _error(material, centred) else centred


def learned_dictionary(activations: Activations, scorer: Scorer) -> SparseCodes:
    blank = Material.of(activations).blank  # Its rows are let go, to make room for the starting ones.
    start = starting_directions(activations, scorer, blank, scorer.n_units)
    return learn_from(Material.again(activations, blank), start)


@torch.autocast("cpu", enabled=False)  # Opening a unit does not go through Activations.units.
def inner_dictionary(activations: Activations, scorer: Scorer, outer: SparseCodes, unit: int) -> SparseCodes:
    """The scorer's units in the place of one unit of ``outer``, whose others stay on as hidden rivals."""
    others = torch.cat([outer.directions[:unit], outer.directions[unit + 1 :]])
    start = starting_directions(activations, scorer, outer, scorer.n_units + len(others))
    material = Material.of(activations)
    material.deviations.sub_(material.ordinary[:, None] * _shift(outer))
    dictionary = replace(outer, directions=torch.cat([start, others]), n_hidden=len(others))
    return _learn(material, dictionary, moves_offset=False)


def fixed_dictionary(activations: Activations, directions: Tensor, from_zero: bool = False) -> SparseCodes:
    """Codes on a decomposition's own directions, from the mean or from zero. Only the penalty is learned."""
    material = Material.of(activations, emphasised=False)
    dictionary = replace(material.blank, directions=normalize(directions, eps=1e-30), penalty=4 * MIN_PENALTY)
    if from_zero:
        dictionary = _shifted(dictionary, -dictionary.offsets.means[0])
    for _, (batch, ordinary) in zip(range(TUNING_ROUNDS), material.batches(), strict=False):
        codes = dictionary.code_deviations(batch - ordinary * _shift(dictionary))
        dictionary = _retuned(dictionary, codes, _wanted(dictionary))
    return dictionary
