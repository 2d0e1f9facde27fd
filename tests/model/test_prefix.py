"""Variants of a text that run on its cache, against the model's own whole pass."""

import pytest
import torch
import transformers

from netinterp_captum.data.batch import Batch
from netinterp_captum.model.model import Model
from netinterp_captum.model.prefix import Prefix

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SIZES |= {"vocab_size": 20, "initializer_range": 0.4, "bos_token_id": 1, "eos_token_id": 1}
IDS = torch.arange(2, 12)[None]


def causal(kind, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES, **options)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def batch_of(ids):
    return Batch.of({"input_ids": ids, "attention_mask": torch.ones_like(ids), "logits_to_keep": 2})


@pytest.mark.parametrize("kind", ["Llama", "Bloom"])
@torch.no_grad()
def test_variants_of_any_length_give_the_models_own_logits(kind):
    model = causal(kind)
    prefix = Prefix.of(Model(model), batch_of(IDS))
    for n_shared, length in [(7, 10), (2, 9), (0, 6), (8, 12)]:
        ids = torch.cat([IDS[:, :n_shared].expand(3, -1), torch.randint(20, (3, length - n_shared))], 1)
        batch = prefix.skipped(batch_of(ids), n_shared)
        assert batch.inputs["input_ids"].shape == (3, length - n_shared)
        torch.testing.assert_close(Model(model)(batch).logits, model(ids).logits[:, -2:], atol=1e-4, rtol=0)


def test_a_model_that_looks_ahead_or_whose_cache_cannot_be_cut_has_none():
    sliding, peeking = causal("Mistral", sliding_window=4, num_key_value_heads=1), causal("Llama")
    peeking.model.layers[0].mlp.register_forward_hook(lambda _, __, rows: rows + rows.mean(1, keepdim=True))
    assert [Prefix.of(Model(model), batch_of(IDS)) for model in (sliding, peeking)] == [None, None]
