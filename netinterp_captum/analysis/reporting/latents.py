"""Latents as pages show them: ranked within their units, with prototypes cut to what the model was given."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...base.progress import tracked
from ...fitting.fit import Fit
from ...fitting.latents import Latent
from ...io.redaction import Redactor
from ...modalities import Images
from ...units.excerpts import Prototype

__all__ = ["Latent", "LatentSummary", "latents_by_unit", "leading_latents", "summarize"]

N_PROTOTYPES, N_LEADING = 3, 6
# In all the units together. Every listed latent has one prototype, even beyond these.
MAX_LEADING, MAX_LISTED = 300, 8192
MAX_PROTOTYPES, MAX_PICTURES = 7000, 3000


@dataclass(frozen=True, eq=False)
class LatentSummary:
    """A latent without its fit. ``prototypes`` is empty if the fit holds no examples."""

    index: int
    name: str
    prototypes: Sequence[Prototype] = ()
    caption: str = ""
    is_leading: bool = False


def redacted_prototype(fit: Fit, prototype: Prototype, redactor: Redactor) -> Prototype:
    """A latent's prototype after the same redaction as a unit's."""
    shape = fit.units.latent_examples.grids.get(prototype.index)
    if prototype.profile is not None or not shape:
        return redactor.prototype(prototype)
    # From a profile's shape, the redactor finds the position again in what is left of the example.
    return replace(redactor.prototype(replace(prototype, profile=np.zeros(shape))), profile=None)


def summarize(fit: Fit, index: int, redactor: Redactor, k: int = N_PROTOTYPES) -> LatentSummary:
    """The latent with up to ``k`` redacted prototypes."""
    held = [prototype for prototype in fit.latents.prototypes(index, k)[:k] if prototype.example is not None]
    return LatentSummary(
        index, fit.latents.name(index), [redacted_prototype(fit, best, redactor) for best in held]
    )


def leading_latents(fit: Fit) -> list[list[int]]:
    """Each unit's latents that fired on the fitted data, by the sum of their codes on their best examples.

    A unit that has one latent is that latent, so its list is empty. All are where the latents are just the neurons.
    """
    if not fit.units.has_directions:
        return [[] for _ in fit.units]
    hits = fit.units.latent_examples.hits
    strengths = np.bincount(hits["latent"], hits["code"], len(fit.latents))
    ranked = []
    for unit in fit.units:
        fired = unit.latents[strengths[unit.latents] > 0]
        order = np.argsort(-strengths[fired], kind="stable")
        ranked.append(fired[order].tolist() if len(unit.latents) > 1 else [])
    return ranked


def _largest_share(sizes: Sequence[int], budget: int) -> int:
    """The most items that each list may keep, if all the lists together may keep ``budget``."""
    limits = range(1, max(sizes, default=0) + 1)
    return bisect_right(limits, budget, key=lambda limit: np.minimum(sizes, limit).sum())


def latents_by_unit(
    fit: Fit, mentioned: Collection[int], redactor: Redactor, show_progress: bool | None = False
) -> list[list[LatentSummary]]:
    """Each unit's latents. Its first, and those ``mentioned`` elsewhere on the page, are shown in full.

    The others have fewer prototypes the more they are, and no caption, which would take the model.
    """
    ranked = leading_latents(fit)
    sizes = list(map(len, ranked))
    n_leading, n_listed = (
        min(N_LEADING, _largest_share(sizes, MAX_LEADING)),
        _largest_share(sizes, MAX_LISTED),
    )
    ranks = {latent: rank for latents in ranked for rank, latent in enumerate(latents)}
    listed = [latent for latent, rank in ranks.items() if rank < n_listed or latent in mentioned]
    leading = [latent for latent in listed if ranks[latent] < n_leading or latent in mentioned]
    captions = dict(zip(leading, fit.latents.captions(leading), strict=True))
    budget = MAX_PICTURES if isinstance(fit.modality, Images) else MAX_PROTOTYPES
    k = min(max(budget // max(1, len(listed)), 1), N_PROTOTYPES)

    def summary(latent: int) -> LatentSummary:
        if latent not in captions:
            return summarize(fit, latent, redactor, k)
        return replace(summarize(fit, latent, redactor), caption=captions[latent], is_leading=True)

    work = tracked(listed, "Collecting the latents' examples", show_progress, "latents")
    summaries = {latent: summary(latent) for latent in work}
    return [[summaries[latent] for latent in latents if latent in summaries] for latents in ranked]
