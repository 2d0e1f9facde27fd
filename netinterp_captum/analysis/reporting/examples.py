"""The examples that a report explains: the user's, or else a few that it chooses."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...base.failures import Attempt
from ...concept_graph import LayerConceptGraph
from ...explain.continuation import Continuation
from ...explain.generation import ExplainedContinuation
from ...explain.ledgers import Ledger
from ...explain.pairs import PairLedger
from ...fitting.fit import Fit
from ...modalities import Text
from ...units.excerpts import Prototype
from ..comparison import ExampleComparison, compare
from ..diagnosis import Diagnosis

N_CHOSEN, MAX_EXAMPLES = 2, 10
N_TOKENS = 6  # Of a continuation that nobody specified. Each has a ledger.
GOOD_LENGTH, MAX_PROMPT_LENGTH = 50, 120  # in characters
TYPICAL, MISTAKE = (
    "This is one of a leading unit's top examples.",
    "This is the model's most confident error.",
)
PAIR = "These are two of the largest unit's top examples."


@dataclass(frozen=True, eq=False)
class Explained:
    """What a report shows of single examples.

    Attributes:
        notes: For each ledger, why its example was chosen. It is empty for the user's own.
        comparisons: They stand in for the ledgers if no gradient reaches the layer.
    """

    ledgers: Sequence[Ledger] = ()
    notes: Sequence[str] = ()
    continuations: Sequence[ExplainedContinuation] = ()
    comparisons: Sequence[ExampleComparison] = ()

    @property
    def traceable(self) -> list[Any]:
        """Those that a circuit can follow, which a pair of an embedding model's texts is not."""
        ledgers = [ledger for ledger in self.ledgers if not isinstance(ledger, PairLedger)]
        results: list[Any] = [*ledgers, *self.continuations, *self.comparisons]
        return [result.example for result in results]


def _writes_text(fit: Fit) -> bool:
    return isinstance(fit.modality, Text) and fit.hook_point.model.facts.generates_tokens


def has_no_classes(fit: Fit) -> bool:
    """Whether it is a language or an embedding model, whose examples can be explained though it has no effects."""
    return _writes_text(fit) or fit.hook_point.model.facts.task == "embedding"


def typical_prototypes(fit: Fit, leaders: Sequence[int]) -> list[Prototype]:
    """A short prototype of each of these units, while they last."""
    chosen: dict[int, Prototype] = {}
    for unit in leaders:
        held = [prototype for prototype in fit.units[unit].prototypes[:5] if prototype.example is not None]
        if held and len(chosen) < N_CHOSEN:
            best = min(held, key=lambda p: (p.index in chosen, abs(len(p.excerpt.text) - GOOD_LENGTH)))
            chosen[best.index] = best
    return list(chosen.values())


def _oddness(prompt: str) -> float:
    """Markup, numbers and signs make a poor first example, as does a very short or long text."""
    n_signs = sum(not (character.isalpha() or character == " ") for character in prompt)
    return n_signs + abs(len(prompt) - GOOD_LENGTH) / 10


def _prompt(fit: Fit, leaders: Sequence[int]) -> list[Any]:
    """One prompt. A causal model's is a prototype up to its peak, so that its unit bears on the next token."""
    starts = [
        best.excerpt.text[: best.excerpt.span[1]][-MAX_PROMPT_LENGTH:]
        for unit in fit.units
        for best in unit.prototypes
        if isinstance(best.example, str) and best.excerpt.span is not None
    ]
    if starts and fit.hook_point.model.facts.task == "next_token":
        return [min(starts, key=_oddness)]
    return [prototype.example for prototype in typical_prototypes(fit, leaders)[:1]]


def _pair(fit: Fit, leaders: Sequence[int]) -> list[tuple[str, str]]:
    """Two short texts that have a unit in common, if there are any."""
    texts = [best.example for unit in leaders[:1] for best in fit.units[unit].prototypes]
    texts = sorted({text for text in texts if isinstance(text, str)}, key=lambda text: (len(text), text))
    return [(texts[0], texts[1])] if len(texts) > 1 else []


def _short_continuation(fit: Fit, prompts: Sequence[Any]) -> Continuation:
    """A prompt that fills the model's context leaves room for only one token."""
    facts, n_tokens = fit.hook_point.model.facts, N_TOKENS
    if facts.max_length and facts.task == "next_token":
        batches = (fit.feed([prompt]).first() for prompt in prompts)
        n_tokens = facts.max_length + 1 - max(batch.inputs[batch.main].shape[1] for batch in batches)
    return Continuation(max_new_tokens=max(1, min(N_TOKENS, n_tokens)))


def explain_examples(concepts: LayerConceptGraph, examples: Any, target: Any, **options: Any) -> Explained:
    """Without a target, a model that writes text is explained by what it writes."""
    fit = concepts.fitted
    examples = list(fit.feed(examples).examples)
    if len(examples) > MAX_EXAMPLES:
        raise ValueError(
            f"A report explains at most {MAX_EXAMPLES} examples, not {len(examples)}. Pass fewer."
        )
    if target is None and _writes_text(fit):
        target = _short_continuation(fit, examples)
    if isinstance(target, Continuation):
        continuations = concepts.explain(examples, target, **options)
        for continuation in continuations:
            # They are computed when they are first read, and a page runs no model.
            list(continuation.ledgers)
        return Explained(continuations=continuations)
    if not concepts.facts.layer_gradient:
        return Explained(comparisons=compare(concepts, examples, target, methods="concepts", **options))
    return Explained(concepts.explain(examples, target, **options), [""] * len(examples))


def explain_chosen(
    concepts: LayerConceptGraph,
    redacted: Fit,
    leaders: Sequence[int],
    diagnosis: Diagnosis | None,
    target: Any,
    **options: Any,
) -> Explained:
    """For a prototype and the surest error, a prompt or a pair. Nobody asked for these, so they may fail in silence.

    A ledger shows its example whole, so the examples come from the ``redacted`` fit and a redacted ``diagnosis``.
    """
    with warnings.catch_warnings(), Attempt():
        warnings.simplefilter("ignore")  # The page shows the same doubts beside each result.
        if target is None and _writes_text(redacted):
            prompts = _prompt(redacted, leaders)
            return explain_examples(concepts, prompts, None, **options) if prompts else Explained()
        chosen = [(best.example, target, TYPICAL) for best in typical_prototypes(redacted, leaders)]
        if target is None and concepts.facts.task == "embedding" and isinstance(redacted.modality, Text):
            chosen = [(pair, None, PAIR) for pair in _pair(redacted, leaders)]
        for mistake in diagnosis.surest[:1] if diagnosis is not None and target is None else ():
            if mistake.target is not None and mistake.example is not None:
                chosen[1:] = [(mistake.example, mistake.target, MISTAKE)]
        if chosen and concepts.facts.layer_gradient:
            examples, targets, notes = map(list, zip(*chosen, strict=True))
            return Explained(concepts.explain(examples, targets, **options), notes)
    return Explained()


def ledgers_for(
    concepts: LayerConceptGraph, results: Sequence[ExampleComparison], target: Any, **options: Any
) -> list[Ledger]:
    """For the first of the compared examples. ``target`` stands in where a result could not keep its own."""
    results = results[:MAX_EXAMPLES]
    if not results or not concepts.facts.layer_gradient:
        return []
    targets = [
        target if result.given_target is None and not isinstance(result.target, int) else result.given_target
        for result in results
    ]
    with warnings.catch_warnings(), Attempt():
        warnings.simplefilter("ignore")
        return concepts.explain([result.example for result in results], targets, **options)
    return []
