"""The models and layers. Each is fitted twice, on disjoint examples, and tested on a third set."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers

from netinterp_captum import Images, Text, fit_layers
from tutorials.corpora import load_images, load_table

from ..concepts.sites import DISTILBERT


@dataclass(eq=False)
class Subject:
    """``layers`` gives each site's module, and how many of the ``blocks`` end at or before it."""

    model: Any
    modality: Any
    blocks: Any
    layers: dict[str, tuple[str, int]]
    parts: list[list]
    test: list

    def fit(self, part, sites):
        layers = [self.layers[site][0] for site in sites]
        fits = fit_layers(self.model, layers, self.parts[part], modality=self.modality, memory_budget=6e9)
        return dict(zip(sites, fits, strict=True))


def first_tensor(output):
    return output[0] if isinstance(output, tuple) else output


class Replay:
    """Runs the test examples with plain hooks. The blocks before the site run once, and are then remembered."""

    def __init__(self, subject, site, concepts):
        name, n_skipped = subject.layers[site]
        self.model, self.layer = subject.model, subject.model.get_submodule(name)
        self.skipped = list(subject.blocks)[:n_skipped]
        self.batches = []
        for _, batch, _ in concepts.fitted.feed(subject.test, batch_size=16).batches():
            seen = {}
            with contextlib.ExitStack() as hooks, torch.no_grad():
                for module in {self.skipped[-1], self.layer}:
                    hooks.enter_context(
                        module.register_forward_hook(lambda m, _, out, seen=seen: seen.update({m: out}))
                    )
                self.model(*batch.args, **batch.kwargs)
            values = first_tensor(seen[self.layer])
            values = values.movedim(1, -1) if values.ndim == 4 else values
            live = batch.kwargs.get("attention_mask", torch.ones(values.shape[:-1])).bool()
            self.batches.append((batch, seen[self.skipped[-1]], values, live))

    @functools.cached_property
    def rows(self):
        return torch.cat([values[live] for _, _, values, live in self.batches])

    def _logits(self, batch, remembered, values, live):
        def replace(_, args, output):
            new = values.movedim(-1, 1) if values.ndim == 4 else values
            return (new, *output[1:]) if isinstance(output, tuple) else new

        with contextlib.ExitStack() as stack, torch.no_grad():
            for block in self.skipped:
                stack.enter_context(mock.patch.object(block, "forward", lambda *_, **__: remembered))
            stack.enter_context(self.layer.register_forward_hook(replace))
            logits = self.model(*batch.args, **batch.kwargs).logits
        return logits[live] if logits.ndim == 3 else logits

    @functools.cached_property
    def _intact(self):
        return [self._logits(*each) for each in self.batches]

    def error(self, rows):
        """With these rows in the layer: the margin's squared error, or a language model's KL divergence."""
        total, counts = 0.0, [int(live.sum()) for *_, live in self.batches]
        for (batch, remembered, values, live), own, intact in zip(
            self.batches, rows.split(counts), self._intact, strict=True
        ):
            changed = self._logits(batch, remembered, values.index_put((live,), own.float()), live)
            if self.model.can_generate():
                total += float((intact.softmax(1) * (intact.log_softmax(1) - changed.log_softmax(1))).sum())
            else:
                total += float((changed - intact).gather(1, intact.topk(2).indices).diff().square().sum())
        return total


def _sentences(n_test):
    texts = load_table("sst", "train").text.sample(2400, random_state=0).tolist()
    return [texts[:1200], texts[1200:]], load_table("sst", "dev").text.sample(n_test, random_state=0).tolist()


def _pictures(name, n_fitted, n_test):
    pictures = load_images()[0]
    pictures = [
        pictures[i] for i in torch.randperm(len(pictures), generator=torch.Generator().manual_seed(0))
    ]
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    modality = Images(transformers.AutoImageProcessor.from_pretrained(name))
    return model, modality, [pictures[:n_fitted], pictures[n_fitted : 2 * n_fitted]], pictures[-n_test:]


def distilbert():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    layers = {f"residual {i}": (f"distilbert.transformer.layer.{i}", i + 1) for i in (2, 3, 4, 5)}
    layers["feed-forward 3"] = "distilbert.transformer.layer.3.ffn.activation", 3
    modality = Text(transformers.AutoTokenizer.from_pretrained(DISTILBERT))
    return Subject(model, modality, model.distilbert.transformer.layer, layers, *_sentences(256))


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    modality = Text(transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    return Subject(
        model, modality, model.transformer.h, {"residual 3": ("transformer.h.3", 4)}, *_sentences(64)
    )


def resnet50():
    model, modality, *data = _pictures("microsoft/resnet-50", 400, 200)
    return Subject(
        model, modality, model.resnet.encoder.stages, {"last stage": ("resnet.encoder.stages.3", 4)}, *data
    )


def vit():
    model, modality, *data = _pictures("google/vit-base-patch16-224", 150, 48)
    return Subject(model, modality, model.vit.layers, {"residual 7": ("vit.layers.7", 8)}, *data)


SUBJECTS = {build.__name__: build for build in (distilbert, distilgpt2, resnet50, vit)}
