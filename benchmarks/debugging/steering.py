"""Steering DistilGPT-2 towards topics that ``search`` finds, beside the difference of means."""

import re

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
STRENGTHS = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6)


@torch.no_grad()
def mean_row(concepts, texts):
    fit = concepts.fitted
    parts = (
        fit.reader.rows(x, batch, *fit.hook_point.read(batch)) for x, batch, _ in fit.feed(texts).batches()
    )
    return torch.cat([rows.values[rows.roles == 0] for rows in parts]).mean(0)


def run(topics=TOPICS):
    texts = [" ".join(words) for words in load_tagged("train")[0] if 8 <= len(words) <= 30][::2]
    prompts = [" ".join(words[:10]) for words in load_tagged("test")[0] if len(words) >= 10][::75]
    concepts = fitted(
        "AutoModelForCausalLM",
        "distilbert/distilgpt2",
        texts,
        layer="transformer.h.4",
        discovery=nc.GraphCommunities(200),
    )
    usual = mean_row(concepts, texts[::12])
    for topic in topics:
        query, words = TOPICS[topic].split()[:3], TOPICS[topic].split()[3:]
        print(f"\n{topic}:", latent := concepts.search(query, of="latents")[0])
        about = [text for text in texts if re.search(rf"\b({'|'.join(query)})\b", text, re.IGNORECASE)]
        rival = mean_row(concepts, about) - usual
        for name, concept in (("latent", latent), (f"difference of means, {len(about)} texts", rival)):
            curve = nc.steering_curve(concepts, concept, prompts, words, strengths=STRENGTHS, batch_size=32)
            best, plain = curve.loc[strength := curve.attrs["best"]], curve.loc[0]
            print(
                f"  {name}: {best.ratio:.1f} times at the recommended {strength} (KL {best.kl:.2f}, perplexity "
                f"{best.perplexity:.1f} from {plain.perplexity:.1f}, repetition {best.repetition:.2f} from "
                f"{plain.repetition:.2f}); {curve.ratio[curve.kl <= 1].max():.1f} times within one nat, fluent or not"
            )
            print("   ", repr(best.text), flush=True)
