"""Work that is left out or put off does not change a result."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import LayerConceptGraph, Tabular, Text, compare
from tests.words import random_texts, word_tokenizer


@pytest.fixture(scope="module")
def language_model():
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=16, n_layer=2, n_head=2, initializer_range=0.4
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    concepts = LayerConceptGraph(model, "transformer.h.0", modality=Text(tokenizer)).fit(random_texts(60))
    return concepts, model, tokenizer


@pytest.mark.parametrize(("position", "n_scored"), [(3, 1), (1, 4)])
def test_the_vocabulary_is_scored_at_every_position_only_if_the_target_needs_it(
    language_model, position, n_scored
):
    concepts, model, tokenizer = language_model
    text, lengths = "a a a a", []
    expected = model(**tokenizer(text, return_tensors="pt")).logits[0, position, 5].item()
    with model.lm_head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        (ledger,) = concepts.explain([text], (position, 5))
        (result,) = compare(concepts, [text], (position, 5), methods="omission")
    assert lengths[1] == lengths[-1] == n_scored
    assert ledger.output == pytest.approx(expected, abs=1e-4) and abs(ledger.delta) < 0.02 * abs(expected)

    def all_positions(output, _):
        return output.logits[:, position, 5] + 0 * output.logits[:, 0, 0]

    (whole,) = compare(concepts, [text], all_positions, methods="omission")
    np.testing.assert_allclose(result.scores["omission"], whole.scores["omission"], atol=1e-4)
    np.testing.assert_allclose(ledger.shares, concepts.explain([text], all_positions)[0].shares, atol=1e-4)


def test_the_sources_of_later_ledgers_are_traced_when_read_and_never_through_another_model():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)), torch.randn(200, 4)
    concepts = LayerConceptGraph(model, "1", modality=Tabular(list("wxyz"))).fit(rows)
    ledgers, (alone,) = concepts.explain(rows[:20]), concepts.explain(rows[15:16])
    assert ledgers[15].latent_sources == alone.latent_sources != {}
    copies = [copy.deepcopy(ledgers[16]), pickle.loads(pickle.dumps(ledgers[17]))]
    printed = repr(ledgers)
    nn.init.normal_(model[0].weight)
    assert repr(ledgers) == printed and all(ledger.latent_sources for ledger in copies)
    with pytest.warns(UserWarning, match="model has changed"):
        assert not ledgers[18].latent_sources


@pytest.mark.parametrize("n_needed", [64, 65, 431, 1000])
def test_a_switching_point_among_many_features_is_exact_from_few_counts(n_needed):
    class Total(nn.Linear):
        def forward(self, x):
            n_rows.append(len(x))
            return super().forward(x)

    torch.manual_seed(0)
    n_rows, model = [], nn.Sequential(Total(1000, 8), nn.Linear(8, 1))
    concepts = LayerConceptGraph(model, "0").fit(torch.randn(50, 1000))

    def spare(output, batch):
        return batch.args[0].sum(1) - (1000 - n_needed) - 0.5

    n_rows.clear()
    (result,) = compare(concepts, torch.ones(1, 1000), spare, methods="random", threshold=0, curve_steps=1)
    assert result.switching_points["random"] == n_needed / 1000 and sum(n_rows) < 125
