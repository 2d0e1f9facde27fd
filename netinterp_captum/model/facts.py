"""What is known about a model, in one object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from torch import Tensor

from ..base.errors import require_choice
from .outputs import are_probabilities

TASKS = (
    *("classes", "labels", "score", "regression", "similarity", "tags", "spans", "dense", "detection"),
    *("next_token", "sequence_to_sequence", "embedding"),
)


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What a fit found out by asking and probing the model. ``LayerConceptGraph(facts={...})`` overrides any field.

    Attributes:
        task: What the output means, which settles the default target and when a decision flips. None if the
            output holds no tensor.
        threshold: The value above which a label is on, or a lone score counts as class 1: 0.5 for a probability.
        gives_probabilities: Whether rival classes' scores have been through a softmax, and so are no logits.
            None if the model could not be tried. Scores that add up to 1 then count as probabilities.
        padding_side: ``"right"`` if padding there changes nothing. Otherwise only texts of one length share a batch.
        blank_token: The id that stands for a removed word.
        max_length: The most tokens that the model takes.
        arguments: The model's argument, a name or a place, for each of the tokenizer's fields, as in
            ``{"input_ids": 0, "padding_mask": "pad"}``. None passes every field under its own name.
        takes_mapping: Whether the model takes all those fields as one mapping, as a ``SentenceTransformer`` does.
        output: Which item of a tuple or mapping of outputs is explained. None takes the logits, or else the first.
        extra_positions: How many positions, such as virtual prompt tokens, stand before a text's first token.
            None if the layer's positions are not the tokens.
        decoder_start: The id with which a decoder starts; ``"last"`` for its target's last token; ``"own"`` if
            the model makes the decoder's input from the source. None without a decoder.
        in_decoder: Whether the layer is in that decoder, so that its positions are the target's tokens.
        patch_grid: The rows and columns of the layer's patches on the first picture, and how many other tokens
            stand before and after them. None if the positions do not follow the picture.
        n_tables: In how many embedding tables the model looks the ids up.
        input_gradient: Whether the gradient at the input accounts for changes in the output.
        layer_gradient: Whether that at the layer does.
        squeezes: Whether the output for one example lacks its batch axis.
        lists_outputs: Whether the model returns a list with one item for each example, as detectors do.
        repeatable: Whether an example gives the same output alone and beside a copy of itself.
        class_names: A name for each output, for a model without a ``config.id2label``. Only the user gives these.
    """

    task: str | None = None
    threshold: float = 0.0
    gives_probabilities: bool | None = None
    padding_side: str | None = "right"
    blank_token: int | None = None
    max_length: int | None = None
    arguments: Mapping[str, int | str] | None = None
    takes_mapping: bool = False
    output: int | str | None = None
    extra_positions: int | None = 0
    decoder_start: int | str | None = None
    in_decoder: bool = False
    patch_grid: tuple[int, int, int, int] | None = None
    n_tables: int = 1
    input_gradient: bool = True
    layer_gradient: bool = True
    squeezes: bool = False
    lists_outputs: bool = False
    repeatable: bool = True
    class_names: Sequence[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_choice("task", self.task, (None, *TASKS))
        require_choice("padding_side", self.padding_side, ("right", "left", None))
        if isinstance(self.decoder_start, str):
            require_choice("decoder_start", self.decoder_start, ("last", "own"))
        for name in ("blank_token", "max_length", "extra_positions", "n_tables"):
            value = getattr(self, name)
            if not isinstance(value, int | None) or (value or 0) < 0:
                raise ValueError(f"{name} must be a whole number of 0 or more, not {value!r}.")
        if not isinstance(self.threshold, Real):
            raise ValueError(f"threshold must be a number, not {self.threshold!r}.")
        if self.arguments is not None and "input_ids" not in self.arguments:
            raise ValueError(
                'arguments maps fields to the model\'s arguments, as in {"input_ids": 0, "padding_mask": "pad"}, and '
                f"needs input_ids. Got {self.arguments}."
            )
        if self.patch_grid is not None and len(self.patch_grid) != 4:
            raise ValueError(
                f"patch_grid is (rows, columns, tokens before, tokens after), not {self.patch_grid}."
            )

    def logits(self, scores: Tensor) -> Tensor:
        """The model's scores of rival classes or tokens, as logits."""
        is_known = self.gives_probabilities is not None
        takes_logarithm = self.gives_probabilities if is_known else are_probabilities(scores)
        return scores.clamp(min=1e-30).log() if takes_logarithm else scores

    @property
    def predicts_amounts(self) -> bool:
        return self.task in ("regression", "score", "similarity")

    @property
    def has_one_prediction(self) -> bool:
        """Whether the output is about the whole example, and not about each of its positions."""
        return self.predicts_amounts or self.task in ("classes", "labels", "embedding")

    @property
    def generates_tokens(self) -> bool:
        """Whether the output scores the next token, as a language model's or a translator's does."""
        return self.task in ("next_token", "sequence_to_sequence")


def checked_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's ``facts=``, once its keys and values are known to be valid."""
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f'facts maps fields to values, as in facts={{"task": "labels"}}, not {overrides!r:.60}.'
        )
    checked = dict(overrides or {})
    for name in checked:
        require_choice("A key of facts", name, tuple(fact.name for fact in fields(ModelFacts)))
    if checked.get("class_names") is not None:
        checked["class_names"] = _as_names(checked["class_names"])
    ModelFacts(**checked)
    return checked


def _as_names(names: Any) -> list[str]:
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    if isinstance(names, str | Mapping | set) or not hasattr(names, "__len__"):
        raise TypeError(
            f"class_names is a list with a name for each output, in their order, not {names!r:.60}. A mapping "
            "must have the keys 0, 1, 2 and so on."
        )
    return list(map(str, names))
