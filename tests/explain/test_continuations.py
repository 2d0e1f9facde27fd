"""Continuations, against the model's own generation and loss, and against explaining one token at a time."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import (
    Continuation,
    LayerConceptGraph,
    Site,
    Text,
    Token,
    compare,
    intervene,
    minimal_flip,
)
from netinterp_captum.model.prefix import Prefix
from tests.explain.test_sequences import TEXTS, VOCABULARY, WORDS, bert, causal, ids, tokenizer, translator  # noqa: F401
from tests.zoo import Net

# ruff: noqa: F811
PROMPT, PROMPT_TOKENS = "we flew homeward by", "we flew home ##ward by"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SIZES |= {"vocab_size": len(VOCABULARY), "initializer_range": 0.4, "pad_token_id": 0}
SIZES |= {"bos_token_id": 3, "eos_token_id": 3}


def log_probabilities(model, prompt, continuation):
    tokens = ids(continuation)[0]
    logits = model(ids(f"{prompt} {continuation}")).logits[0, -len(tokens) - 1 : -1]
    return logits.log_softmax(1)[range(len(tokens)), tokens].detach().numpy()


def fitted(model, layer=None, **options):
    return LayerConceptGraph(model, layer, modality=Text(tokenizer()), **options).fit(TEXTS[:40])


def test_each_token_has_the_ledger_that_it_would_get_alone(causal):
    (model, concepts), prompt = causal, "we flew home by"
    (why,) = concepts.explain([prompt], Continuation(" train to rome"))
    expected = log_probabilities(model, prompt, "train to rome")
    assert why.tokens == ["train", "to", "rome"] and why.output == pytest.approx(expected.sum(), abs=1e-4)
    np.testing.assert_allclose([ledger.output for ledger in why.ledgers], expected, atol=1e-4)
    prefixes = [prompt, f"{prompt} train", f"{prompt} train to"]
    for ledger, alone in zip(why.ledgers, concepts.explain(prefixes, why.tokens), strict=True):
        np.testing.assert_allclose(ledger.position_shares, alone.position_shares, atol=1e-3)
        assert ledger.title == alone.title and ledger.latent_sources == alone.latent_sources != {}
        assert [entry.where for entry in ledger.entries()] == [entry.where for entry in alone.entries()]
    assert pickle.loads(pickle.dumps(why)).ledgers[2].output == why.ledgers[-1].output


def test_a_column_blends_the_balanced_gradient_with_deletions(causal):
    (model, concepts), words = causal, ["we", "flew", "home ##ward", "by"]
    (why,) = concepts.explain([PROMPT], Continuation(" train to"))
    table = why.to_dataframe()
    assert (table.index.tolist(), table.columns.tolist()) == (PROMPT.split(), ["train", "to"])
    for place, (before, token) in enumerate([("", "train"), (" train", "to")]):
        chosen = VOCABULARY.index(token)
        blank = model(ids("[MASK] " * 5 + before)).logits[0, -1].detach().softmax(0)
        rivals = blank.index_fill(0, torch.tensor(chosen), 0) / (1 - blank[chosen])

        def lead(output, batch, chosen=chosen, rivals=rivals):
            return output.logits[:, -1, chosen] - output.logits[:, -1] @ rivals

        expected = compare(concepts, [PROMPT + before], lead, methods="balanced")[0].scores["balanced"][:4]
        loss = max(0.1, why.log_probabilities[place] - float(blank[chosen].log()))
        expected *= loss / abs(expected).sum()
        for word in range(4):
            rest = " ".join(words[:word] + words[word + 1 :]) if word else "[MASK] flew home ##ward by"
            without = log_probabilities(model, rest, "train to")[place]
            limit = 1.5 * abs(expected[word])
            expected[word] = (
                expected[word] + np.clip(why.log_probabilities[place] - without, -limit, limit)
            ) / 2
        np.testing.assert_allclose(table[token], expected * loss / abs(expected).sum(), atol=1e-3)


def test_a_long_prompts_table_is_the_same_with_and_without_the_models_cache(causal, monkeypatch):
    model, concepts = causal
    prompt, lengths = " ".join([*TEXTS[:8], PROMPT]), []
    with model.transformer.ln_f.register_forward_hook(lambda *call: lengths.append(call[2].shape[1])):
        (cached,) = concepts.explain([prompt], Continuation(" train to"))
    monkeypatch.setattr(Prefix, "of", lambda *_: None)
    (whole,) = concepts.explain([prompt], Continuation(" train to"))
    assert any(2 < length < 40 for length in lengths)
    np.testing.assert_allclose(cached.scores, whole.scores, atol=1e-4)


def test_a_first_word_that_only_holds_a_decoders_bias_gets_no_credit(causal):
    """The first position reads as one vector whichever token stands there, but the gradient passes."""
    model = copy.deepcopy(causal[0])

    def park(_, __, vectors):
        return torch.cat(
            [vectors[:, :1] - vectors[:, :1].detach() + 1.0 * (torch.arange(16) % 3), vectors[:, 1:]], 1
        )

    model.transformer.drop.register_forward_hook(park)
    concepts = fitted(model, "transformer.h.0", facts={"input_gradient": True})
    (result,) = compare(concepts, [PROMPT], "train", methods=["concepts", "balanced", "gradient_x_input"])
    assert abs(result.scores["gradient_x_input"][0]) > 0.01
    for scores in (result.scores["balanced"], result.by_unit().abs().sum(axis=1).to_numpy()):
        assert abs(scores[0]) < 1e-4 < abs(scores[1:]).min()


def test_a_columns_size_is_what_its_token_loses_without_the_prompt(causal):
    model, concepts = causal
    (why,) = concepts.explain([PROMPT], Continuation(max_new_tokens=4))
    written = " ".join(VOCABULARY[token] for token in why.token_ids)
    losses = why.log_probabilities - log_probabilities(model, "[MASK] " * 5, written)
    assert losses.max() > 1
    np.testing.assert_allclose(abs(why.scores).sum(0), losses.clip(min=0.1), atol=1e-4)


def test_the_tokens_share_the_forward_passes(causal):
    model, concepts = causal

    def n_rows(text):
        rows = []
        with model.lm_head.register_forward_hook(
            lambda _, __, output: rows.append(len(output) * output.requires_grad)
        ):
            list(concepts.explain([PROMPT], Continuation(text), n_steps=9)[0].ledgers)
        return sum(rows)

    assert n_rows(" train to rome and paris") == n_rows(" train")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama", {"num_key_value_heads": 1}),
        ("Gemma2", {"num_key_value_heads": 1, "head_dim": 8}),
        ("GPTNeoX", {}),
        ("Bloom", {}),
    ],
)
def test_generated_tokens_are_the_models_own(kind, options):
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(
        getattr(transformers, f"{kind}Config")(**SIZES, **options)
    )
    model.generation_config.do_sample = True
    concepts = fitted(model)
    results = concepts.explain([PROMPT, "they"], Continuation(max_new_tokens=4))
    assert model.training
    for why, prompt in zip(results, [PROMPT_TOKENS, "they"], strict=True):
        written = model.eval().generate(ids(prompt), do_sample=False, max_new_tokens=4)[
            0, len(prompt.split()) :
        ]
        assert why.token_ids == written.tolist() and why.scores.shape == (len(why.words), len(written))
        expected = log_probabilities(model, prompt, " ".join(VOCABULARY[token] for token in written))
        np.testing.assert_allclose([ledger.output for ledger in why.ledgers], expected, atol=1e-4)
        assert all(ledger.adds_up for ledger in why.ledgers) and why.scores[1:].all()


def test_a_model_without_generate_or_a_gradient_at_its_input(causal):
    model = causal[0]
    wrapped = Net(lambda net, input_ids, **_: net.inner(input_ids).logits, inner=model)
    concepts = fitted(wrapped, "inner.transformer.h.0", facts={"input_gradient": False, "task": "next_token"})
    (why,) = concepts.explain([PROMPT], Continuation(max_new_tokens=3))
    assert why.token_ids == model.generate(ids(PROMPT_TOKENS), max_new_tokens=3)[0, 5:].tolist()
    written = " ".join(VOCABULARY[token] for token in why.token_ids)
    without = log_probabilities(model, "we flew [MASK] [MASK] by", written)
    np.testing.assert_allclose(why.scores[2], why.log_probabilities - without, atol=1e-4)


def test_an_encoder_decoder_model(translator):
    model, concepts = translator
    labels = ids("they went home")
    expected = (
        model(ids("we flew [END]"), labels=labels).logits[0].log_softmax(1)[range(3), labels[0]].detach()
    )
    pair = ("we flew", "they went home")
    (why,) = concepts.explain([pair], Continuation())
    assert why.to_dataframe().equals(concepts.explain([pair[0]], Continuation(pair[1]))[0].to_dataframe())
    assert (why.words, why.tokens) == (["we", "flew"], pair[1].split())
    np.testing.assert_allclose([ledger.output for ledger in why.ledgers], expected, atol=1e-4)
    np.testing.assert_allclose(
        why.ledgers[1].shares, concepts.explain([pair], Token(position=1))[0].shares, atol=1e-3
    )
    assert concepts.explain([pair])[0].output == pytest.approx(expected.sum().item(), abs=1e-4)
    (generated,) = concepts.explain([pair[0]], Continuation(max_new_tokens=3))
    assert generated.token_ids == model.generate(ids("we flew [END]"), max_new_tokens=3)[0, 1:].tolist()


def test_a_chat_is_answered_or_its_last_answer_is_explained(causal):
    model, chatty = causal[0], tokenizer()
    chatty.chat_template = (
        "{% for m in messages %}{{ m.content }} [END] {% endfor %}{{ 'and' if add_generation_prompt }}"
    )
    concepts = LayerConceptGraph(model, "transformer.h.0", modality=Text(chatty)).fit(TEXTS[:40])
    chat = [{"role": "user", "content": "we flew"}]
    (why,) = concepts.explain([chat], Continuation(max_new_tokens=3))
    assert why.token_ids == model.generate(ids("we flew [END] and"), max_new_tokens=3)[0, 4:].tolist()
    assert why.title.endswith(" for 'we flew'?") and why.ledgers[0].title.endswith(" for 'we flew'?")
    assert why.ledgers[1].text == f"we flew ‖ {why.tokens[0]}"
    answered = [*chat, {"role": "assistant", "content": "went home"}]
    expected = log_probabilities(model, "we flew [END] and", "went home")
    np.testing.assert_allclose(
        concepts.explain([answered], Continuation())[0].log_probabilities, expected, atol=1e-4
    )
    assert concepts.explain([answered])[0].output == pytest.approx(expected.sum(), abs=1e-4)


def test_a_pair_and_a_string_of_several_tokens_mean_the_whole_continuation(causal):
    model, concepts = causal
    prompts, texts = [PROMPT, "they"], [" train to rome", " went home"]
    pairs = list(zip(prompts, texts, strict=True))
    expected = [log_probabilities(model, *pair).sum() for pair in [(PROMPT_TOKENS, texts[0]), pairs[1]]]
    ledgers = concepts.explain(prompts, texts)
    assert ledgers[1].title == "Why the continuation 'went home' for 'they'?"
    for results in (ledgers, concepts.explain(pairs), compare(concepts, pairs, methods="random")):
        np.testing.assert_allclose([result.output for result in results], expected, atol=1e-4)
    np.testing.assert_allclose(concepts.attribute(pairs), [ledger.shares for ledger in ledgers], atol=1e-3)
    assert minimal_flip(concepts, pairs[:1])[0].features == PROMPT.split()
    (result,) = compare(concepts, [PROMPT], texts[0], methods=["omission", "integrated_gradients"])
    without = log_probabilities(model, "we [MASK] home ##ward by", texts[0]).sum()
    assert result.features == PROMPT.split()
    assert result.scores["omission"][1] == pytest.approx(expected[0] - without, abs=1e-4)
    blank = log_probabilities(model, "[MASK] " * 5, texts[0]).sum()
    assert result.scores["integrated_gradients"].sum() == pytest.approx(expected[0] - blank, abs=0.1)


def test_the_layer_may_be_the_input_of_the_head(causal):
    model = causal[0]
    (why,) = fitted(model, Site("lm_head", use_input=True)).explain([PROMPT], Continuation(" train to"))
    assert [ledger.position_shares.any(1).nonzero()[0].tolist() for ledger in why.ledgers] == [[4], [5]]


def test_a_padded_prompt_is_continued_from_its_text(causal):
    model, concepts = causal
    padded = {"input_ids": ids("we flew [PAD] [PAD]")[0], "attention_mask": torch.tensor([1, 1, 0, 0])}
    (why,) = concepts.explain([padded], Continuation(" to rome"))
    np.testing.assert_allclose(
        why.log_probabilities, log_probabilities(model, "we flew", "to rome"), atol=1e-4
    )


def test_a_line_names_the_word_that_made_its_latent_fire():
    """Every position holds a copy of the second word and nothing else, and the output reads the last."""
    torch.manual_seed(0)

    def run(net, input_ids, **_):
        vectors = net.table(input_ids)
        return net.head(net.moved(vectors[:, 1:2].expand_as(vectors))[:, -1])

    model = Net(run, table=nn.Embedding(len(VOCABULARY), 16), moved=nn.Linear(16, 16), head=nn.Linear(16, 2))
    ledgers = fitted(model, "moved").explain(["we flew to rome", "they went by train"])
    for ledger, where in zip(ledgers, ["rome (because of flew)", "train (because of went)"], strict=True):
        assert ledger.entries()[0].where == where and where in repr(ledger)


def test_top_words_raise_the_target_even_if_it_was_not_predicted(causal):
    concepts = causal[1]
    for word in WORDS:  # Until some words raise an unpredicted token and others lower it.
        (result,) = compare(concepts, [PROMPT], word, methods="balanced")
        (why,) = concepts.explain([PROMPT], Continuation(word))
        if result.direction == -1 and all(
            x.min() < 0 < x.max() for x in (why.scores, result.scores["balanced"])
        ):
            break
    assert result.direction == -1
    for line, table in [(repr(why).splitlines()[2], why), (repr(result).splitlines()[3], result)]:
        scores, printed = table.to_dataframe().iloc[:, 0], line.replace(",", "").split()[2:]
        assert (
            scores.min() < 0 < scores.max() and scores.idxmax() in printed and scores.idxmin() not in printed
        )


def test_ledgers_that_are_read_after_the_model_has_changed_are_refused(causal):
    concepts = causal[1]
    with intervene(concepts, steer={0: 5.0}):
        (why,) = concepts.explain([PROMPT], Continuation(" train to"))
        assert why.ledgers[0].output == pytest.approx(why.log_probabilities[0], abs=1e-4)
    with pytest.raises(RuntimeError, match="before the model changes"):
        copy.copy(why).ledgers[1]


@pytest.mark.parametrize(
    ("example", "target", "message"),
    [
        (PROMPT, Continuation(""), "has no tokens"),
        ("", Continuation(), "prompt has no tokens"),
        (PROMPT, " to london", "cannot write"),
        ((PROMPT, " train"), Continuation(" rome"), "Pass one"),
        (PROMPT, Continuation(max_new_tokens=2000), "at most 1024 tokens"),
        (PROMPT, [Continuation(), "rome"], "every target"),
    ],
)
def test_mistakes_are_named(causal, example, target, message):
    with pytest.raises(ValueError, match=message):
        causal[1].explain([example] * 2, target)


def test_a_classifier_writes_nothing_and_a_pooled_layer_has_sources():
    concepts = fitted(bert(transformers.DistilBertForSequenceClassification), "pre_classifier")
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        concepts.explain([PROMPT], Continuation())
    assert concepts.explain(["we flew to rome"])[0].entries()[0].where.startswith("(because of ")
