"""The modules above a layer run on recorded rows where that gives the model's own output, and nowhere else."""

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Text
from netinterp_captum.model.outputs import output_tensor
from netinterp_captum.model.resumption import Resumer


class Pictures(nn.Module):
    """With a ``leak``, some of the stem's output passes the layer by."""

    def __init__(self, leak=0.0):
        super().__init__()
        self.stem, self.stage, self.head = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 12, 1), nn.Linear(12, 3)
        self.leak = leak

    def forward(self, pixels):
        low = self.stem(pixels)
        return self.head((self.stage(low.relu()).relu() + self.leak * low).mean((2, 3)))


@pytest.fixture(autouse=True)
def _small_models_resume_too(monkeypatch):
    monkeypatch.setattr("netinterp_captum.model.model.TINY_MODEL", 0)
    torch.manual_seed(0)


def edited_output(concepts, indices, lowest):
    """The output with the layer halved, the same by a plain hook, and whether the ``lowest`` module computed."""
    fit, model = concepts.fitted, concepts.forward_func
    resumer, feed = Resumer(fit.reader, fit.recording), fit.recording.feed
    indices, batch, _ = next(feed.batches(np.array(indices)))
    resumer.start(indices, batch)  # The first call tries the model out.
    calls, forward = [], lowest.forward
    lowest.forward = lambda *args: calls.append(1) or forward(*args)
    with torch.no_grad():
        ours = output_tensor(resumer.start(indices, batch)[3](lambda values: values / 2))
        has_run = bool(calls)
        with concepts.layer.register_forward_hook(lambda _, __, output: output / 2):
            theirs = output_tensor(model(*batch.args, **batch.kwargs))
    return ours, theirs, has_run


@pytest.mark.parametrize(
    ("leak", "budget", "has_to_run"), [(0, 1e9, False), (1e-5, 1e9, True), (0, 3e4, True)]
)
def test_the_lower_modules_run_only_if_they_matter_or_their_rows_were_dropped(leak, budget, has_to_run):
    model = Pictures(leak).eval()
    concepts = LayerConceptGraph(model, "stage", discovery=GraphCommunities(n_latents=0))
    concepts.fit(torch.randn(40, 3, 6, 6), memory_budget=budget)
    ours, theirs, has_run = edited_output(concepts, range(8, 40), model.stem)
    torch.testing.assert_close(ours, theirs)
    assert has_run == has_to_run


def test_texts_resume_from_rows_that_were_recorded_with_other_padding():
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    words, rng = [f"w{number}" for number in range(20)], np.random.default_rng(0)
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=25, initializer_range=0.3, **sizes)).eval()
    texts = [" ".join(rng.choice(words, 2 + number % 9)) for number in range(60)]
    options = {"modality": Text(BertTokenizer(vocab=vocabulary)), "discovery": GraphCommunities(n_latents=0)}
    concepts = LayerConceptGraph(model, **options).fit(texts)
    ours, theirs, has_run = edited_output(concepts, [9, 13, 21], model.bert.encoder.layer[0].output.dense)
    torch.testing.assert_close(ours, theirs)
    assert not has_run


def test_a_cpu_takes_large_pictures_a_few_at_a_time(monkeypatch):
    model, pictures, sizes = Pictures().eval(), torch.randn(40, 3, 6, 6), []
    concepts = LayerConceptGraph(model, "stage", discovery=GraphCommunities(n_latents=0)).fit(pictures)
    whole = concepts.prototypes(pictures, labels=range(40))
    monkeypatch.setattr("netinterp_captum.model.model.CPU_PIXELS", 3 * pictures[0].numel())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        in_pieces = concepts.prototypes(pictures, labels=range(40))
    assert max(sizes) == 3
    assert [(best.index, best.label) for best in in_pieces[0]] == [
        (best.index, best.index) for best in whole[0]
    ]
