"""Text on forward functions and on small random models, against direct calls."""

import pytest
import torch
import transformers

from netinterp_captum import SVD, LayerConceptGraph, Text
from tests.modalities.test_text import SST2, TEXTS

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture
def bert(pretrained):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES, initializer_range=0.5)).eval()
    return model, pretrained("AutoTokenizer", SST2)


def fit(forward, layer, tokenizer, examples=TEXTS):
    return LayerConceptGraph(forward, layer, modality=Text(tokenizer), discovery=SVD(3)).fit(examples)


def test_functions_get_fields_by_name_and_no_padding_without_a_mask(bert):
    model, tokenizer = bert
    layer = model.encoder.layer[1].output
    expected = fit(model, layer, tokenizer).transform(TEXTS)
    for forward in (
        lambda inputs, token_type_ids=None, attention_mask=None: model(
            inputs, attention_mask, token_type_ids
        ),
        lambda ids, mask: model(ids, mask),
        lambda ids, lengths: model(ids, torch.arange(ids.shape[1]) < lengths[:, None]),
        lambda ids: model(ids),
    ):
        concepts = fit(forward, layer, tokenizer)
        torch.testing.assert_close(concepts.transform(TEXTS), expected, atol=1e-3, rtol=1e-3)
    with pytest.warns(UserWarning, match="takes no attention mask"):
        concepts.encode(TEXTS[:2])
    alone = torch.cat([concepts.attribute([text], target=(0, 0)) for text in TEXTS[:3]])
    torch.testing.assert_close(concepts.attribute(TEXTS[:3], target=(0, 0)), alone)


def test_token_ids_with_and_without_padding(bert):
    model, tokenizer = bert
    concepts = fit(model, "encoder.layer.1", tokenizer)
    for ids in (tokenizer(TEXTS).input_ids, tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids):
        torch.testing.assert_close(concepts.transform(ids), concepts.transform(TEXTS), atol=1e-4, rtol=1e-4)


def test_negative_positions_count_from_each_texts_end(bert):
    concepts = fit(bert[0], "encoder.layer.0", bert[1])
    together, alone = (concepts.attribute(some, target=(-1, 5)) for some in (["short", TEXTS[15]], ["short"]))
    torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=1e-3)


def test_another_tokenizer_is_refused_on_loading(bert, pretrained, tmp_path):
    fit(bert[0], "encoder.layer.0", bert[1]).save(tmp_path / "fit")
    other = Text(pretrained("AutoTokenizer", "google-t5/t5-small"))
    with pytest.raises(ValueError, match="reads examples differently"):
        LayerConceptGraph.load(tmp_path / "fit", bert[0], modality=other)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_an_encoder_decoder_classifier(pretrained, side):
    torch.manual_seed(0)
    tokenizer = pretrained("AutoTokenizer", "google-t5/t5-small")
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForSequenceClassification(config).eval()
    concepts = fit(model, f"transformer.{side}.block.0", tokenizer)
    best = concepts.units[0].prototypes[0]
    ids = tokenizer(best.example, return_tensors="pt").input_ids
    hidden = model(ids, output_hidden_states=True)[f"{side}_hidden_states"][1][0].detach()
    assert float(concepts.units.transform(hidden)[best.position, 0]) == pytest.approx(best.score, abs=1e-3)
    assert tokenizer.decode(ids[0, best.position - (side == "decoder")]).strip() in best.excerpt.word
    assert concepts.attribute(TEXTS[:2], target=0).abs().sum() > 0
