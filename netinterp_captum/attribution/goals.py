"""Targets that come with a decision, so that an explanation can be tested by flipping it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32
from ..capture.model import Model
from ..data.batch import Batch
from ..modalities import Modality, Text
from .targets import Readout, as_readout, output_tensor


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

    def positions(self, what: str) -> Tensor:
        """The output as ``(positions, classes)``."""
        logits = output_tensor(self.output)
        if logits.ndim != 3:
            raise ValueError(
                f"{what} needs an output (batch, positions, classes), but the model's has shape "
                f"{tuple(logits.shape)}. For a classifier, pass a class index."
            )
        return logits[0]

    def last_place(self) -> int:
        """Where a language model predicts the token after the text."""
        if not isinstance(self.modality, Text):
            return self.word_starts()[-1]
        return self.batch.inputs.get("decoder_input_ids", self.batch.inputs[self.batch.main]).shape[1] - 1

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
        return [words.index(word) for word in sorted(set(words) - {-1})]


def _within(index: int, size: int, name: str, things: str) -> int:
    if not -size <= index < size:
        raise ValueError(f"{name}={index} is out of range: there are {size} {things}, numbered from 0.")
    return index % size


def _choice(label: Any, readout: Readout, place: tuple[int, ...], chosen: int, intact: Intact) -> Goal:
    """The decision is whether ``chosen`` is the top class at that place of the output."""

    def wins(output: Any, batch: Batch) -> Tensor:
        logits = output_tensor(output).movedim(0, -2)[place]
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
        word = _within(self.word, len(starts), "word", "words")
        row = logits[starts[word]]
        tag = int(row.argmax()) if self.tag is None else _within(self.tag, len(row), "tag", "tags")
        return _choice(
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
            place = _within(self.position, len(ids) - has_start, "position", "tokens") + has_start - 1
            if place < 0:
                raise ValueError("Nothing comes before the token at position=0. Explain a later one.")
            token = int(ids[place + 1])
        if self.token is not None:
            token = _within(self._id(tokenizer), logits.shape[1], "token", "token ids")

        def log_probability(output: Any, batch: Batch) -> Tensor:
            row = output_tensor(output)[:, place]
            return at_least_float32(row).log_softmax(-1)[:, token]

        return _choice(intact.token_name(token), log_probability, (place,), token, intact)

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


def _tag_sequence(intact: Intact) -> Goal:
    starts = intact.word_starts()

    def decode(output: Any, batch: Batch) -> Tensor:
        return output_tensor(output)[:, starts].argmax(-1)

    def total(output: Any, batch: Batch, tags: Tensor) -> Tensor:
        return output_tensor(output)[:, starts].gather(2, tags[..., None]).sum((1, 2))

    return Structured(decode, total).settle(intact)


@dataclass(frozen=True)
class Margin:
    """The prediction's lead over the runner-up: of a class, of the next token, or summed over a tagger's words.

    A model with one output has no runner-up, and its margin is that output.
    """

    def settle(self, intact: Intact, model: Model) -> Goal:
        goal, logits = settle(None, intact, model), output_tensor(intact.output)
        if logits.ndim < 2 or logits.shape[-1] == 1:
            return replace(goal, label="the output")
        places = [0]
        if logits.ndim == 3:
            places = [intact.last_place()] if _generates(model) else intact.word_starts()
        leaders = logits.reshape(-1, logits.shape[-1])[places].topk(2).indices

        def margin(output: Any, batch: Batch) -> Tensor:
            rows = output_tensor(output).reshape(len(batch), -1, logits.shape[-1])[:, places]
            pair = at_least_float32(rows.take_along_dim(leaders[None], -1))
            return (pair[..., 0] - pair[..., 1]).sum(1)

        if logits.ndim == 2:
            label = " over ".join(class_name(model, index) for index in leaders[0].tolist())
        elif _generates(model):
            label = " over ".join(map(intact.token_name, leaders[0].tolist()))
        else:
            label = "each word's tag over its runner-up"
        return Goal(label, margin, goal.decide)


def class_name(model: Model, index: int) -> str:
    names = getattr(getattr(model.root, "config", None), "id2label", None) or {}
    return str(names.get(index, f"class {index}"))


def _generates(model: Model) -> bool:
    return getattr(model.root, "can_generate", bool)()


def _level(label: Any, readout: Readout, threshold: float, intact: Intact) -> Goal:
    def above(output: Any, batch: Batch) -> Tensor:
        return readout(output, batch) > threshold

    return Goal(label, readout, above, 1 if above(intact.output, intact.batch) else -1)


def settle(target: Any, intact: Intact, model: Model, threshold: float | None = None) -> Goal:
    """The goal for one example's target. A lone value flips when it crosses ``threshold``, or else 0."""
    if isinstance(target, Tag | Token | Structured):
        return target.settle(intact)
    if isinstance(target, Margin):
        return target.settle(intact, model)
    if callable(target):
        return _level(
            getattr(target, "__name__", "function"), as_readout(target, 1), threshold or 0.0, intact
        )
    logits = output_tensor(intact.output)
    if target is None and logits.ndim == 3:
        if isinstance(intact.output, Mapping) and "logits" not in intact.output:
            raise ValueError(
                f"The model returns {list(intact.output)} and no logits, so it has no prediction to explain. "
                "Load it with a head, or pass target=function(output, batch)."
            )
        return Token().settle(intact) if _generates(model) else _tag_sequence(intact)
    if target is None and logits.ndim == 2:
        target = int(logits.argmax())
    readout = as_readout(None if logits.ndim < 2 and target == 0 else target, 1)
    readout(intact.output, intact.batch)  # Refuses a target that does not fit the output.
    index = tuple(torch.as_tensor(0 if target is None else target).reshape(-1).tolist())
    label = index[0] if len(index) == 1 else index
    if threshold is not None or logits.ndim < 2 or logits.shape[-1] == 1:
        return _level(label, readout, threshold or 0.0, intact)
    return _choice(label, readout, index[:-1], index[-1], intact)


def one_each(target: Any, n_examples: int) -> list[Any]:
    """Each example's own target, from one for all or a list, array or tensor of them."""
    target = target.tolist() if hasattr(target, "tolist") else target
    if not isinstance(target, list):
        return [target] * n_examples
    if len(target) not in (1, n_examples):
        raise ValueError(f"Pass one target, or one for each of the {n_examples} examples, not {len(target)}.")
    return [tuple(each) if isinstance(each, list) else each for each in target] * (n_examples // len(target))
