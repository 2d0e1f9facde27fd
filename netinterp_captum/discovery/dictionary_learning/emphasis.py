"""The axes of a layer to which the output listens, where an error of the codes should cost more."""

from collections.abc import Sequence

import torch
from scipy import linalg
from torch import Tensor

from .settings import SETTINGS

ROWS_PER_EXAMPLE = 32


def strongest_rows(gradient: Tensor) -> Tensor:
    """The longest rows of one example's gradient, at a total length of 1."""
    rows = gradient.flatten(0, -2).float().nan_to_num(0, 0, 0).cpu()
    rows = rows[rows.norm(dim=1).argsort(descending=True, stable=True)[:ROWS_PER_EXAMPLE]]
    return rows / rows.norm().clamp(min=1e-30)


def _axes(gradients: Sequence[Tensor]) -> Tensor:
    """The leading right singular vectors, each times the root of its singular value."""
    rows = torch.cat(list(gradients))
    # Most rows may be zero or alike, as above a pooling. The default driver can fail on so many equal eigenvalues.
    leading = (max(0, len(rows) - SETTINGS.n_emphasis_axes), len(rows) - 1)
    vectors = linalg.eigh((rows @ rows.T).double().numpy(), subset_by_index=leading, driver="evx")[1]
    axes = torch.from_numpy(vectors).float().T @ rows
    return axes / axes.norm(dim=1, keepdim=True).clamp(min=1e-20).sqrt()


def find_emphasis(gradients: Sequence[Tensor], deviations: Tensor) -> Tensor:
    """``(axes, neurons)``, from several examples' :func:`strongest_rows` and a sample of centred rows.

    Where one half of the examples says little about the other, as with a thousand classes, the axes are an
    accident of the draw, and count for less.
    """
    if len(gradients) < 2:
        return deviations.new_zeros(0, deviations.shape[1])
    known, unseen = torch.nn.functional.normalize(_axes(gradients[::2])), torch.cat(list(gradients[1::2]))
    agreement = (unseen @ known.T).square().sum() / unseen.square().sum().clamp(min=1e-30)
    axes = _axes(gradients).to(deviations.device)
    along = (deviations @ axes.T).square().sum()
    if not along > 1e-9 * deviations.square().sum():
        return axes[:0]
    energy = SETTINGS.emphasis_energy * (agreement / SETTINGS.emphasis_agreement).clamp(max=1).to(axes.device)
    return axes * (energy * deviations.square().sum() / along).sqrt()
