"""A diagnosis as a page shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..analysis.diagnosis import Diagnosis, Mistake
from .labels import Legend, shorten
from .pictures import Picture, fitted, picture_of

MAX_TEXT = 300


@dataclass(frozen=True, eq=False)
class ShownMistake:
    index: int
    text: str
    picture: Picture | None
    verdict: str

    @classmethod
    def of(cls, mistake: Mistake, legend: Legend) -> "ShownMistake":
        image = picture_of(mistake.example) if "picture" in (mistake.excerpt.kind or "") else None
        label, said = (shorten(legend.name(each), 40) for each in (mistake.label, mistake.prediction))
        text = mistake.excerpt.text or ", ".join(map("=".join, mistake.excerpt.fields))
        verdict = "" if mistake.label is None else f"{label}, taken for {said}"
        return cls(
            mistake.index, shorten(text, MAX_TEXT), None if image is None else Picture(fitted(image)), verdict
        )


def errors_context(found: Diagnosis, legend: Legend) -> dict[str, Any]:
    """What errors.html needs. A page that gets shared takes the result of ``redacted_diagnosis``."""

    def shown(mistakes: Sequence[Mistake]) -> list[ShownMistake]:
        return [ShownMistake.of(mistake, legend) for mistake in mistakes]

    rows = found.slices.to_dict("records")
    return {
        "diagnosis": found,
        "slices": list(zip(rows, map(shown, found.mistakes), strict=True)),
        "surest": shown(found.surest),
    }
