"""From data to fits: the stages, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from ..base.processes import sharing_processes
from ..base.progress import stages
from ..modalities import Modality
from ..model.layer import Layer
from ..model.model import Model
from ..model.resumption import Resumer
from ..model.shortcut import find_shortcut
from .collection import collect
from .discovery import discover
from .fit import Fit
from .placement import place
from .preparation import prepare
from .promotion import with_promotions
from .prototypes import with_prototypes
from .settings import FitSettings


def fit_model(
    model: Model, layers: Sequence[Layer | None] | None, data: Any, labels: Any, settings: FitSettings
) -> list[Fit]:
    """One fit for each layer, from one pass over the data.

    A layer that is None is chosen. If ``layers`` itself is None, several are, as a circuit needs them.
    """
    with sharing_processes(settings.distributed, settings.timeout) as processes:
        if processes.rank and settings.show_progress is None:  # The ranks share a terminal.
            settings = replace(settings, show_progress=False)
        with stages("Examining the model", settings.show_progress):
            prepared = prepare(model, data, labels, settings, processes)
            placements = place(layers, prepared, settings, processes)
            shortcuts = [find_shortcut(placement.reader, prepared.trial_batch) for placement in placements]
        collected, checkpoint = collect(placements, shortcuts, prepared.feed, settings, processes)
        fits = []
        for placement, shortcut, (recording, activations) in zip(
            placements, shortcuts, collected, strict=True
        ):
            resumer = Resumer(
                placement.reader, recording, activations.n_rows / len(activations.examples), shortcut
            )
            units, recovery = discover(activations, recording, resumer)
            # The feed's modality remembers the examples' encodings.
            modality = cast(Modality, prepared.feed.modality).bind(placement.reader.hook_point.model)
            units = with_prototypes(units, recording, modality, activations)
            units = with_promotions(units, resumer, placement.modality, prepared.feed, processes)
            fit = Fit(
                reader=placement.reader,
                modality=placement.modality,
                discovery=settings.discovery,
                units=units,
                trial_batch=prepared.trial_batch.split(2)[0],
                checksums=placement.checksums,
                n_examples=len(activations.examples),
                n_rows=activations.n_rows,
                recovery=recovery,
                reason=placement.reason,
            )
            if processes.size == 1:  # One of several ranks holds too few of the rows for a refit.
                fit = replace(fit, recording=recording, activations=activations)
            fits.append(fit)
        if checkpoint is not None:
            checkpoint.path.unlink()
    for fit in fits:
        if fit.recovery is not None:
            fit.recovery.warn_if_little(fit.hook_point.layer.label, stacklevel=3)
    return fits
