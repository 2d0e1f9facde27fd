"""Steering DistilGPT-2 towards topics that ``search`` finds, beside the difference of means."""

import re
from dataclasses import replace

import torch

import netinterp_captum as nc
from tutorials.corpora import load_tagged

from .fits import fitted

# The first three words are the query. The effect is measured on the others, which the search never sees.
TOPICS = {
    "food": "pizza cheese soup chicken rice bread sauce salad meat sushi",
    "animals": "dog horse bird cat dogs cats rabbit birds snake pet",
    "war": "army soldiers weapons troops military war forces attacks insurgents terrorists",
    "money": "price payment dollars money cost cash fee credit prices costs",
    "places": "France China Texas India Canada Japan London Europe Russia Chicago",
    "family": "mother brother wife father sister husband daughter son parents family",
    "computers": "software computer internet website server email Windows online web file",
}
STRENGTHS = (0.2, 0.3, 0.4, 0.5, 0.6)


def with_direction(concepts, unit, direction):
    """The same fit, but that one unit is steered along another direction."""
    fit, directions = concepts.fitted, concepts.units.directions.clone()
    directions[unit] = direction / direction.norm()
    return concepts._holding(replace(fit, units=replace(fit.units, directions=directions)))


@torch.no_grad()
def mean_row(concepts, texts):
    fit = concepts.fitted
    parts = (
        fit.reader.rows(x, batch, *fit.hook_point.read(batch)) for x, batch, _ in fit.feed(texts).batches()
    )
    return torch.cat([rows.values[rows.roles == 0] for rows in parts]).mean(0)


def run():
    texts = [" ".join(words) for words in load_tagged("train")[0] if 8 <= len(words) <= 30][::2]
    prompts = [" ".join(words[:10]) for words in load_tagged("test")[0] if len(words) >= 10][::75]
    concepts = fitted(
        "AutoModelForCausalLM",
        "distilbert/distilgpt2",
        texts,
        layer="transformer.h.4",
        discovery=nc.GraphCommunities(200),
    )
    model, tokenizer, usual = (
        concepts.forward_func,
        concepts.modality.tokenizer,
        mean_row(concepts, texts[::12]),
    )
    for topic, listed in TOPICS.items():
        query, words = listed.split()[:3], listed.split()[3:]
        print(f"\n{topic}:", unit := concepts.search(query)[0])
        about = [text for text in texts if re.search(rf"\b({'|'.join(query)})\b", text, re.IGNORECASE)]
        rival = with_direction(concepts, unit.index, mean_row(concepts, about) - usual)
        for name, fit in (("unit", concepts), (f"difference of means, {len(about)} texts", rival)):
            curve = nc.steering_curve(fit, unit.index, prompts, words, strengths=STRENGTHS, batch_size=32)
            best = curve.loc[strength := curve.attrs["best"]]
            torch.manual_seed(0)
            with nc.intervene(fit, steer={unit.index: strength}):
                start = tokenizer("Yesterday I was thinking about", return_tensors="pt")
                tokens = model.generate(**start, max_new_tokens=24, do_sample=True, top_k=20, pad_token_id=0)
            print(f"  {name}: {best.ratio:.1f} times, KL {best.kl:.2f}, strength {strength}", flush=True)
            print("   ", repr(tokenizer.decode(tokens[0])))
