"""Pairs on a sentence encoder: the cosines that the units recover, the ledger's sum, and the alignment of synonyms.

    python -m benchmarks.similarity [--model NAME] [--fit FILE]

It needs sentence-transformers, and SNLI as tutorials/corpora.py reads it. The paraphrases were written by a language
model. In each, one word is swapped for a synonym; the reworded version also changes the rest of the sentence.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sklearn.metrics import r2_score

from netinterp_captum import LayerConceptGraph
from tutorials.corpora import load_table

N_FITTED, N_NEW = 4000, 200
PARAPHRASES = """
The [doctor/physician] examined the patient this morning.|This morning the patient was seen by the physician.
She bought a new [couch/sofa] for the living room.|There is a sofa in her lounge that she just purchased.
They live in a [big/large] house near the lake.|Their home by the water is large.
The [kids/children] are playing in the garden.|Out in the yard some children play.
He parked the [car/automobile] behind the station.|Behind the depot stands his automobile.
We watched a [movie/film] about space last night.|Yesterday evening a film on astronauts was shown to us.
The meeting will [begin/start] at nine.|At nine we start the conference.
Her answer was completely [wrong/incorrect].|She gave an incorrect reply.
The [lawyer/attorney] read the contract twice.|Twice the agreement was checked by an attorney.
I felt [sick/ill] after the long flight.|Hours on the plane left me ill.
Please [shut/close] the window before you leave.|Before going out, close the windows.
The baker is [happy/glad] about the new oven.|A fresh stove makes the cook glad.
A [stone/rock] fell on the road.|The street was hit by a rock.
He can [fix/repair] the bicycle by Friday.|By the weekend he will repair the bike.
The exam was too [hard/difficult] for most students.|Most pupils found the test difficult.
She received a [gift/present] from her aunt.|Her uncle's wife sent her a present.
The [shop/store] opens early on Mondays.|Early each Monday you can enter the store.
We took a [taxi/cab] to the airport.|A cab drove us to our flight.
The dog is [afraid/scared] of thunder.|Storms leave the puppy scared.
They [purchased/bought] the land in March.|In spring the field was bought by them.
The old man told a [story/tale] about the war.|A tale of battle came from the grandfather.
Put the [garbage/trash] outside tonight.|This evening the trash has to go out.
The [ship/vessel] sank near the coast.|Close to shore a vessel went down.
My sister is very [smart/intelligent].|I have an intelligent sibling.
The company will [hire/employ] ten engineers.|The firm plans to employ more technical staff.
He made a [mistake/error] in the report.|The document contains his error.
The [forest/woods] burned for three days.|For half a week fire raged in the woods.
She spoke [quickly/rapidly] during the interview.|In the questioning her words came rapidly.
The [thief/robber] escaped through the back door.|Out the rear exit fled the robber.
This [job/occupation] requires a lot of patience.|You must be patient in such an occupation.
The [rich/wealthy] family owns two islands.|Two isles belong to a wealthy clan.
We need to [choose/select] a date for the wedding.|For the marriage, a day is left to select.
The [pupils/students] wrote letters to the mayor.|City hall got mail from students.
His [trousers/pants] were covered in mud.|Dirt was all over his pants.
The [ocean/sea] was calm at dawn.|At sunrise no wave stirred the sea.
Nurses [help/assist] the surgeon during operations.|In surgery the medical staff assist.
The soup [smells/stinks] of garlic.|Garlic is what the broth stinks of.
They were [angry/furious] about the delay.|Being kept waiting made them furious.
The [author/writer] signed books at the fair.|At the festival a writer autographed novels.
A [tiny/small] bird sat on the fence.|On the railing perched a small sparrow.
The [illness/disease] spread through the village.|The whole town caught the disease.
He [shouted/yelled] at the referee.|The umpire got yelled at by him.
The [photo/picture] hangs above the fireplace.|Over the hearth is a picture.
Our [trip/journey] through Spain took a month.|We spent four weeks on a Spanish journey.
The students were [tired/exhausted] after the match.|The game left the class exhausted.
The [baby/infant] slept through the concert.|All through the music the infant was asleep.
Police found the [gun/firearm] under a bridge.|Beneath an overpass officers discovered a firearm.
The [price/cost] of bread rose again.|Once more loaves went up in cost.
She wants to [learn/study] Japanese next year.|In the coming year she hopes to study the language of Japan.
The museum shows an [old/ancient] map of the city.|An ancient town plan is on display in the gallery.
"""


def paraphrases():
    """Each sentence, the same with its synonym, the reworded one, and the two words."""
    for line in PARAPHRASES.strip().splitlines():
        before, word, synonym, after, reworded = re.split(r"[\[/\]|]", line)
        yield before + word + after, before + synonym + after, reworded, word, synonym


def sentences(split, count):
    table = load_table("snli", split)
    distinct = sorted({*table.premise, *table.hypothesis})
    return np.random.default_rng(0).choice(distinct, count, replace=False).tolist()


def recovered_on(model, concepts, texts):
    """The R² of the cosines among new texts, from the model's own encode with a plain hook on the layer."""

    def cosines():
        embeddings = model.encode(texts, normalize_embeddings=True)
        return (embeddings @ embeddings.T)[np.triu_indices(len(texts), 1)]

    intact = cosines()
    with concepts.layer.register_forward_hook(
        lambda *call: concepts.units.dictionary.reconstruction(call[-1])
    ):
        return r2_score(intact, cosines())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--fit", type=Path, help="A file that keeps the fit between runs.")
    options = parser.parse_args()
    model = SentenceTransformer(options.model, device="cpu")
    if options.fit and options.fit.exists():
        concepts = LayerConceptGraph.load(options.fit, model)
    else:
        concepts = LayerConceptGraph(model).fit(sentences("train", N_FITTED))
        if options.fit:
            concepts.save(options.fit)
    print(concepts)
    print(
        f"Recovered on {N_NEW} test sentences: {recovered_on(model, concepts, sentences('test', N_NEW)):.3f}"
    )

    rows = list(paraphrases())
    for name, column in (("One word swapped", 1), ("Reworded too", 2)):
        pairs, started = [(row[0], row[column]) for row in rows], time.process_time()
        ledgers = concepts.explain(pairs)
        seconds = (time.process_time() - started) / len(pairs)
        cosines = torch.cosine_similarity(
            *(model.encode(side, convert_to_tensor=True) for side in zip(*pairs, strict=True))
        )
        outputs = [ledger.output for ledger in ledgers]
        sums = [ledger.base + ledger.shares.sum() + ledger.remainder for ledger in ledgers]
        n_aligned = sum(
            ledger.alignment.loc[word].idxmax() == synonym and ledger.alignment[synonym].idxmax() == word
            for ledger, (*_, word, synonym) in zip(ledgers, rows, strict=True)
        )
        print(
            f"{name}: each is the other's best match in {n_aligned} of {len(rows)}. Against the model's cosine, the "
            f"output is off by at most {abs(cosines.numpy() - outputs).max():.1e} and the sum of the lines by "
            f"{abs(cosines.numpy() - sums).max():.4f}. The mean remainder is "
            f"{np.mean([ledger.remainder for ledger in ledgers]):.2f} of a cosine of {cosines.mean():.2f}. "
            f"{seconds:.2f} CPU seconds for each pair."
        )


if __name__ == "__main__":
    main()
