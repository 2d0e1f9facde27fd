"""Short names for units and latents, from their words or else from their labels."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from ..base.labels import as_text
from .excerpts import Excerpt
from .phrases import peak_terms, shared_words

NAME_LENGTH = 48
SLASH = " / "


def placeholder_name(index: int) -> str:
    """What a unit is called when no word or label names it."""
    return f"unit {index}"


def label_terms(labels: Sequence[Hashable], majority: Hashable) -> list[str]:
    """The prototypes' leading labels, with the ``majority`` label of the top examples."""
    common = Counter(labels).most_common(3)
    terms = [as_text(label) for label, count in common if 3 * count > common[0][1]]
    return terms if majority is None or as_text(majority) in terms else [*terms[:2], as_text(majority)]


def _choices(terms: Sequence[str]) -> list[list[str]]:
    """The first three terms, as far as they fit whole, and then the same with each later one in the last place."""
    first = list(dict.fromkeys(filter(None, terms[:3])))
    while len(first) > 1 and len(SLASH.join(first)) > NAME_LENGTH:
        first.pop()
    return [first, *([*first[:2], term] for term in terms if term and term not in first)]


def unique_names(candidates: Sequence[Sequence[str]]) -> list[str]:
    """From each unit's terms, best first. The same terms in another order are no new name."""
    uses: Counter[frozenset[str]] = Counter()
    names: dict[str, None] = {}
    for index, terms in enumerate(candidates):
        choices = _choices(terms)
        chosen = min(choices, key=lambda choice: frozenset(choice) in uses) or [placeholder_name(index)]
        while True:
            uses[frozenset(chosen)] += 1
            number = uses[frozenset(chosen)]
            name = SLASH.join(chosen) if number == 1 else f"{SLASH.join(chosen)} #{number}"
            if name not in names:
                break
        names[name] = None
    return list(names)


def latent_name(
    peaks: Sequence[Excerpt],
    documents: Callable[[], Sequence[Iterable[str]]],
    share_of: Callable[[str], float],
) -> str:
    """From the words at its peaks, or else from the words of its examples. It may be empty.

    ``share_of`` gives the share of ordinary examples that hold a word.
    """
    worded = [peak for peak in peaks if peak.word]
    if 2 * len(worded) > len(peaks):
        return SLASH.join(peak_terms(worded, share_of)[:3])
    words = SLASH.join(shared_words(documents(), share_of)[:3])
    return f"texts with {words}" if words and any(peak.token_spans for peak in peaks) else words


def caption(name: str, promoted: Sequence[str]) -> str:
    """A name beside the first tokens that its latent promotes. A token that is no word stands in quotes."""
    shown = dict.fromkeys(
        token.strip() if token.strip().isalnum() else repr(token.strip(" ")) for token in promoted
    )
    return f"{name} → {', '.join(list(shown)[:3])}" if shown else name
