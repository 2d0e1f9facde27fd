"""The third stage: one pass of the model over the data, for all the layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

import numpy as np

from ..base.processes import Processes
from ..data.feed import Feed
from ..discovery.activations import Activations
from ..modalities import Modality
from ..model.reader import stream
from ..model.recording import Recording
from ..model.shortcut import Shortcut
from .checkpoint import Checkpoint, open_checkpoint
from .placement import Placement
from .settings import MEMORY_BUDGET, FitSettings


def collect(
    placements: Sequence[Placement],
    shortcuts: Sequence[Shortcut | None],
    feed: Feed,
    settings: FitSettings,
    processes: Processes,
) -> tuple[list[tuple[Recording, Activations]], Checkpoint | None]:
    """For each layer, this rank's rows as far as they fit in memory, and a summary of all the ranks' rows."""
    readers = [placement.reader for placement in placements]
    widths = [reader.hook_point.width for reader in readers]
    budget = settings.memory_budget
    if budget is None:  # Very wide layers keep fewer rows, to leave room for their moments within 4 GiB.
        room = 2.75 * 2**30 - 9 * sum(width**2 for width in widths)
        budget = min(MEMORY_BUDGET, max(MEMORY_BUDGET / 4, room))
    recordings = [
        Recording(reader, feed, budget * reader.hook_point.width / sum(widths)) for reader in readers
    ]
    summaries = [Activations(settings.discovery, processes, budget) for _ in readers]

    checkpoint, remaining = _checkpoint(placements, feed, settings, processes), feed.examples.indices
    if checkpoint is not None:
        remaining = np.setdiff1d(remaining, checkpoint.resume(summaries))
    batches = feed.batches(feed.by_content(remaining))
    with ExitStack() as hooks:
        for found in filter(None, shortcuts):
            hooks.enter_context(found.watching())
        for layers, labels in processes.paced(stream(readers, batches, recorded=True)):
            for rows, recording, summary, shortcut in zip(
                layers, recordings, summaries, shortcuts, strict=True
            ):
                recording.add(rows, labels)
                summary.add(rows)
                if shortcut is not None:
                    shortcut.keep(rows.examples, rows.grid, room=recording.budget)
            if checkpoint is not None:
                checkpoint.note(layers[0].examples, summaries)
    if checkpoint is not None:
        checkpoint.save(summaries)
    for summary in summaries:
        summary.merge_processes()
    return list(zip(recordings, summaries, strict=True)), checkpoint


def _checkpoint(
    placements: Sequence[Placement], feed: Feed, settings: FitSettings, processes: Processes
) -> Checkpoint | None:
    if settings.checkpoint is None:
        return None
    readers = [placement.reader for placement in placements]
    sites = [replace(reader.hook_point.layer.site, layer=reader.hook_point.layer.label) for reader in readers]
    weights = [placement.checksums for placement in placements]
    # Checkpoints hold a checksum of this tuple's repr, so it must not change.
    identity = sites, weights, settings.discovery, settings.pool, settings.mask is None
    modality = cast(Modality, feed.modality)
    return open_checkpoint(
        settings.checkpoint, settings.checkpoint_every, readers, feed, modality, identity, processes
    )
