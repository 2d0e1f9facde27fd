"""Tags, structures and generated tokens as targets; substitutes; interventions during generation."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from captum.attr import LayerGradientXActivation
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from netinterp_captum import (
    GraphCommunities,
    LayerConceptGraph,
    Structured,
    Substitutes,
    Tag,
    Text,
    Token,
    Versus,
    compare,
    intervene,
)

WORDS = "we flew to paris rome and they went home by train".split()  # noqa: SIM905
VOCABULARY = ["[PAD]", "[UNK]", "[MASK]", "[END]", "##ward", *WORDS]
TEXT = "we flew homeward by train"
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 6)) for seed in range(80)]


def tokenizer(template="$A"):
    core = Tokenizer(models.WordPiece({word: i for i, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("[END]", 3)])
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[END]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def ids(text):
    return torch.tensor([[VOCABULARY.index(token) for token in text.split()]])


def bert(kind):
    torch.manual_seed(0)
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "initializer_range": 0.5}
    return kind(transformers.DistilBertConfig(vocab_size=len(VOCABULARY), num_labels=3, **sizes)).eval()


@pytest.fixture(scope="module")
def tagger():
    model, text = bert(transformers.DistilBertForTokenClassification), Text(tokenizer("[END] $A [END]"))
    return model, LayerConceptGraph(model, "distilbert.transformer.layer.0.ffn.lin1", modality=text).fit(
        TEXTS
    )


@pytest.fixture(scope="module")
def causal():
    torch.manual_seed(0)
    sizes = {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "initializer_range": 0.5,
        "bos_token_id": 3,
        "eos_token_id": 3,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(VOCABULARY), **sizes)).eval()
    return model, LayerConceptGraph(model, "transformer.h.0.mlp.act", modality=Text(tokenizer())).fit(TEXTS)


@pytest.fixture(scope="module", params=["encoder.block.0.layer.1", "decoder.block.0.layer.2"])
def translator(request):
    torch.manual_seed(0)
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(VOCABULARY), **sizes)
    )
    concepts = LayerConceptGraph(model.eval(), request.param, modality=Text(tokenizer("$A [END]")))
    return model, concepts.fit(list(itertools.pairwise(TEXTS)))


def test_a_tag_is_read_at_its_words_first_token(tagger):
    model, concepts = tagger
    tokens = ids("[END] we flew home ##ward by train [END]")
    logits = model(tokens).logits[0, 5]
    without = model(ids("[END] we flew [MASK] [MASK] by train [END]")).logits[0, 5]
    result = compare(concepts, [TEXT], Tag(3))[0]
    assert result.output == pytest.approx(logits.max().item(), abs=1e-5) and result.direction == 1
    assert result.scores["omission"][2] == pytest.approx((logits - without)[logits.argmax()].item(), abs=1e-5)
    method = LayerGradientXActivation(lambda x: model(x).logits, model.get_input_embeddings())
    each = method.attribute(tokens, target=(5, int(logits.argmax())))[0].sum(1).tolist()
    np.testing.assert_allclose(
        result.scores["gradient_x_input"], [*each[1:3], sum(each[3:5]), *each[5:7]], atol=1e-4
    )
    assert compare(concepts, [TEXT], Tag(3, int(logits.argmin())), methods="random")[0].direction == -1
    assert compare(concepts, [TEXT], methods="random")[0].output == pytest.approx(
        -model(tokens).logits[0, [1, 2, 3, 5, 6]].topk(2).values.diff().sum().item(), abs=1e-4
    )


@pytest.mark.parametrize("marginal", [False, True])
def test_a_crf_against_all_its_paths(marginal):
    torch.manual_seed(2)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
    moves, sentences = torch.randn(3, 3) / 2, torch.randint(1, 9, (100, 4))
    concepts = LayerConceptGraph(model, "2").fit(sentences)

    def sweep(emissions, reduce):
        table = [emissions[:, 0]]
        for step in emissions.unbind(1)[1:]:
            table.append(reduce(table[-1][:, :, None] + moves, 1) + step)
        return table

    def viterbi(emissions, batch):
        *earlier, last = sweep(emissions, torch.amax)
        path = [last.argmax(1)]
        for best in reversed(earlier):
            path.insert(0, (best + moves.T[path[0]]).argmax(1))
        return torch.stack(path, 1)[:, -1:] if marginal else torch.stack(path, 1)

    def log_probability(emissions, batch, tags):
        last = sweep(emissions, torch.logsumexp)[-1]
        if marginal:
            return last.log_softmax(1).gather(1, tags)
        total = emissions.gather(2, tags[..., None]).sum((1, 2)) + moves[tags[:, :-1], tags[:, 1:]].sum(1)
        return total - last.logsumexp(1)

    paths = torch.tensor(list(itertools.product(range(3), repeat=4)))
    parts = paths[:, -1:] if marginal else paths

    def brute(sentence):
        totals = model(sentence)[torch.arange(4), paths].sum(1) + moves[paths[:, :-1], paths[:, 1:]].sum(1)
        return totals.detach().log_softmax(0)

    results = compare(concepts, sentences[:4], Structured(viterbi, log_probability))
    for sentence, result in zip(sentences, results, strict=False):
        agree = (parts == parts[brute(sentence).argmax()]).all(1)
        values = [brute(sentence * keep)[agree].logsumexp(0) for keep in 1 - torch.eye(5, 4, dtype=int)]
        np.testing.assert_allclose(result.scores["omission"], values[4] - torch.stack(values[:4]), atol=1e-4)
        blank = brute(0 * sentence)[agree].logsumexp(0)
        assert result.scores["integrated_gradients"].sum() == pytest.approx(
            float(values[4] - blank), abs=1e-3
        )
        order = torch.from_numpy(result.rankings["omission"])
        flips = (
            k / 4 for k in range(1, 5) if not agree[brute(sentence.index_fill(0, order[:k], 0)).argmax()]
        )
        np.testing.assert_equal(result.switching_points["omission"], next(flips, np.nan))
    assert results.summary().never_flipped["omission"] < 4


def test_a_function_flips_at_its_threshold(concepts, network):
    def margin(logits, batch):
        return logits[:, 0] - logits[:, 1]

    values = margin(network[0](network[1][:8]), None)
    results = compare(concepts, network[1][:8], margin, methods="omission", threshold=values.mean().item())
    for result, value in zip(results, values - values.mean(), strict=True):
        crossed = np.flatnonzero((result.deletion["omission"] - values.mean().item()) * value.item() < 0)
        assert (result.target, result.direction) == ("margin", value.sign())
        np.testing.assert_equal(result.switching_points["omission"], np.append(crossed, np.nan)[0] / 4)


def test_a_causal_models_token(causal):
    model, concepts = causal
    expected = model(ids("we flew home ##ward by train")).logits[0].log_softmax(1).detach()
    targets = [Token(), "rome", Token(position=4)]
    best, named, inner = compare(concepts, [TEXT] * 3, targets)
    assert best.target == f"token {VOCABULARY[expected[-1].argmax()]!r}" and inner.target == "token 'by'"
    values = expected[-1].max(), expected[-1, ids("rome").item()], expected[3, ids("by").item()]
    np.testing.assert_allclose([best.output, named.output, inner.output], values, atol=1e-5)
    for method in ("omission", "concepts", "integrated_gradients"):
        assert inner.scores[method][:3].all()
        np.testing.assert_allclose(inner.scores[method][3:], 0, atol=1e-5)


def test_targets_of_texts_of_unequal_length_in_one_batch(causal):
    concepts, texts = causal[1].refit(GraphCommunities(directions=False)), [TEXT, "they went"]
    for method in ("code", "gradient"):
        alone = torch.cat([concepts.attribute([text], target=Token(), method=method) for text in texts])
        torch.testing.assert_close(
            concepts.attribute(texts, target=Token(), method=method), alone, atol=1e-4, rtol=0
        )
    leading = compare(concepts, texts[1:], Token(), methods=("concepts", {"n_steps": 4}))[0].units[0]
    assert leading.contribution == pytest.approx(alone[1, leading.index].item(), abs=1e-4)


def test_an_encoder_decoder_models_token(translator):
    model, concepts = translator

    def value(source):
        logits = model(ids(source), labels=ids("they went home [END]")).logits
        return logits[0, 1].log_softmax(0)[ids("went")].item()

    result = compare(concepts, [("we flew", "they went home")], Token(position=1))[0]
    assert (result.features, result.target) == (["we", "flew"], "token 'went'")
    assert result.scores["omission"][0] == pytest.approx(
        value("we flew [END]") - value("[MASK] flew [END]"), abs=1e-5
    )
    assert not result.flags
    first = model.generate(ids("we flew [END]"), max_new_tokens=1)[0, 1]
    assert compare(concepts, ["we flew"], methods="random")[0].target.startswith(
        f"token {VOCABULARY[first]!r} over"
    )


def test_tokens_by_name(causal):
    model, concepts = causal
    texts = [TEXT, "they went"]
    logits = [model(ids(text)).logits[0, -1].detach() for text in ("we flew home ##ward by train", texts[1])]
    rome, paris = ids("rome paris")[0]
    ledgers = concepts.explain(texts, Versus("rome", "paris"))
    np.testing.assert_allclose([x.output for x in ledgers], [x[rome] - x[paris] for x in logits], atol=1e-5)
    assert ledgers[0].target == "token 'rome' over token 'paris'"
    shares = concepts.attribute(texts, target=Versus("rome", "paris"))
    np.testing.assert_allclose(shares, [ledger.shares for ledger in ledgers], atol=1e-4)
    with pytest.raises(ValueError, match=r"no token 'pariss'. Did you mean 'paris'"):
        concepts.explain(texts, "pariss")


def test_a_masked_language_model_names_the_token_at_its_mask():
    model = bert(transformers.DistilBertForMaskedLM)
    concepts = LayerConceptGraph(model, "distilbert.transformer.layer.0", modality=Text(tokenizer())).fit(
        TEXTS
    )
    expected = model(ids("we [MASK] to rome")).logits[0, 1].log_softmax(0)[ids("flew").item()].item()
    assert concepts.explain(["we [MASK] to rome"], "flew")[0].output == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="2 masks"):
        concepts.explain(["we [MASK] to [MASK]"], "flew")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Tag(5), "5 words"),
        (Token("homeward"), "2 tokens"),
        (Token(99), "16 token ids"),
        (Token(position=0), "Nothing comes before"),
        (1, r"a tuple \(position, class\)"),
    ],
)
def test_bad_targets_are_named(target, message, causal):
    with pytest.raises(ValueError, match=message):
        compare(causal[1], [TEXT], target)


def generations(model, concepts):
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "output_logits": True,
        "return_dict_in_generate": True,
    }

    def logits(use_cache):
        return torch.cat(model.generate(ids("we flew to"), use_cache=use_cache, **options).logits)

    before = logits(True)
    with intervene(concepts, ablate=[0], steer={1: 0.5}):
        cached, uncached = logits(True), logits(False)
    torch.testing.assert_close(cached, uncached, atol=1e-4, rtol=0)
    assert ((cached - before).abs().amax(1) > 1e-2).all() and torch.equal(logits(True), before)


def test_interventions_in_cached_generation(causal, translator):
    generations(*causal)
    generations(*translator)


def test_a_substitute_is_the_likeliest_other_word(tagger):
    model, concepts = tagger
    filler = bert(transformers.DistilBertForMaskedLM)
    likely = filler(ids("[END] we [MASK] home ##ward by train [END]")).logits[0, 2].argsort(descending=True)
    word = next(VOCABULARY[token] for token in likely if VOCABULARY[token] in set(WORDS) - {"flew"})
    result = compare(concepts, [TEXT], Tag(0, 1), removal=Substitutes(filler))[0]
    replaced = model(ids(f"[END] we {word} home ##ward by train [END]")).logits[0, 1, 1].item()
    assert result.scores["omission"][1] == pytest.approx(result.output - replaced, abs=1e-5)
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        compare(concepts, [TEXT], Tag(0), methods="lime", removal=Substitutes(filler))
    assert (torch.cat(seen)[:, 1:-1] > 3).all() and (torch.cat(seen) != seen[0])[:, 1:-1].any(0).all()
    with pytest.raises(ValueError, match="AutoModelForMaskedLM"):
        compare(concepts, [TEXT], removal=Substitutes(model))
