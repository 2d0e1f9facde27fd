"""The table of a ``Continuation``: ``python -m benchmarks.generation MEASURE [MODEL ...]``.

``known``, ``held_out`` and ``chats`` ask whether it finds the one word on which an answer depends. ``deletion`` and
``time`` set it beside Captum's ``LLMAttribution``. Fits and results are kept under
``~/.cache/netinterp/explanations``, so a run resumes. Delete the results after changing the method.
docs/benchmarks.md gives the method.
"""

import argparse
import time
from functools import cache, partial
from itertools import cycle, pairwise, product

import numpy as np
import pandas as pd
import torch
import transformers
from captum.attr import FeatureAblation, LLMAttribution, TextTemplateInput

from benchmarks.explanations_cache import CACHE, kept
from benchmarks.generation_prompts import CAPITALS, DESIGN, HELD_OUT, NAMES
from netinterp_captum import Continuation, LayerConceptGraph, Text
from tutorials.corpora import load_table, load_wikitext

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
N_PROMPTS, N_WORDS, N_TOKENS, N_DELETED = 16, 50, 10, (1, 2, 5, 10, 15, 20, 25)


def fitted(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text, path = (
        Text(transformers.AutoTokenizer.from_pretrained(name)),
        CACHE / f"{name.split('/')[-1]}.safetensors",
    )
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # The table does not depend on the fit, so a small one serves.
        texts = [" ".join(paragraph.split()[:32]) for paragraph in load_wikitext("valid")[:50]]
        LayerConceptGraph(model, modality=text).fit(texts).save(path)
    return LayerConceptGraph.load(path, model, modality=text)


def questions(capitals, capital_prompts, names, name_prompts, subjects):
    """The kind, the prompt, the word on which the answer depends, the answer, and for a verb its wrong form."""
    for (country, capital), prompt in zip(capitals.items(), cycle(capital_prompts)):
        yield "capital", prompt.format(country), country, capital, None
    for name, prompt in zip(names, cycle(name_prompts)):
        yield "name", prompt.format(name), name, name, None
    for prompt, subject, right, wrong in subjects:
        yield "subject", prompt.format(subject), subject, right, wrong


def rank(why, word, token):
    scores = why.scores[:, token]
    return int((scores > scores[why.words.index(word)]).sum()) + 1


def rank_summary(rows):
    table = pd.DataFrame(rows)
    table["first_or_second"] = table.right & (table["rank"] <= 2)
    counts = table.assign(prompts=1).groupby("kind")[["prompts", "right", "first_or_second"]].sum()
    counts.loc["all"] = counts.sum()
    return counts.assign(share=counts.first_or_second / counts.right)


def known(prompts, concepts, _):
    """An answer is right if its first token is the likeliest or, for a verb, likelier than the wrong form."""
    model, tokenizer, rows = concepts.forward_func, concepts.modality.tokenizer, []
    for kind, prompt, word, answer, wrong in questions(*prompts):
        (why,) = concepts.explain([prompt], Continuation(f" {answer}"))
        with torch.no_grad():
            logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
        rival = logits.max() if wrong is None else logits[tokenizer(f" {wrong}").input_ids[0]]
        rows.append(
            {"kind": kind, "right": bool(logits[why.token_ids[0]] >= rival), "rank": rank(why, word, 0)}
        )
    return rank_summary(rows)


def chats(concepts, name):
    """The model writes its own answer, which is right if it holds the word. The template's words are ranked too."""
    if not concepts.modality.tokenizer.chat_template:
        return "no chat template"

    def measure(key):
        kind, question, word, answer = key
        (why,) = concepts.explain([[{"role": "user", "content": question}]], Continuation(max_new_tokens=8))
        places = [place for place, token in enumerate(why.tokens) if token.strip() == answer]
        return {"kind": kind, "right": bool(places), "rank": rank(why, word, places[0]) if places else 0}

    keys = [("capital", f"What is the capital of {land}?", land, city) for land, city in CAPITALS.items()]
    keys += [("name", f"My friend is called {who}. What is my friend's name?", who, who) for who in NAMES]
    return rank_summary(map(kept(f"generation-chats-{name}", measure), keys[::2]))


def long_prompts(concepts, count):
    """Encyclopaedia paragraphs and reviews in turn, as their first words, each with the space before it."""
    paragraphs = [
        text for text in load_wikitext("test") if "<unk>" not in text[:350] and "@" not in text[:350]
    ]
    reviews = [text for text in load_table("imdb", "test").text[:200] if "<br" not in text[:350]]
    sources = ([text for text in texts if len(text.split()) > N_WORDS] for texts in (paragraphs, reviews))
    for text in [text for pair in zip(*sources, strict=False) for text in pair][:count]:
        ends = [end for _, end in concepts.modality.words(text[:600]).spans[:N_WORDS]]
        yield tuple(text[start:end] for start, end in pairwise([0, *ends]))


def by_captum(concepts, words, tokens, forward_in_tokens=False):
    """``(words, tokens)``. Captum removes each word from the text, which is also how deletion is measured.

    Its default is ``forward_in_tokens``, a pass for each token. Without that it gives the same scores sooner.
    """
    method = LLMAttribution(FeatureAblation(concepts.forward_func), concepts.modality.tokenizer)
    prompt = TextTemplateInput("{}" * len(words), list(words))
    result = method.attribute(prompt, target=torch.tensor(tokens), forward_in_tokens=forward_in_tokens)
    return result.token_attr.T.numpy()


def deletion(concepts, name, count=N_PROMPTS):
    """The mean drop in log-probability without the best-ranked words, of the whole and of its first token."""
    model, tokenizer = concepts.forward_func, concepts.modality.tokenizer

    @cache
    @torch.no_grad()
    def log_probability(words, tokens):
        ids = tokenizer("".join(words)).input_ids + list(tokens[:-1])
        logits = model(torch.tensor([ids]), logits_to_keep=len(tokens)).logits[0]
        return float(logits.log_softmax(1)[range(len(tokens)), tokens].sum())

    def measure(words):
        (why,) = concepts.explain(["".join(words)], Continuation(max_new_tokens=N_TOKENS))
        tables, rows = {"table": why.scores, "Captum": by_captum(concepts, words, why.token_ids)}, []
        for (of, n_tokens), method in product({"whole": N_TOKENS, "first token": 1}.items(), tables):
            order, tokens = np.argsort(-tables[method][:, :n_tokens].sum(1)), tuple(why.token_ids[:n_tokens])
            rests = (tuple(words[i] for i in sorted(order[n_deleted:])) for n_deleted in N_DELETED)
            rows.append(
                [of, method, *(log_probability(words, tokens) - log_probability(x, tokens) for x in rests)]
            )
        return rows

    get = kept(f"generation-deletion-{name}", measure)
    rows = [row for words in long_prompts(concepts, count) for row in get(words)]
    table = pd.DataFrame(rows, columns=["of", "method", *N_DELETED])
    # As for a deletion curve's area, the mean is over even steps: from a tenth to half of the words.
    table["mean"] = table[list(N_DELETED[2:])].mean(axis=1)
    for part, rows in table.groupby("of"):
        lead = rows["mean"].to_numpy().reshape(-1, 2) @ [1, -1]
        print(
            f"{part}: the table leads by {lead.mean():.2f}, standard error {lead.std(ddof=1) / count**0.5:.2f}"
        )
    return table.groupby(["of", "method"]).mean()


def timed(concepts, _):
    """Seconds for one prompt and a given continuation."""
    (words,) = long_prompts(concepts, 1)
    (why,) = concepts.explain(["".join(words)], Continuation(max_new_tokens=N_TOKENS))
    runs = {
        "table": lambda: concepts.explain([why.example], Continuation(why.text))[0].to_dataframe(),
        "Captum, by default": partial(by_captum, concepts, words, why.token_ids, True),
        "Captum, in one pass": partial(by_captum, concepts, words, why.token_ids),
    }
    seconds = {}
    for method, run in runs.items():
        started = time.perf_counter()
        run()
        seconds[method] = time.perf_counter() - started
    return pd.DataFrame({"seconds": seconds, "table / this": seconds["table"] / pd.Series(seconds)})


if __name__ == "__main__":
    measures = {
        "known": partial(known, DESIGN),
        "held_out": partial(known, HELD_OUT),
        "chats": chats,
        "deletion": deletion,
        "time": timed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    for name in options.models:
        result = measures[options.measure](fitted(name), name.split("/")[-1])
        print(name, result if isinstance(result, str) else result.round(2), sep="\n", flush=True)
