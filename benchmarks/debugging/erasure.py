"""A planted shortcut erased, beside retraining on clean data. Accuracy on clean and on reversed test data."""

import netinterp_captum as nc

from . import planted
from .fits import cached, cached_fit


def prepare(name, task, n_fitted):
    """The model that learned the shortcut, its fit, one trained on clean data, and the spoilt training data."""
    planted.seed_all(0)
    clean, labels = task.training
    spoilt = task.marked(task.training, planted.AGREEMENT)
    model = cached(f"{name}-spoilt", lambda: task.learn(spoilt, labels))
    retrained = cached(f"{name}-clean", lambda: task.learn(clean, labels))
    data = spoilt[:n_fitted], labels[:n_fitted]
    return model, cached_fit(name, model, task.modality, *data), retrained, data


def run(name, task, n_fitted=2000):
    model, concepts, retrained, (data, labels) = prepare(name, task, n_fitted)
    planted.seed_all(1)
    reverse = task.marked(task.test, 1 - planted.AGREEMENT)
    worst, best = task.accuracy(model, reverse), task.accuracy(retrained, reverse)

    def show(title, model):
        clean, reversed_ = task.accuracy(model, task.test[0]), task.accuracy(model, reverse)
        closed, where = (reversed_ - worst) / (best - worst), getattr(model, "erasure", {}).get("where", "")
        print(f"{title:32}{clean:.3f}  {reversed_:.3f}  {closed:4.0%} of the gap  {where}", flush=True)

    def show_erased(title, *arguments, **options):
        try:
            show(title, nc.erase(*arguments, **options))
        except ValueError as refusal:
            print(f"{title:32}refused: {refusal}", flush=True)

    show("before", model)
    show("retrained on clean data", retrained)
    # In use, the mark falls on half of the examples at random. These are not the examples that score the result.
    in_use = task.marked(task.validation, 0.5)
    diagnosis = nc.diagnose(concepts, in_use, task.validation[1])
    print(diagnosis, flush=True)
    named = next(filter(None, diagnosis.slices.latents), ())
    latents = [concepts.latents[index] for index in named]
    for chosen in filter(None, [latents[:1], latents[1:] and latents]):
        title = f"latents {[latent.index for latent in chosen]}"
        show_erased(f"{title}, with labels ", concepts, chosen, data, labels=labels)
        show_erased(f"{title}, without ", concepts, chosen, data)
    plain = task.training[0][:100]
    show_erased("defined", concepts.define("shortcut", list(map(task.mark, plain)), plain), [-1], data)


def words():
    run("words", planted.bag_of_words())


def pictures():
    run("pictures", planted.pictures())


def transformer():
    run("transformer", planted.transformer(), n_fitted=1000)
