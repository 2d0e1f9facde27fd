"""Leading from an example's index and a position back to the user's example, its excerpt and its label."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, cached_property
from typing import Any

from ..base.labels import Labels, as_parts
from ..base.processes import ALONE, Processes
from ..base.sampling import subsample
from ..data.columns import detached
from ..modalities.base import Modality
from ..modalities.excerpt_kinds import with_kind
from ..model.recording import Recording
from ..units.excerpts import Excerpt, Prototype

N_ORDINARY = 1000  # The examples from which a modality learns which words are usual.
N_TRIED, MOSTLY = 200, 0.8  # Lists are tags if this share of so many have one item for each word or position.


def _miscounted(index: int, count: int) -> ValueError:
    return ValueError(
        f"Example {index} has {count} tags, which is neither one for each word nor one for each position. Pass lists "
        "of words, with Text(tokenizer, split_into_words=True), or None in place of that example's tags."
    )


class ExampleCatalog:
    """Looks up a recording's examples through their modality. ``labels`` are those of all the ranks."""

    def __init__(self, recording: Recording, modality: Modality, processes: Processes = ALONE) -> None:
        self.recording, self.modality, self.examples = recording, modality, recording.feed.examples
        self._grid, self._facts = recording.grid, recording.reader.hook_point.model.facts
        self.example = cache(lambda index: detached(self.examples[index]))
        labels = processes.union(recording.labels)
        self.labels = Labels.of(
            labels, lambda: self._are_tags(labels, processes), self._facts.predicts_amounts
        )

    def holds(self, example: int) -> bool:
        indices = self.examples.indices
        return bool(len(indices)) and indices[indices.searchsorted(example) % len(indices)] == example

    def _show(self, example: Any, position: int) -> Excerpt:
        try:
            return self.modality.show(example, position if self._grid else None, self._grid)
        except IndexError as error:
            raise ValueError(
                f"{type(self.modality).__name__}.show has no position {position} in the example {example!r:.60}. If "
                "encode pads, give the modality a mask(batch, grid) that is false on the padding."
            ) from error

    def prototype(self, score: float, example: int, position: int) -> Prototype:
        item = self.example(example)
        excerpt = with_kind(self._show(item, position), item, len(self._grid) == 1)
        return Prototype(example, score, item, position, self.label(example, position), excerpt)

    def place(self, example: int, position: int) -> Excerpt:
        return self._show(self.examples[example], position)

    def word_at(self, example: int, position: int) -> str | None:
        word = self.place(example, position).word
        return word and word.lower()

    @cached_property
    def _word_reader(self) -> Callable[[Any], Iterable[str]] | None:
        return self.modality.word_reader(iter(self.recording.feed.sample(N_ORDINARY).examples))

    def words(self, example: int) -> Iterable[str]:
        return () if self._word_reader is None else self._word_reader(self.examples[example])

    def fingerprint(self, example: int) -> frozenset[Any]:
        return self.modality.fingerprint(self.examples[example])

    def label(self, example: int, position: int) -> Hashable:
        """The example's label or, in tagging data, its tag at the position."""
        label: Any = self.labels.get(example)
        if label is None or self.labels.kind != "tags" or len(self._grid) != 1:
            return label
        tagged = self._what_is_tagged(example, len(label))
        if tagged is None:
            raise _miscounted(example, len(label))
        place = self.place(example, position).word_index if tagged == "word" else position
        return None if place is None or place >= len(label) else label[place]

    def _what_is_tagged(self, index: int, n_tags: int) -> str | None:
        """What the example has ``n_tags`` of: ``"word"``, ``"position"`` or neither."""
        example = self.examples[index]
        if n_tags == self.modality.count_words(example):
            return "word"
        tokens = self.modality.show(example, None, self._grid).token_spans
        return "position" if n_tags == (len(tokens) or self.recording.lengths.get(index)) else None

    def _are_tags(self, labels: Mapping[int, Any], processes: Processes) -> bool:
        """Whether labels that are lists have an item for each word or position, and are not several labels."""
        if not any(processes.exchange(len(self._grid) == 1)) and self._facts.task != "tags":
            return False
        sizes = {index: len(as_parts(label)) for index, label in labels.items()}
        is_ragged = len(set(sizes.values())) > 1
        are_flags = all(isinstance(label, tuple) and set(label) <= {0, 1} for label in labels.values())
        if self._facts.task in ("classes", "labels") and are_flags and not is_ragged:
            return False
        tried = subsample(list(labels), N_TRIED).tolist()
        tagged = processes.union({i: self._what_is_tagged(i, sizes[i]) for i in tried if self.holds(i)})
        miscounted = [index for index in tried if tagged[index] is None]
        mostly_fit = len(miscounted) <= (1 - MOSTLY) * len(tried)
        if miscounted and (mostly_fit or (self._facts.task == "tags" and is_ragged)):
            raise _miscounted(miscounted[0], sizes[miscounted[0]])
        return mostly_fit
