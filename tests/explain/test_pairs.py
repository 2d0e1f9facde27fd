"""Pairs, texts and vectors on embedding models, against cosines from the models' own calls."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional

from netinterp_captum import LayerConceptGraph, Text, compare, minimal_flip, trace, write_report
from netinterp_captum.cli import main
from netinterp_captum.fitting.recovery import HeldOut
from netinterp_captum.model.resumption import Resumer
from tests.words import random_texts, word_tokenizer

TOKENIZER, TEXTS = word_tokenizer(), random_texts(160, shortest=3)
PAIRS = [("a b c d", "d j a"), ("e f g", "h i j h i")]
SIZE = {
    "vocab_size": 12,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


def transformer(kind="bert"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZE, intermediate_size=48, num_key_value_heads=2, initializer_range=0.2
    )
    return transformers.AutoModel.from_config(config).eval()


class LastToken(nn.Module):
    """It returns a bare tensor, as a classifier would."""

    def __init__(self):
        super().__init__()
        self.decoder = transformer("llama")

    def forward(self, input_ids, attention_mask):
        states = self.decoder(input_ids, attention_mask).last_hidden_state
        return states[torch.arange(len(states)), attention_mask.sum(1) - 1]


@pytest.fixture(scope="module")
def concepts():
    return LayerConceptGraph(transformer(), modality=Text(TOKENIZER)).fit(TEXTS)


@torch.no_grad()
def embed(model, text):
    inputs = TOKENIZER(text, return_tensors="pt")
    output = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
    return output[0] if torch.is_tensor(output) else output.last_hidden_state[0].mean(0)


def cosine(model, first, second):
    return float(functional.cosine_similarity(embed(model, first), embed(model, second), 0))


@pytest.mark.parametrize("make", [transformer, LastToken])
def test_a_pair_adds_up_to_the_cosine_of_its_own_embeddings(make):
    model = make()
    ledgers = LayerConceptGraph(model, modality=Text(TOKENIZER)).fit(TEXTS).explain(PAIRS)
    for (first, second), ledger in zip(PAIRS, ledgers, strict=True):
        expected = cosine(model, first, second)
        assert ledger.output == pytest.approx(expected, abs=1e-5)
        assert ledger.base + ledger.shares.sum() + ledger.remainder == pytest.approx(expected, abs=0.01)
        assert ledger.latent_shares.sum() == pytest.approx(ledger.shares.sum(), abs=1e-5)
        assert ledger.alignment.to_numpy().sum() == pytest.approx(expected, abs=1e-5)
        assert [list(words) for words in ledger.alignment.axes] == [first.split(), second.split()]


def test_the_order_of_a_pair_does_not_matter_and_single_texts_may_stand_between(concepts):
    one, single, other = concepts.explain([PAIRS[0], "a b", {"query": PAIRS[0][1], "passage": PAIRS[0][0]}])
    np.testing.assert_allclose(one.shares, other.shares, atol=1e-5)
    np.testing.assert_allclose(one.alignment.T, other.alignment, atol=1e-6)
    assert single.output == pytest.approx(1, abs=1e-5) and not hasattr(single, "alignment")


def test_shared_latents_are_those_with_codes_in_both_texts(concepts):
    (ledger,) = concepts.explain(PAIRS[:1])
    in_both = (concepts.codes(list(PAIRS[0]), of="latents").to_dense() > 0).all(0)
    assert sorted(ledger.shared.index) == in_both.nonzero()[:, 0].tolist() != []


def test_a_planted_synonym_is_aligned():
    class MeanOfWords(nn.Module):
        def __init__(self):
            super().__init__()
            meanings = torch.eye(12, 16)
            meanings[1], meanings[11] = 0, meanings[3]  # The blank means nothing, and "j" means "b".
            self.table = nn.Embedding.from_pretrained(meanings @ torch.linalg.qr(torch.randn(16, 16))[0])

        def forward(self, input_ids, attention_mask):
            return functional.normalize((self.table(input_ids) * attention_mask[..., None]).sum(1))

    torch.manual_seed(0)
    fitted = LayerConceptGraph(MeanOfWords(), "table", modality=Text(TOKENIZER)).fit(TEXTS)
    (ledger,) = fitted.explain([("a b c d", "e c f j")])
    expected = np.zeros((4, 4))
    expected[1, 3] = expected[2, 1] = 1 / 4
    np.testing.assert_allclose(ledger.alignment, expected, atol=1e-5)
    assert sorted(zip(ledger.matches["first"][:2], ledger.matches.second, strict=False)) == [
        ("b", "j"),
        ("c", "c"),
    ]
    assert "b ↔ j" in repr(ledger).splitlines()[-1]


def test_a_text_or_a_vector_is_a_target(concepts):
    model, (firsts, seconds) = concepts.forward_func, map(list, zip(*PAIRS, strict=True))
    vectors = 3 * torch.stack([embed(model, text) for text in seconds])
    for target in (seconds, vectors, vectors.numpy(), list(vectors)):
        outputs = [ledger.output for ledger in concepts.explain(firsts, target)]
        assert outputs == pytest.approx([cosine(model, *pair) for pair in PAIRS], abs=1e-5)
    ledgers = concepts.explain(firsts, vectors[0])
    assert ledgers[1].output == pytest.approx(cosine(model, firsts[1], seconds[0]), abs=1e-5)
    for target in (seconds[0], vectors[0]):
        shares = concepts.attribute(firsts, target=target)
        np.testing.assert_allclose(shares, [ledger.shares for ledger in ledgers], atol=1e-4)
    with pytest.raises(ValueError, match="has 5 numbers, but the model's embeddings have 32"):
        concepts.explain(firsts, vectors[0, :5])
    with pytest.raises(ValueError, match="0 or not finite"):
        concepts.explain(firsts, 0 * vectors[0])


def test_other_calls_explain_a_cosine_too(concepts, tmp_path):
    model, (first, second) = concepts.forward_func, PAIRS[0]
    expected = cosine(model, first, second)
    mixed = [PAIRS[0], "a b", PAIRS[1]]
    shares = [ledger.shares for ledger in concepts.explain(mixed)]
    np.testing.assert_allclose(concepts.attribute(mixed), shares, atol=1e-4)
    (result,) = compare(concepts, [first], second, methods=["concepts", "omission"])
    assert (result.output, result.features) == (pytest.approx(expected, abs=1e-5), first.split())
    assert result.scores["omission"][1] == pytest.approx(
        expected - cosine(model, "a [UNK] c d", second), abs=1e-5
    )
    assert repr(second) in str(minimal_flip(concepts, [first], second))
    assert trace([concepts], first, second).output == pytest.approx(expected, abs=1e-5)
    page = write_report(concepts, tmp_path / "report.html", examples=PAIRS[:1]).read_text()
    assert "the cosine" in page and "↔" in page


def test_calls_without_a_result_for_a_pair_refuse_it(concepts):
    by_features = [partial(call, concepts) for call in (compare, minimal_flip, trace)]
    for call in (
        concepts.transform,
        concepts.codes,
        partial(concepts.attribute, per="position"),
        *by_features,
    ):
        with pytest.raises(ValueError, match="reads one text at a time"):
            call(PAIRS[:1])
    with pytest.raises(ValueError, match="takes no target"):
        concepts.explain(PAIRS, "a b")


@pytest.mark.parametrize("facts", [None, {"task": "embedding"}])
def test_a_fit_on_pairs_is_the_fit_on_their_texts(concepts, facts):
    pairs = list(zip(TEXTS[::2], TEXTS[1::2], strict=True))
    fitted = LayerConceptGraph(concepts.forward_func, modality=Text(TOKENIZER), facts=facts).fit(pairs)
    torch.testing.assert_close(fitted.transform(TEXTS[:5]), concepts.transform(TEXTS[:5]))


def test_recovered_is_the_explained_variance_of_the_cosines(concepts):
    model, fit, texts = concepts.forward_func, concepts.fitted, random_texts(12, seed=1)

    def cosines():
        embeddings = functional.normalize(torch.stack([embed(model, text) for text in texts]))
        return (embeddings @ embeddings.T)[np.triu_indices(len(texts), 1)]

    intact, dictionary = cosines(), fit.units.dictionary.select(range(len(fit.units) // 2))
    with concepts.layer.register_forward_hook(lambda *call: dictionary.reconstruction(call[-1])):
        expected = r2_score(intact, cosines())
    recovery = HeldOut(Resumer(fit.reader), fit.feed(texts), np.arange(len(texts))).measure(dictionary)
    assert recovery.recovered == pytest.approx(expected, abs=1e-3) and expected < 0.99


@pytest.fixture
def sentence_transformer(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    stack = [
        modules.Transformer(str(tmp_path), max_seq_length=7),
        modules.Pooling(32, "max"),
        modules.Dense(32, 24),
    ]
    return SentenceTransformer(modules=stack, device="cpu", truncate_dim=20)


def test_a_sentence_transformer_keeps_its_pooling_and_its_limits(sentence_transformer, tmp_path):
    model, pair = sentence_transformer, ("a b c d e f g h i", "j a b")
    expected = float(model.similarity(*model.encode(list(pair))))
    LayerConceptGraph(model).fit(TEXTS).save(tmp_path / "fit.safetensors")
    with pytest.warns(UserWarning, match="longer than 7 tokens"):
        (ledger,) = LayerConceptGraph.load(tmp_path / "fit.safetensors", model).explain([pair])
    assert ledger.output == pytest.approx(expected, abs=1e-5) and ledger.adds_up
    assert ledger.alignment.shape == (7, 3)


def test_the_command_line_keeps_a_sentence_encoders_pooling(sentence_transformer, tmp_path, capsys):
    folder, data, fit = tmp_path / "encoder", tmp_path / "texts.txt", str(tmp_path / "fit")
    sentence_transformer.save(str(folder), create_model_card=False)
    data.write_text("\n".join(TEXTS[:40]))

    def output():
        capsys.readouterr()
        assert main(["explain", str(folder), fit, PAIRS[0][0], "--pair", PAIRS[0][1], "--json"]) == 0
        return json.loads(capsys.readouterr().out)["output"]

    assert main(["fit", str(folder), str(data), "--layer", "encoder.layer.1", "--save", fit]) == 0
    model = type(sentence_transformer)(str(folder), device="cpu")
    assert output() == pytest.approx(float(model.similarity(*model.encode(list(PAIRS[0])))), abs=1e-5)
    LayerConceptGraph(transformer(), modality=Text(TOKENIZER)).fit(TEXTS[:40]).save(fit)
    assert output() == pytest.approx(cosine(transformer(), *PAIRS[0]), abs=1e-5)

    modules = folder / "modules.json"
    modules.write_text(json.dumps([*json.loads(modules.read_text()), {"type": "my_code.Pooling"}]))
    assert main(["layers", str(folder)]) == 1 and "code of its own" in capsys.readouterr().err


def test_a_default_prompt_is_not_left_out_in_silence(sentence_transformer):
    sentence_transformer.prompts, sentence_transformer.default_prompt_name = {"query": "j j "}, "query"
    with pytest.raises(ValueError, match="the prompt 'j j '"):
        LayerConceptGraph(sentence_transformer).fit(TEXTS)
