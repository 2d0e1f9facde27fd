"""Text on real Hugging Face models, against their own hidden states."""

import datasets
import pandas as pd
import pytest
import torch
from captum.attr import LayerConductance, LayerGradientXActivation
from torch.utils.data import DataLoader

from netinterp_captum import SVD, LayerConceptGraph, Text

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    f"{subject} {verdict}"
    for subject in ("The cinematography", "Her unpretentious debut", "It", "This well-made, moving picture")
    for verdict in ("is wonderful.", "was dreadfully dull!", "isn't bad at all", "lasts 97 minutes 😀")
]
MODELS = {
    "distilbert": ("AutoModelForSequenceClassification", SST2, "distilbert.transformer.layer.1"),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", "transformer.h.1"),
    "t5-encoder": ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "encoder.block.1"),
    "t5-decoder": ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "decoder.block.1"),
}


def attach(pretrained, name, layer=None, **options):
    """To the model's first three blocks, since what a fit costs grows with the blocks after its layer."""
    kind, model, block = MODELS[name]
    depth = {"num_layers": 3, "num_decoder_layers": 3} if "t5" in name else {"num_hidden_layers": 3}
    modality = Text(pretrained("AutoTokenizer", model), **options)
    return LayerConceptGraph(
        pretrained(kind, model, **depth), layer or block, modality=modality, discovery=SVD(4)
    )


@pytest.mark.parametrize("name", MODELS)
def test_scores_are_those_of_the_models_own_hidden_states(pretrained, name, tmp_path):
    concepts = attach(pretrained, name)
    model, tokenizer = concepts.forward_func, concepts.modality.tokenizer
    examples = list(zip(TEXTS, TEXTS[::-1], strict=True)) if name.startswith("t5") else TEXTS
    concepts.fit(examples)
    rows = []
    for example in examples[:3]:
        if name.startswith("t5"):
            encoded = tokenizer(example[0], text_target=example[1], return_tensors="pt")
            output = model(**encoded, output_hidden_states=True)
            rows.append(
                output.encoder_hidden_states[2][0, :-1]
                if "enc" in name
                else output.decoder_hidden_states[2][0, 1:]
            )
        else:
            hidden = model(
                tokenizer(example, return_tensors="pt").input_ids, output_hidden_states=True
            ).hidden_states[2][0]
            rows.append(hidden[1:-1] if name == "distilbert" else hidden)
    expected = torch.stack([concepts.units.transform(hidden.detach()).amax(0) for hidden in rows])
    torch.testing.assert_close(concepts.transform(examples)[:3], expected, rtol=1e-3, atol=1e-2)

    for prototype in concepts.units[0].prototypes:
        shown = (
            examples[prototype.index][name == "t5-decoder"]
            if name.startswith("t5")
            else examples[prototype.index]
        )
        assert (
            prototype.excerpt.text == shown
            and prototype.excerpt.word == shown[slice(*prototype.excerpt.span)]
        )
        assert prototype.excerpt.word.strip() == prototype.excerpt.word

    target = 1 if name == "distilbert" else (1, 100)
    for method in ("gradient", "ablation", "conductance"):
        together, alone = (
            concepts.attribute(some, target=target, method=method, n_steps=2)
            for some in (examples[8:11:2], examples[8:9])
        )
        torch.testing.assert_close(together[:1], alone, rtol=1e-2, atol=1e-2)
        assert alone.abs().sum() > 0

    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model, modality=Text(tokenizer))
    assert torch.equal(loaded.transform(examples[:2]), concepts.transform(examples[:2]))
    assert loaded.units[0].prototypes == concepts.units[0].prototypes
    assert name != "distilgpt2" or tokenizer.pad_token is None


def test_attributions_equal_captum(pretrained):
    concepts = attach(pretrained, "distilbert", "distilbert.transformer.layer.1.ffn.activation").fit(
        TEXTS[:4]
    )
    model, tokenizer = concepts.forward_func, concepts.modality.tokenizer
    ids = tokenizer(["not bad at all"], return_tensors="pt").input_ids
    expected = LayerGradientXActivation(lambda ids: model(ids).logits, concepts.layer).attribute(
        ids, target=1
    )
    torch.testing.assert_close(
        concepts.attribute(["not bad at all"], target=1, per="neuron"), expected, atol=1e-5, rtol=1e-3
    )

    blank, embed = (
        ids.index_fill(1, torch.arange(1, 5), tokenizer.mask_token_id),
        model.get_input_embeddings(),
    )
    oracle = LayerConductance(lambda vectors: model(inputs_embeds=vectors).logits, concepts.layer)
    expected = oracle.attribute(embed(ids), embed(blank), target=1, n_steps=4)
    actual = concepts.attribute(["not bad at all"], target=1, per="neuron", method="conductance", n_steps=4)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


FORMS = {
    "series": lambda tokenizer: pd.Series(TEXTS, index=range(100, 116)),
    "frame": lambda tokenizer: pd.DataFrame({"id": list("abcdefghijklmnop"), "Text": TEXTS}),
    "generator": lambda tokenizer: (text for text in TEXTS),
    "generator-of-lists": lambda tokenizer: (TEXTS[i : i + 2] for i in range(0, 16, 2)),
    "loader": lambda tokenizer: DataLoader(TEXTS, 5, shuffle=True),
    "tokenising-loader": lambda tokenizer: DataLoader(
        TEXTS, 5, shuffle=True, collate_fn=lambda x: tokenizer(x, padding=True, return_tensors="pt")
    ),
    "dataset": lambda tokenizer: datasets.Dataset.from_dict({"review": TEXTS, "label": [0] * 16}),
    "column": lambda tokenizer: datasets.Dataset.from_dict({"review": TEXTS})["review"],
    "batch-encoding": lambda tokenizer: tokenizer(TEXTS, padding=True, return_tensors="pt"),
    "ragged-encoding": lambda tokenizer: tokenizer(TEXTS),
}


def best_prototype(pretrained, data):
    model = pretrained("AutoModelForSequenceClassification", SST2, num_hidden_layers=1)
    text = Text(pretrained("AutoTokenizer", SST2))
    concepts = LayerConceptGraph(model, "distilbert.embeddings", modality=text, discovery=SVD(4)).fit(data)
    first = concepts.units[1].prototypes[0]
    return first.index, first.position, first.excerpt.word.lower()


@pytest.fixture(scope="module")
def from_a_list(pretrained):
    return best_prototype(pretrained, TEXTS)


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_text_data(pretrained, form, from_a_list):
    assert best_prototype(pretrained, FORMS[form](pretrained("AutoTokenizer", SST2))) == from_a_list


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2", "t5-encoder"])
def test_pieces_merge_into_words(pretrained, name):
    tokenizer = pretrained("AutoTokenizer", MODELS[name][1])
    text = "An  unpretentious, naïve cinematographer 😀"
    features = Text(tokenizer).features(text)
    assert features.names == ["An", "unpretentious", ",", "naïve", "cinematographer", "😀"]
    assert len(features.index) == len(tokenizer(text).input_ids) and (features.index == 1).sum() > 1
    assert Text(tokenizer).features("It isn't 'new'").names == ["It", "isn't", "'", "new", "'"]
    words = ["I", "do", "n't", "like", "e-mail"]
    assert Text(tokenizer, split_into_words=True).features(words).names == words


def test_pairs_tags_empty_texts_and_truncation(pretrained):
    concepts = attach(pretrained, "distilbert", "distilbert.embeddings", max_length=12).fit(
        ["", "a cat", "two dogs"]
    )
    assert concepts.modality.features(("A cat", "sleeps")).index.tolist() == [-1, 0, 1, -1, 2, -1]
    assert {prototype.index for unit in concepts.units for prototype in unit.prototypes} == {1, 2}
    assert not concepts.transform([""]).any()
    with pytest.warns(UserWarning, match="longer than 12 tokens"):
        assert concepts.transform(["word " * 20], per="position").shape == (1, 12, 4)
    with pytest.raises(TypeError, match="Drop missing values"):
        concepts.transform(["fine", None])

    sentences = [text.split() for text in TEXTS]
    tagged = attach(pretrained, "distilbert", "distilbert.embeddings", split_into_words=True)
    tagged.fit(sentences, [[word.upper() for word in words] for words in sentences])
    assert all(prototype.label == prototype.excerpt.word.upper() for prototype in tagged.units[0].prototypes)


def test_tokenised_labels_are_a_translations_target(pretrained):
    concepts = attach(pretrained, "t5-decoder", "decoder.block.1")
    tokenizer, pairs = concepts.modality.tokenizer, list(zip(TEXTS, TEXTS[::-1], strict=True))
    rows = [dict(tokenizer(source, text_target=target)) for source, target in pairs]
    concepts.fit([row | {"labels": [*row["labels"], -100]} for row in rows])
    torch.testing.assert_close(concepts.transform(rows), concepts.transform(pairs))
    assert not concepts.units[0].label_counts
