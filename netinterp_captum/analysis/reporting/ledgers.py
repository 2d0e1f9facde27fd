"""Ledgers as drawings take them."""

from collections.abc import Sequence
from dataclasses import replace

from ...explain.continuation import Continuation
from ...explain.generation import ExplainedContinuation
from ...explain.illustrations import MAX_CONCEPTS, Illustration, leading
from ...explain.ledgers import Ledger
from ...explain.pairs import PairLedger
from ...fitting.fit import Fit
from ...io.redaction import Redactor
from .latents import redacted_prototype

__all__ = [
    "MAX_CONCEPTS",
    "Continuation",
    "ExplainedContinuation",
    "Illustration",
    "Ledger",
    "PairLedger",
    "leading",
    "redacted_ledgers",
]


def redacted_ledgers(ledgers: Sequence[Ledger], fit: Fit, redactor: Redactor) -> list[Ledger]:
    """With their prototypes cut to what the model was given, as a report shows all others."""
    return [
        replace(
            ledger,
            illustrations=ledger.illustrations.map_prototypes(
                lambda best: redacted_prototype(fit, best, redactor)
            ),
        )
        for ledger in ledgers
    ]
