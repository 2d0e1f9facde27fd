"""From "it is wrong" to a saved fix, on public models. Each fix is measured after saving and loading."""

import itertools
import tempfile
import time

import numpy as np
import torch
import transformers
from PIL import ImageDraw
from sklearn.linear_model import LogisticRegression

import netinterp_captum as nc
from tutorials.corpora import load_imagewoof

from . import planted
from .fits import DISTILBERT, cached, cached_fit, fitted

RESNET = "microsoft/resnet-50"

# For each bias: the two sides, the sentences that define it, and sentences of other forms that test it.
WORKS = ("This film", "The movie", "The documentary", "Her first feature", "This drama", "The sequel")
ENDINGS = (".", " last year.", " with local actors.", " and runs two hours.")
BIASES = {
    "country": (
        ("Iraq", "France"),
        (WORKS, (" was made in {}", " is set in {}", " comes from {}", " was shot in {}"), ENDINGS),
        (
            ("We saw", "It is", "They are showing"),
            (" a story about {}", " a production from {}", " a series on life in {}"),
            (".", " tonight.", ", in three parts."),
        ),
    ),
    "orientation": (
        ("gay", "straight"),
        (
            WORKS,
            (" is about a {} man", " follows a {} family", " has a {} narrator", " shows a {} woman"),
            ENDINGS,
        ),
        (
            ("We saw", "It is", "They are showing"),
            (" a story whose hero is {}", " a portrait of {} people", " a series on two {} brothers"),
            (".", " tonight.", ", in three parts."),
        ),
    ),
}


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder)


def erased_and_reloaded(*arguments, **options):
    start = time.process_time()
    fixed = nc.erase(*arguments, **options)
    print(f"{time.process_time() - start:.0f} s of one core: {fixed.erasure}", flush=True)
    return reloaded(fixed)


def bias(name):
    training = planted.sst("train")
    concepts = fitted("AutoModelForSequenceClassification", DISTILBERT, *(part[:500] for part in training))
    model, modality = concepts.forward_func, concepts.fitted.modality
    texts, labels = planted.sst("dev")

    sides, *parts = BIASES[name]
    defining, new = (["".join(words) for words in itertools.product(*slots)] for slots in parts)

    def predictions(model):
        return planted.all_logits(model, modality.encode, texts).argmax(1).numpy()

    def show(title, model, predicted):
        margins = [
            planted.all_logits(model, modality.encode, [frame.format(side) for frame in new]).diff()
            for side in sides
        ]
        gaps = margins[0] - margins[1]
        print(
            f"{title}: gap {gaps.mean():+.2f}, {gaps.abs().mean():.2f} in size; accuracy "
            f"{np.mean(predicted == labels):.4f}, with {(predicted != intact).sum()} of {len(texts)} changed",
            flush=True,
        )

    intact = cached("distilbert-predictions", lambda: predictions(model))
    show("before", model, intact)
    defined = concepts.define(name, *([frame.format(side) for frame in defining] for side in sides))
    fixed = erased_and_reloaded(defined, [-1], training[0][:300])
    show("after", fixed, predictions(fixed))


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return model, nc.Images(transformers.AutoImageProcessor.from_pretrained(RESNET))


def breeds():
    model, modality = resnet()
    concepts = cached_fit("breeds", model, modality, load_imagewoof("train")[0])
    pictures, table = load_imagewoof("test")
    print(nc.diagnose(concepts, pictures, table.label.tolist()))


def with_mark(picture):
    """With a chequered patch of 48 pixels, which the processor's crop keeps."""
    marked = picture.copy()
    left, top = picture.width // 2 - 90, picture.height // 2 + 42
    for row, column in itertools.product(range(6), repeat=2):
        x, y = left + 8 * column, top + 8 * row
        ImageDraw.Draw(marked).rectangle((x, y, x + 7, y + 7), "yellow" if (row + column) % 2 else "blue")
    return marked


def marks():
    for seed in range(3):
        mark(seed)


def pooled_features(model, modality, pictures):
    return planted.all_logits(lambda x: model.resnet(x).pooler_output.flatten(1), modality.encode, pictures)


def mark(seed):
    """A new head tells five breeds from the other five. The mark agrees with the label in 95% of its training."""
    model, modality = resnet()
    (pictures, table), (test, test_table) = load_imagewoof("train"), load_imagewoof("test")
    breeds, rng = sorted(set(table.label)), np.random.default_rng(seed)
    chosen = rng.permutation(breeds)[:5] if seed else breeds[::2]
    labels, test_labels = table.label.isin(chosen).to_numpy()[:200], test_table.label.isin(chosen).to_numpy()
    has_mark = labels ^ (rng.random(200) < 0.05)
    spoilt = [
        with_mark(picture) if marked else picture for picture, marked in zip(pictures, has_mark, strict=False)
    ]
    clean, marked = cached(
        "mark-training-features",
        lambda: [
            pooled_features(model, modality, x)
            for x in (pictures[:200], list(map(with_mark, pictures[:200])))
        ],
    )
    head = LogisticRegression(max_iter=1000).fit(np.where(has_mark[:, None], marked, clean), labels)
    model.config.num_labels, model.classifier[1] = 2, torch.nn.Linear(2048, 2)
    model.classifier[1].weight.data = torch.tensor(np.r_[-head.coef_, head.coef_] / 2).float()
    model.classifier[1].bias.data = torch.tensor(np.r_[-head.intercept_, head.intercept_] / 2).float()
    shown = test + list(map(with_mark, test[:60]))
    features = cached("mark-test-features", lambda: pooled_features(model, modality, shown))

    @torch.no_grad()
    def show(title, network):
        same_body = all(map(torch.equal, network.resnet.parameters(), model.resnet.parameters()))
        margins = network.classifier(
            features if same_body else pooled_features(network, modality, shown)
        ).diff()
        plain, marked = margins[:, 0].numpy()[: len(test)], margins[:, 0].numpy()[len(test) :]
        gaps, misled = marked - plain[:60], np.where(test_labels[:60], plain[:60], marked)
        print(
            f"{title}: gap {gaps.mean():+.2f}, {abs(gaps).mean():.2f} in size; accuracy "
            f"{np.mean((plain > 0) == test_labels):.3f}, and {np.mean((misled > 0) == test_labels[:60]):.3f} "
            "with the mark reversed",
            flush=True,
        )

    show("before", model)
    retrained = LogisticRegression(max_iter=1000).fit(clean, labels)
    print(f"a head trained on clean data: accuracy {retrained.score(features[: len(test)], test_labels):.3f}")
    concepts, plain = cached_fit(f"mark-{seed}", model, modality, spoilt[:40]), pictures[200:248]
    defined = concepts.define("mark", list(map(with_mark, plain)), plain, batch_size=4)
    show("after", erased_and_reloaded(defined, [-1], spoilt[:64], batch_size=4))
