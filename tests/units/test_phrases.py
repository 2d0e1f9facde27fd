import re
from dataclasses import replace

import pytest

from netinterp_captum.units.excerpts import Excerpt
from netinterp_captum.units.naming import caption
from netinterp_captum.units.phrases import peak_terms

NOUNS = ["tour", "war", "place", "boat", "house", "lake"]


def peak(marked):
    """The peak is in brackets, and a bar ends its first token."""
    text = marked.translate(dict.fromkeys(map(ord, "[|]")))
    start, word = marked.index("["), marked[marked.index("[") + 1 : marked.index("]")]
    end = start + len(word.replace("|", ""))
    cuts = sorted({start + len(word.split("|")[0]), *(match.end() for match in re.finditer(r"\S+", text))})
    spans = tuple(zip([0, *cuts], cuts, strict=False))
    return Excerpt(text, text[start:end], (start, end), token_spans=spans)


@pytest.mark.parametrize(
    ("peaks", "terms"),
    [
        ([f"a {noun} [.]" for noun in NOUNS], ["full stop"]),
        ([f"a dull {noun} [.]" for noun in NOUNS], ["full stop in texts with dull"]),
        ([f"{noun} [for] {noun}" for noun in NOUNS], ["for"]),
        ([f"{noun} , [and] {noun}" for noun in NOUNS], ["“, and”"]),
        ([f"{noun} ' [ll] {noun}" for noun in NOUNS], ["'ll"]),
        (["[!!!]", "[?]", "[...]"], ["exclamation mark", "question mark", "ellipsis"]),
        (["[su|icide]", "[su|mp]", "[su|faat]", "[such]"], ["words that start with su"]),
        ([f"{noun} [car]" for noun in NOUNS] + ["[car|acas]", "[cars]"], ["car", "cars"]),
        ([f"which {noun} ‖ this [{noun.title()}]" for noun in NOUNS], ["a word that both texts have"]),
        ([f"one {noun} ‖ [a] {noun}s" for noun in NOUNS], ["a"]),
        ([f"{noun} car ‖ {noun} [car]" for noun in NOUNS], ["car"]),
        ([f"which one ‖ [{noun}] {noun}" for noun in NOUNS[:3]], NOUNS[:3]),
    ],
)
def test_a_name_has_no_bare_mark_and_no_accidental_neighbour(peaks, terms):
    assert peak_terms(list(map(peak, peaks)), lambda word: 0.01) == terms


def test_a_caption_shows_tokens_that_are_no_words_in_quotes():
    assert caption("tea", [" cup", ",", "cup", "\n", " pot"]) == "tea → cup, ',', '\\n'"
    assert caption("tea", []) == "tea"


def test_a_word_that_was_truncated_away_is_in_no_name():
    peaks = [peak(f"a {noun} [.]") for noun in NOUNS]
    longer = [
        replace(read, text=f"{read.text} {noun} secret") for read, noun in zip(peaks, NOUNS, strict=True)
    ]
    assert peak_terms(longer, lambda word: 0.01) == ["full stop"]
