"""The models and their data, and a way to run the test examples with plain hooks."""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from netinterp_captum import Images, Text
from tutorials.corpora import load_images, load_imagewoof, load_table, load_wikitext

from ..concepts.sites import DISTILBERT

LONGEST = 128  # tokens


@dataclass(eq=False)
class Subject:
    """The first ``n_below`` of the ``blocks`` end at or before the layer, which the fit chooses unless it is named."""

    model: Any
    modality: Any
    blocks: Any
    n_below: int
    train: list
    test: list
    layer: str | None = None

    def batches(self, examples, size=16, longest=LONGEST):
        """As a user would make them, with texts of like length together."""
        examples = sorted(examples, key=len) if isinstance(examples[0], str) else examples
        for start in range(0, len(examples), size):
            part = examples[start : start + size]
            if isinstance(self.modality, Images):
                yield dict(self.modality.preprocess(part, return_tensors="pt"))
            else:
                options = {"padding": True, "truncation": True, "max_length": longest}
                yield dict(self.modality.tokenizer(part, return_tensors="pt", **options))


def first_tensor(output):
    return output[0] if isinstance(output, tuple) else output


class PlainHooks:
    """Runs the test examples with other rows in the layer. The blocks below it run once, and are then remembered."""

    def __init__(self, subject, layer):
        self.model, self.layer, self.skipped = subject.model, layer, list(subject.blocks)[: subject.n_below]
        self.batches = []
        for batch in subject.batches(subject.test, 4 if isinstance(subject.modality, Images) else 8):
            seen = {}
            with contextlib.ExitStack() as hooks, torch.no_grad():
                for module in {self.skipped[-1], layer}:
                    hooks.enter_context(
                        module.register_forward_hook(lambda m, _, out, seen=seen: seen.update({m: out}))
                    )
                logits = self.model(**batch).logits
            values = first_tensor(seen[layer])
            values = values.movedim(1, -1) if values.ndim == 4 else values
            live = batch.get("attention_mask", torch.ones(values.shape[:-1])).bool()
            intact = (logits[live] if logits.ndim == 3 else logits).log_softmax(1)
            self.batches.append((batch, seen[self.skipped[-1]], values, live, intact))

    @functools.cached_property
    def rows(self):
        return torch.cat([values[live] for _, _, values, live, _ in self.batches])

    def _logits(self, batch, remembered, values, live):
        def replace(_, args, output):
            new = values.movedim(-1, 1) if values.ndim == 4 else values
            return (new, *output[1:]) if isinstance(output, tuple) else new

        with contextlib.ExitStack() as stack, torch.no_grad():
            for block in self.skipped:
                stack.enter_context(mock.patch.object(block, "forward", lambda *_, **__: remembered))
            stack.enter_context(self.layer.register_forward_hook(replace))
            logits = self.model(**batch).logits
        return logits[live] if logits.ndim == 3 else logits

    def errors(self, rows):
        """The mean squared error of the margin, the mean KL divergence, and the share of predictions that stay."""
        totals, counts = [], [int(live.sum()) for _, _, _, live, _ in self.batches]
        for (batch, remembered, values, live, intact), batch_rows in zip(
            self.batches, rows.split(counts), strict=True
        ):
            changed = self._logits(
                batch, remembered, values.index_put((live,), batch_rows.float()), live
            ).log_softmax(1)
            margin = (changed - intact).gather(1, intact.topk(2).indices).diff()[:, 0].square()
            divergence = (intact.exp() * (intact - changed)).sum(1)
            totals.append(torch.stack([margin, divergence, changed.argmax(1) == intact.argmax(1)], 1))
        return torch.cat(totals).mean(0).numpy()


def _picture_model(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    return model, Images(transformers.AutoImageProcessor.from_pretrained(name))


def resnet_dogs():
    model, modality = _picture_model("microsoft/resnet-50")
    return Subject(
        model, modality, model.resnet.encoder.stages, 4, *(load_imagewoof(x)[0] for x in ("train", "test"))
    )


def resnet_classes():
    model, modality = _picture_model("microsoft/resnet-50")
    pictures = load_images()[0]
    pictures = [pictures[i] for i in np.random.default_rng(0).permutation(len(pictures))]
    return Subject(model, modality, model.resnet.encoder.stages, 4, pictures[:800], pictures[800:])


def vit():
    model, modality = _picture_model("google/vit-base-patch16-224")
    train, test = (load_imagewoof(split)[0] for split in ("train", "test"))
    return Subject(model, modality, model.vit.layers, 8, train[:400], test[:100])


def _language_model(name, blocks, n_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")

    def paragraphs(split, most):
        ids = tokenizer(load_wikitext(split), truncation=True, max_length=LONGEST - 2).input_ids
        return tokenizer.batch_decode(ids[: np.searchsorted(np.cumsum(list(map(len, ids))), most)])

    blocks = model.get_submodule(blocks)
    n_below = math.ceil(2 * len(blocks) / 3)
    return Subject(
        model, Text(tokenizer), blocks, n_below, paragraphs("valid", n_tokens), paragraphs("test", 4000)
    )


def distilgpt2():
    return _language_model("distilbert/distilgpt2", "transformer.h", 130_000)


def smollm2(n_tokens=65_000):
    return _language_model("HuggingFaceTB/SmolLM2-135M", "model.layers", n_tokens)


def distilbert(n_below=4, layer=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    modality = Text(transformers.AutoTokenizer.from_pretrained(DISTILBERT))
    train, test = (
        load_table("sst", x).text.sample(n, random_state=0).tolist()
        for x, n in (("train", 2400), ("dev", 256))
    )
    return Subject(model, modality, model.distilbert.transformer.layer, n_below, train, test, layer)


def distilbert_feed_forward():
    return distilbert(3, "distilbert.transformer.layer.3.ffn.activation")


SUBJECTS = {
    build.__name__: build
    for build in (resnet_dogs, resnet_classes, vit, distilgpt2, smollm2, distilbert, distilbert_feed_forward)
}
