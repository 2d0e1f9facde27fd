"""Units from matrix factorisations and clusterings of the rows: the usual alternatives to the graph."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import linalg
from scipy.sparse.linalg import ArpackError, eigsh
from sklearn.base import clone
from sklearn.decomposition import NMF, MiniBatchNMF
from torch import Tensor

from ..base.tensors import unit_length
from ..units.concept_units import ConceptUnits
from ..units.scores import Scorer
from .activations import Activations
from .arguments import require_count
from .custom import units_from_loadings

BETA_LOSSES = {"frobenius": 2, "kullback-leibler": 1, "itakura-saito": 0}
SKEW_ROWS = 16_384
MIN_LANCZOS_WIDTH, LANCZOS_SHARE = (
    512,
    1 / 32,
)  # Below that width, or above that share of it, LAPACK is quicker.


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32, order="C"))


def _leading_eigenvectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """``(count, width)``, largest first. A full reduction costs the cube of the width, and Lanczos's its square."""
    width = len(matrix)
    if width >= MIN_LANCZOS_WIDTH and count <= LANCZOS_SHARE * width:
        with suppress(ArpackError):  # As on a matrix of zeros.
            start = np.random.default_rng(0).standard_normal(width)
            return eigsh(matrix, count, which="LA", v0=start, tol=1e-9)[1].T[::-1]
    return linalg.eigh(matrix, subset_by_index=[width - count, width - 1], overwrite_a=True)[1].T[::-1]


def _positively_skewed(scorer: Scorer, activations: Activations) -> Scorer:
    """Turn each unit so that its long tail is the positive one, where prototypes are looked for."""
    scores = scorer(activations.sample(SKEW_ROWS)).cpu().double()
    sign = torch.where((scores - scores.mean(0)).pow(3).sum(0) < 0, -1.0, 1.0).cpu()
    return Scorer(scorer.weights * sign[:, None], scorer.bias * sign, scorer.unit_rows)


@dataclass(frozen=True)
class SVD:
    """Units as the leading singular directions of the centred activations, over all the rows.

    A unit's score is the row's coordinate along its direction. Its neurons are those that load more on it
    than on any other unit; there may be none. Codes are never negative, so they cover one side of each direction.

    Args:
        n_units: How many directions, at most the number of neurons.
        unit_rows: Scale each row to length 1 first, so that a few long rows do not claim every direction.
        graph: If false, a fit learns no graph. That saves its time, and leaves the units without neighbours.

    Example:
        >>> from netinterp_captum import find_units
        >>> rows = np.random.default_rng(0).normal(size=(200, 12))
        >>> find_units(rows, SVD(3)).transform(rows).shape
        (200, 3)
    """

    n_units: int
    unit_rows: bool = False
    _: KW_ONLY
    graph: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        require_count("n_units", self.n_units)

    def prepare(self, rows: Tensor) -> Tensor:
        return unit_length(rows) if self.unit_rows else rows

    def discover(self, activations: Activations) -> ConceptUnits:
        width = activations.moments.n_neurons
        if self.n_units > width:
            raise ValueError(f"A layer of {width} neurons has no {self.n_units} directions. Lower n_units.")
        directions = _leading_eigenvectors(activations.moments.covariance(), self.n_units)
        scorer = Scorer(_tensor(directions), _tensor(-directions @ activations.moments.mean), self.unit_rows)
        return units_from_loadings(activations, directions, _positively_skewed(scorer, activations))


@dataclass(frozen=True)
class Decomposition:
    """Units from a scikit-learn estimator: ``NMF``, ``FastICA``, ``PCA``, ``KMeans`` and their kin.

    A copy of the estimator is fitted on a sample of up to 65,536 rows, with ``random_state=0`` unless it has
    one. Scores are the estimator's own: non-negative codes for NMF (which sees negative activations as
    zeros), minus the distance from the centre for a clustering, and otherwise its ``transform``, which must
    be linear. A unit's neurons are those that load more on it than on any other unit; there may be none.
    The units' directions are the estimator's components, or its centres less the mean.

    Args:
        estimator: An unfitted estimator that will have ``components_`` or ``cluster_centers_``.
        unit_rows: Scale each row to length 1 first. With k-means this ranks rows by their cosine.
        graph: If false, a fit learns no graph. That saves its time, and leaves the units without neighbours.

    Example:
        >>> from sklearn.cluster import KMeans
        >>> from netinterp_captum import find_units
        >>> rows = np.random.default_rng(0).normal(size=(200, 12))
        >>> len(find_units(rows, Decomposition(KMeans(4), unit_rows=True)))
        4
    """

    estimator: Any
    unit_rows: bool = False
    _: KW_ONLY
    graph: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "get_params"):
            raise TypeError(
                f"Decomposition needs a scikit-learn estimator such as NMF(20), got {self.estimator!r}."
            )

    def prepare(self, rows: Tensor) -> Tensor:
        return unit_length(rows) if self.unit_rows else rows

    def discover(self, activations: Activations) -> ConceptUnits:
        estimator = clone(self.estimator)
        if estimator.get_params().get("random_state", 0) is None:
            estimator.set_params(random_state=0)
        rows = self.prepare(activations.sample()).cpu().numpy()
        if isinstance(estimator, NMF | MiniBatchNMF):
            loadings = estimator.fit(rows.clip(min=0, out=rows)).components_
            beta = BETA_LOSSES.get(estimator.beta_loss, estimator.beta_loss)
            penalty = rows.shape[1] * estimator.alpha_W
            loss = float(beta), penalty * estimator.l1_ratio, penalty * (1 - estimator.l1_ratio)
            scorer = Scorer(
                _tensor(loadings), torch.zeros(len(loadings)), self.unit_rows, "nonnegative", loss=loss
            )
        elif hasattr(estimator.fit(rows), "cluster_centers_"):
            centres = estimator.cluster_centers_
            loadings = centres - activations.moments.mean
            scorer = Scorer(_tensor(centres), torch.zeros(len(centres)), self.unit_rows, "distance")
        else:
            scorer = _positively_skewed(self._linear_scorer(estimator, rows[:256]), activations)
            loadings = estimator.mixing_.T if hasattr(estimator, "mixing_") else scorer.weights.numpy()
        return units_from_loadings(activations, loadings, scorer)

    def _linear_scorer(self, estimator: Any, rows: np.ndarray) -> Scorer:
        """Read the affine map off ``transform``, since estimators differ in how they centre and scale."""
        if hasattr(estimator, "transform"):
            width, step = rows.shape[1], float(np.abs(rows).max()) or 1.0
            bias = estimator.transform(np.zeros((1, width)))[0]
            axes = (step * np.eye(min(1024, width - start), width, start) for start in range(0, width, 1024))
            weights = np.concatenate([estimator.transform(block) - bias for block in axes]).T / step
            expected = estimator.transform(rows)
            if np.allclose(rows @ weights.T + bias, expected, atol=1e-2 * np.abs(expected).max()):
                return Scorer(_tensor(weights), _tensor(bias), self.unit_rows)
        raise TypeError(
            f"{type(estimator).__name__} has neither cluster centres nor a linear transform, so its scores "
            "cannot be differentiated or saved. Use NMF, FastICA, PCA or KMeans."
        )
