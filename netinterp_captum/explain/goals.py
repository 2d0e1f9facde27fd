"""Targets that come with a decision, so that an explanation can be tested by flipping it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..modalities import Modality, Text
from ..model.outputs import log_if_probabilities, output_tensor
from .targets import Readout, as_readout


@dataclass(frozen=True, eq=False)
class Goal:
    """A target, settled for one example.

    Attributes:
        label: The class index, or a description.
        decide: The model's decision, one row an input. It has flipped once any part of it differs.
        direction: 1 if a high readout upholds the decision on the intact example, -1 if a low one does.
    """

    label: Any
    readout: Readout
    decide: Readout
    direction: int = 1


@dataclass(frozen=True, eq=False)
class Intact:
    """One example with nothing removed, and the model's output on it. ``real`` is false at any padding."""

    example: Any
    batch: Batch
    output: Any
    modality: Modality
    real: Tensor | None = None
    extra_positions: int | None = 0

    def positions(self, what: str) -> Tensor:
        """The output as ``(positions, classes)``."""
        logits = output_tensor(self.output)
        if logits.ndim != 3:
            raise ValueError(
                f"{what} needs an output (batch, positions, classes), but the model's has shape "
                f"{tuple(logits.shape)}. For a classifier, pass a class index."
            )
        return logits[0]

    def shift(self, length: int) -> int:
        """How many of an output's ``length`` positions stand before the first token."""
        count = self.batch.inputs.get("decoder_input_ids", self.batch.inputs[self.batch.main]).shape[1]
        if length - count not in (0, self.extra_positions):
            raise UnsuitableModel(
                f"The output has {length} positions for {count} tokens, so it is not known which belongs to which. "
                'Pass a tuple (position, class) as the target, or facts={"extra_positions": ...}.'
            )
        return length - count

    def last_place(self) -> int:
        """Where a language model predicts the token after the text."""
        if not isinstance(self.modality, Text):
            return self.word_starts()[-1]
        inputs, length = self.batch.inputs, len(self.positions("Token"))
        attended = inputs.get("decoder_attention_mask", inputs.get("attention_mask", torch.ones(1, 1)))[0]
        self.shift(length)
        return length - 1 - int(attended.flip(0).long().argmax())

    def predicted_places(self) -> list[int]:
        """Where a tagger predicts: at each word. A masked language model does at the mask tokens, if there are any."""
        if (
            isinstance(self.modality, Text)
            and self.positions("Tag").shape[1] >= self.modality.tokenizer.vocab_size
        ):
            ids = self.batch.inputs[self.batch.main][0].tolist()
            if masks := [
                place for place, token in enumerate(ids) if token == self.modality.tokenizer.mask_token_id
            ]:
                return [place + self.shift(len(self.positions("Tag"))) for place in masks]
        return self.word_starts()

    def token_name(self, token: int) -> str:
        return (
            f"token {self.modality.tokenizer.decode([token]) if isinstance(self.modality, Text) else token!r}"
        )

    def word_starts(self) -> list[int]:
        """Each word's first position. Outside :class:`Text`, every real position is a word."""
        if not isinstance(self.modality, Text):
            places = torch.arange(len(self.positions("Tag")))
            padded = self.real is not None and self.real.shape == places.shape
            return (places[self.real] if padded else places).tolist()
        words = self.modality.features(self.example).index.tolist()
        shift = self.shift(len(self.positions("Tag")))
        return [shift + words.index(word) for word in sorted(set(words) - {-1})]


def within(index: int, size: int, name: str, things: str) -> int:
    if not -size <= index < size:
        raise ValueError(f"{name}={index} is out of range: there are {size} {things}, numbered from 0.")
    return index % size


def choice(
    label: Any, readout: Readout, place: tuple[int, ...], chosen: int, intact: Intact, class_axis: int = -1
) -> Goal:
    """The decision is whether ``chosen`` is the top class at that place of the output."""

    def wins(output: Any, batch: Batch) -> Tensor:
        logits = output_tensor(output).movedim((0, class_axis), (-2, -1))[place]
        return logits.argmax(-1) == chosen % logits.shape[-1]

    return Goal(label, readout, wins, 1 if wins(intact.output, intact.batch) else -1)


@dataclass(frozen=True)
class Tag:
    """A tagger's logit for one word, at its first token. It flips when the tag gains or loses the top.

    Args:
        word: The word's place among the example's features, from 0.
        tag: The tag's index. The default is the predicted one.

    Example:
        >>> result = compare(tagger_concepts, ["this film was fine"], Tag(3))
    """

    word: int
    tag: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.word, str) or isinstance(self.tag, str):
            raise TypeError(f"Tag takes the word's place and the tag's index, as in Tag(3, 0), not {self}.")

    def settle(self, intact: Intact) -> Goal:
        logits, starts = intact.positions("Tag"), intact.word_starts()
        word = within(self.word, len(starts), "word", "words")
        row = logits[starts[word]]
        tag = int(row.argmax()) if self.tag is None else within(self.tag, len(row), "tag", "tags")
        return choice(
            f"tag {tag} of word {word}", as_readout((starts[word], tag), 1), (starts[word],), tag, intact
        )


@dataclass(frozen=True)
class Token:
    """The log-probability of a generated token. It flips when the token gains or loses the top.

    Args:
        token: Its id, or its text with any leading space. The default is the token that stands at
            ``position``, or else the likeliest one.
        position: Its place among the tokens of the text or, for an encoder-decoder model, of the pair's
            target. The default is the place after the end.

    Example:
        >>> result = compare(language_concepts, ["the film is"], Token(" good"))
    """

    token: int | str | None = None
    _: KW_ONLY
    position: int | None = None

    def settle(self, intact: Intact) -> Goal:
        logits, inputs = intact.positions("Token"), intact.batch.inputs
        tokenizer = intact.modality.tokenizer if isinstance(intact.modality, Text) else None
        ids = inputs.get("decoder_input_ids", inputs[intact.batch.main])[0]
        place = intact.last_place()
        token = int(logits[place].argmax())
        if self.position is not None:
            has_start = "decoder_input_ids" in inputs
            place = within(self.position, len(ids) - has_start, "position", "tokens") + has_start - 1
            if place < 0:
                raise ValueError("Nothing comes before the token at position=0. Explain a later one.")
            token = int(ids[place + 1])
            place += intact.shift(len(logits))
        if self.token is not None:
            token = within(self._id(tokenizer), logits.shape[1], "token", "token ids")

        def log_probability(output: Any, batch: Batch) -> Tensor:
            rows = at_least_float32(output_tensor(output)[:, place])
            return log_if_probabilities(rows, logits[place]).log_softmax(-1)[:, token]

        return choice(intact.token_name(token), log_probability, (place,), token, intact)

    def _id(self, tokenizer: Any) -> int:
        if not isinstance(self.token, str):
            return int(self.token or 0)
        if tokenizer is None:
            raise ValueError(f"Token({self.token!r}) needs the Text modality. Pass the token's id instead.")
        ids = tokenizer(self.token, add_special_tokens=False)["input_ids"]
        if len(ids) != 1:
            pieces = [tokenizer.decode([piece]) for piece in ids]
            raise ValueError(
                f"{self.token!r} is {len(ids)} tokens, {pieces}. Pass one, with any leading space."
            )
        return int(ids[0])


@dataclass(frozen=True)
class Structured:
    """The score of a predicted structure, such as a CRF's path. It flips when the structure changes.

    Args:
        decode: ``decode(output, batch)`` gives the predicted structure as a tensor, one row an input.
        score: ``score(output, batch, structure)`` gives one differentiable value a row. ``structure`` is
            what ``decode`` gave on the intact example, repeated for each row.

    Example:
        >>> path = Structured(lambda out, _: viterbi(out), lambda out, _, tags: log_likelihood(out, tags))
    """

    decode: Callable[[Any, Batch], Any]
    score: Callable[[Any, Batch, Tensor], Tensor]

    def settle(self, intact: Intact) -> Goal:
        def decide(output: Any, batch: Batch) -> Tensor:
            return torch.as_tensor(self.decode(output, batch))

        structure = decide(intact.output, intact.batch)

        def score(output: Any, batch: Batch) -> Tensor:
            return self.score(output, batch, structure[batch.origin])

        return Goal(f"structure {structure[0].tolist()}", as_readout(score, 1), decide)


def level(label: Any, readout: Readout, threshold: float, intact: Intact) -> Goal:
    def above(output: Any, batch: Batch) -> Tensor:
        return readout(output, batch) > threshold

    return Goal(label, readout, above, 1 if above(intact.output, intact.batch) else -1)


def one_each(target: Any, n_examples: int) -> list[Any]:
    """Each example's own target, from one for all or a list, array or tensor of them."""
    target = target.tolist() if hasattr(target, "tolist") else target
    if not isinstance(target, list):
        return [target] * n_examples
    if len(target) not in (1, n_examples):
        raise ValueError(f"Pass one target, or one for each of the {n_examples} examples, not {len(target)}.")
    return [tuple(each) if isinstance(each, list) else each for each in target] * (n_examples // len(target))
