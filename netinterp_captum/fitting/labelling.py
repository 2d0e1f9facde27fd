"""A recording's labels in their typed form, which takes the examples to settle: are the lists tags?"""

import warnings
from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from ..base.labels import Labels
from ..base.processes import ALONE, Processes
from ..capture.recording import Recording
from ..modalities import Modality

N_TRIED = 200
MOSTLY = 0.8
AMOUNTS = ("regression", "score", "similarity")


def _per(recording: Recording, modality: Modality, index: int, count: int) -> str | None:
    """What the example has ``count`` of: ``"word"``, ``"position"`` or neither."""
    example = recording.feed.examples[index]
    if count == modality.count_words(example):
        return "word"
    tokens = modality.show(example, None, recording.grid).token_spans
    return "position" if count == (len(tokens) or recording.lengths.get(index)) else None


def typed_labels(recording: Recording, modality: Modality, processes: Processes = ALONE) -> Labels:
    """Of all the ranks' examples."""
    own, task = recording.labels, recording.reader.tap.model.facts.task
    labels = dict(ChainMap(*processes.exchange(own)))

    def size(label: Any) -> int:
        return len(label) if isinstance(label, tuple) else 1

    def are_tags() -> bool:
        if not any(processes.exchange(len(recording.grid) == 1)) and task != "tags":
            return False
        is_hot = all(isinstance(label, tuple) and set(label) <= {0, 1} for label in labels.values())
        if task in ("classes", "labels") and is_hot and len(set(map(size, labels.values()))) == 1:
            return False
        some = sorted(own)[:: 1 + len(labels) // N_TRIED]
        fitting = [_per(recording, modality, index, size(own[index])) is not None for index in some]
        fitting = [each for part in processes.exchange(fitting) for each in part]
        return sum(fitting) >= MOSTLY * len(fitting)

    return Labels.of(labels, are_tags, task in AMOUNTS)


def tag_at(recording: Recording, modality: Modality, index: int, position: int, tags: Any) -> Hashable:
    """Tagging data has a tag for each word or, where examples are tokens already, for each position."""
    per = _per(recording, modality, index, len(tags))
    if per is None:
        warnings.warn(
            "Some examples have more or fewer tags than words, so their tags are left out. Pass lists of words, "
            "with Text(tokenizer, split_into_words=True).",
            stacklevel=1,
        )
        return None
    place: int | None = position
    if per == "word":
        place = modality.show(recording.feed.examples[index], position, recording.grid).word_index
    return None if place is None or place >= len(tags) else tags[place]
