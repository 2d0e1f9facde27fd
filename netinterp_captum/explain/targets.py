"""``Target``, the one number that an explanation is about, and the ways in which users name one.

A target that depends on the example, such as :class:`Tag`, has a method ``resolve(forward_pass)`` that gives a
:class:`Target`. Any object with that method serves.
"""

import difflib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.classes import class_index, class_name
from ..base.failures import UnsuitableModel
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..model.outputs import output_tensor
from .forward_pass import ForwardPass, attention_mask

# From the model's output and the batch that gave it, to a tensor with one row for each row of the batch.
ValueFunction = Callable[[Any, Batch], Tensor]


def by_threshold(output: Any, batch: Batch) -> Tensor:
    """The default ``decision``. Resolving a target puts the comparison with its threshold in this one's place."""
    raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Target:
    """A number that the model's output gives, the decision that goes with it, and their name.

    Args:
        description: What the value is, in words that can follow "Why".
        value: ``value(output, batch)`` gives one differentiable number for each row of the batch.
        decision: ``decision(output, batch)`` gives a tensor with a row for each row of the batch. The decision has
            flipped once any part of a row differs. A single boolean should be true where the value is high. By
            default it is whether the value exceeds 0 or, for a probability, 0.5.
        index: The class or other output that the target is about, if there is one.
        direction: It is found for each example: 1 if a high value upholds the decision, and -1 if a low one does.

    Example:
        >>> spread = Target("the spread of the logits", lambda output, batch: output.logits.std(1))
        >>> concepts.explain(["not bad at all"], spread)[0].title
        "Why the spread of the logits for 'not bad at all'?"
    """

    description: str
    value: ValueFunction
    decision: ValueFunction = by_threshold
    _: KW_ONLY
    index: int | tuple[int, ...] | None = None
    direction: int = 1

    @property
    def label(self) -> int | tuple[int, ...] | str:
        return self.description if self.index is None else self.index

    def resolve(self, forward_pass: ForwardPass) -> "Target":
        return self


def exceeds(value: ValueFunction, threshold: float) -> ValueFunction:
    """The decision whether the value is above the threshold."""
    return lambda output, batch: value(output, batch) > threshold


def wins(chosen: int, position: tuple[int, ...] = (), class_axis: int = -1) -> ValueFunction:
    """The decision whether ``chosen`` is the top class at that position of the output."""

    def decision(output: Any, batch: Batch) -> Tensor:
        logits = output_tensor(output).movedim((0, class_axis), (-2, -1))[position]
        return logits.argmax(-1) == chosen % logits.shape[-1]

    return decision


def one_value_a_row(function: ValueFunction, target: Any) -> ValueFunction:
    """The function, refusing any other shape of result. The error names the user's ``target``."""

    def value(output: Any, batch: Batch) -> Tensor:
        values = function(output, batch)
        if values.numel() != len(batch):
            raise UnsuitableModel(
                f"target={target!r} leaves values of shape {tuple(values.shape)} for {len(batch)} examples, where "
                "one for each example is needed. For a classifier pass a class index; for a sequence of outputs, a "
                "Tag, a Token or a tuple (position, class)."
            )
        return values.reshape(len(batch))

    return value


def output_at(target: Any, n_examples: int = 1) -> ValueFunction:
    """The output at one of Captum's targets: an int, a tuple, a tensor, or a list of ints or tuples."""
    try:
        indices = torch.as_tensor(target.tolist() if hasattr(target, "tolist") else target)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"target must be an output's index, such as 1, or a name, not {target!r}.") from error
    is_shared = isinstance(target, tuple) or indices.numel() == 1
    if (indices.numel() and indices.is_floating_point()) or not (is_shared or len(indices) == n_examples):
        raise ValueError(f"target must be one integer, or one for each of the {n_examples} examples.")
    indices = indices.long().reshape(1 if is_shared else n_examples, -1)

    def select(output: Any, batch: Batch) -> Tensor:
        values = output_tensor(output)
        if values.shape[:1] != (len(batch),):
            return values
        values = values[:, None] if values.ndim == 1 else values
        sizes = torch.tensor(values.shape[1 : 1 + indices.shape[1]], dtype=torch.long)
        if len(sizes) < indices.shape[1] or ((indices >= sizes) | (indices < -sizes)).any():
            raise ValueError(
                f"target={target!r} is outside the output, of shape {tuple(values.shape[1:])} for each example."
            )
        cells = indices.repeat(len(batch), 1) if is_shared else indices[batch.origin]
        attended = attention_mask(batch)
        if attended is not None and values.ndim > 2 and attended.shape == values.shape[:2] and len(sizes):
            # A negative position counts from the text's end, not from the padding's.
            n_padded = attended.flip(1).long().argmax(1).cpu()
            cells[:, 0] -= n_padded.where(cells[:, 0] < 0, 0)
        return values[(torch.arange(len(batch)), *cells.T)]

    return one_value_a_row(select, target)


def per_example(target: Any, n_examples: int) -> list[Any]:
    """Each example's target, from one for all, or from a list, an array or a tensor of them."""
    target = target.tolist() if hasattr(target, "tolist") else target
    if not isinstance(target, list):
        return [target] * n_examples
    if any(isinstance(item, float) for item in target):  # One vector, for an embedding model.
        return [tuple(target)] * n_examples
    target = [item.tolist() if hasattr(item, "tolist") else item for item in target]
    if len(target) not in (1, n_examples):
        raise ValueError(f"Pass one target, or one for each of the {n_examples} examples, not {len(target)}.")
    return [tuple(item) if isinstance(item, list) else item for item in target] * (n_examples // len(target))


def checked_index(index: int, size: int, argument: str, things: str) -> int:
    if not -size <= index < size:
        raise ValueError(f"{argument}={index} is out of range: there are {size} {things}, numbered from 0.")
    return int(index) % size


def following_ids(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text that follows another. Alone, SentencePiece would double its leading space."""
    before = "a" if text[:1].isspace() else ""
    start, both = tokenizer([before, before + text], add_special_tokens=False)["input_ids"]
    return list(both[len(start) :])


def token_id(tokenizer: Any, text: str) -> int:
    """The id of the one token that ``text`` is."""
    ids = following_ids(tokenizer, text)
    if len(ids) != 1:
        pieces = [tokenizer.decode([piece]) for piece in ids]
        raise ValueError(
            f"{text!r} is {len(ids)} tokens, {pieces}. Pass one, with any leading space, or "
            f"explain them all with Continuation({text!r})."
        )
    if ids[0] == tokenizer.unk_token_id and text != tokenizer.unk_token:
        near = difflib.get_close_matches(text.strip(), tokenizer.get_vocab())
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise ValueError(f"The vocabulary has no token {text!r}.{hint}")
    return int(ids[0])


def _token(token: int | str, forward_pass: ForwardPass, argument: str) -> int:
    if isinstance(token, str):
        if forward_pass.tokenizer is None:
            raise ValueError(f"The token {token!r} needs the Text modality. Pass the token's id instead.")
        token = token_id(forward_pass.tokenizer, token)
    return checked_index(token, forward_pass.logits.shape[-1], argument, "token ids")


def _class(name: int | str, forward_pass: ForwardPass, argument: str, things: str = "classes") -> int:
    index = class_index(forward_pass.model.class_labels, name) if isinstance(name, str) else name
    return checked_index(index, forward_pass.logits.shape[-1], argument, things)


def _logits_by_position(forward_pass: ForwardPass, kind: str) -> Tensor:
    if forward_pass.logits.ndim != 3:
        raise ValueError(
            f"{kind} needs an output (batch, positions, classes), but the model's has shape "
            f"{tuple(forward_pass.logits.shape)}. For a classifier, pass a class index."
        )
    return forward_pass.logits[0]


@dataclass(frozen=True)
class Versus:
    """The margin of one class or next token over another. It flips when the margin changes its sign.

    Args:
        first, second: Each is a class's name or index or, for a language model, a token's text or id.

    Example:
        >>> concepts.explain(["not bad at all"], Versus(1, 0))[0].target
        'class 1 over class 0'
    """

    first: int | str
    second: int | str

    def resolve(self, forward_pass: ForwardPass) -> Target:
        sides = {"first": self.first, "second": self.second}
        position: tuple[int, ...] = ()
        if forward_pass.predicts_tokens:
            position = (forward_pass.token_position(),)
            indices = [_token(side, forward_pass, argument) for argument, side in sides.items()]
            names = [forward_pass.token_name(index) for index in indices]
        elif forward_pass.logits.ndim == 2:
            indices = [_class(side, forward_pass, argument) for argument, side in sides.items()]
            names = [class_name(forward_pass.model.class_labels, index) for index in indices]
        else:
            raise ValueError(
                "Versus needs one row of class scores, or a language model, but the output has shape "
                f"{tuple(forward_pass.logits.shape)}. Pass a function(output, batch) that takes the difference."
            )
        if indices[0] == indices[1]:
            raise ValueError(f"Both sides of {self} are {names[0]}. Pass two that differ.")
        first, second = (output_at((*position, index)) for index in indices)

        def margin(output: Any, batch: Batch) -> Tensor:
            return at_least_float32(first(output, batch)) - second(output, batch)

        return Target(" over ".join(names), margin, exceeds(margin, 0))


@dataclass(frozen=True)
class Tag:
    """A tagger's logit for one word, at its first token. It flips when the tag gains or loses the top.

    Args:
        word: The word's place among the example's features, from 0.
        tag: The tag's index or name. The default is the predicted one.

    Example:
        >>> result = compare(tagger_concepts, ["this film was fine"], Tag(3))
    """

    word: int
    tag: int | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.word, str):
            raise TypeError(f"Tag takes the word's place and then the tag, as in Tag(3, 0), not {self}.")

    def resolve(self, forward_pass: ForwardPass) -> Target:
        logits, starts = _logits_by_position(forward_pass, "Tag"), forward_pass.word_starts()
        word = checked_index(self.word, len(starts), "word", "words")
        position = starts[word]
        tag = _class(
            int(logits[position].argmax()) if self.tag is None else self.tag, forward_pass, "tag", "tags"
        )
        name = self.tag if isinstance(self.tag, str) else tag
        return Target(f"tag {name} of word {word}", output_at((position, tag)), wins(tag, (position,)))


@dataclass(frozen=True)
class Token:
    """The log-probability of a generated token. It flips when the token gains or loses the top.

    Args:
        token: Its id, or its text with any leading space. The default is the token that stands at
            ``position``, or else the likeliest one.
        position: Its place among the tokens of the text or, for an encoder-decoder model, of the pair's
            target. The default is the place after the end or, for a masked language model, the mask.

    Example:
        >>> result = compare(language_concepts, ["the film is"], Token(" good"))
    """

    token: int | str | None = None
    _: KW_ONLY
    position: int | None = None

    def resolve(self, forward_pass: ForwardPass) -> Target:
        logits, facts = _logits_by_position(forward_pass, "Token"), forward_pass.model.facts
        if self.position is None:
            position = forward_pass.token_position()
            token = int(logits[position].argmax())
        else:
            ids = forward_pass.token_ids
            n_start_tokens = int("decoder_input_ids" in forward_pass.batch.inputs)
            place = n_start_tokens + checked_index(
                self.position, len(ids) - n_start_tokens, "position", "tokens"
            )
            if place == 0:
                raise ValueError("Nothing comes before the token at position=0. Explain a later one.")
            token, position = int(ids[place]), forward_pass.first_position() + place - 1
        if self.token is not None:
            token = _token(self.token, forward_pass, "token")

        def log_probability(output: Any, batch: Batch) -> Tensor:
            scores = at_least_float32(output_tensor(output)[:, position])
            return facts.logits(scores).log_softmax(-1)[:, token]

        return Target(forward_pass.token_name(token), log_probability, wins(token, (position,)))


@dataclass(frozen=True)
class Structured:
    """The score of a predicted structure, such as a CRF's path. It flips when the structure changes.

    Args:
        decode: ``decode(output, batch)`` gives the predicted structure as a tensor, with a row for each input.
        score: ``score(output, batch, structure)`` gives one differentiable value for each row. ``structure`` is
            what ``decode`` gave on the intact example, repeated for each row.

    Example:
        >>> path = Structured(lambda out, _: viterbi(out), lambda out, _, tags: log_likelihood(out, tags))
    """

    decode: Callable[[Any, Batch], Any]
    score: Callable[[Any, Batch, Tensor], Tensor]

    def resolve(self, forward_pass: ForwardPass) -> Target:
        structure = torch.as_tensor(self.decode(forward_pass.output, forward_pass.batch))

        def score(output: Any, batch: Batch) -> Tensor:
            return self.score(output, batch, structure[batch.origin])

        def is_unchanged(output: Any, batch: Batch) -> Tensor:
            return torch.as_tensor(self.decode(output, batch)) == structure[batch.origin]

        return Target(f"structure {structure[0].tolist()}", one_value_a_row(score, self), is_unchanged)
