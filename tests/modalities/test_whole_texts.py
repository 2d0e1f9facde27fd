"""All that a record, a chat or a tokenizer gives reaches the model, or is refused."""

import pytest
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from tokenizers import processors

from netinterp_captum import SVD, BagOfWords, LayerConceptGraph, Text, Token, compare
from netinterp_captum.model.model import Model
from tests.words import LETTERS, random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer", "ignore:Some texts are longer")
TEMPLATE = "{% for x in messages %}{{ x.content }} {% endfor %}{% if add_generation_prompt %}j{% endif %}"
LONG = "a b c d e f g h i j a b"


def read_by_the_model(modality, example):
    return modality.tokenizer.decode(modality.encode([example])["input_ids"][0])


@pytest.fixture(scope="module")
def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 13, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=None, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


def fit(gpt, data, modality):
    return LayerConceptGraph(gpt, "transformer.h.0", modality=modality, discovery=SVD(3)).fit(data)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Hypothesis": "c", "Premise": "a b", "idx": 3}, "a b c"),
        ({"sentence": "c", "question": "a b"}, "a b c"),
        ({"text": "a b", "text_pair": None}, "a b"),
        ({"text": "a b", "id": "x7", "label_text": "very good", "author": "A. Writer", "code": "q1"}, "a b"),
    ],
)
def test_a_records_texts(record, expected):
    assert read_by_the_model(Text(word_tokenizer()), record) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"text": "a b", "title": "c"},
        {"text": "a b", "reply": "c d"},
        {"text": "a b", "endings": ["c d", "e f"]},
        {"sentence1": "a", "sentence2": "b", "sentence3": "c"},
    ],
)
def test_a_further_text_is_refused(record):
    with pytest.raises(ValueError, match="would not reach the model"):
        Text(word_tokenizer()).encode([record])


def test_a_bag_of_words_takes_no_pair_and_keeps_float64():
    vectorizer = TfidfVectorizer().fit(["good film", "bad film"])
    modality = BagOfWords(vectorizer).bind(Model(torch.nn.Linear(3, 2).double()))
    assert modality.encode(["good film"]).tolist() == vectorizer.transform(["good film"]).toarray().tolist()
    with pytest.raises(ValueError, match="holds a pair"):
        modality.encode([{"question": "good", "sentence": "film"}])


def test_all_of_a_chat_is_read_or_refused():
    modality, chat = (
        Text(word_tokenizer()),
        [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}],
    )
    tools = [{"name": "c"}]
    modality.tokenizer.chat_template = "{% for x in tools or [] %}{{ x.name }} {% endfor %}" + TEMPLATE
    assert read_by_the_model(modality, {"messages": chat, "tools": tools, "prompt": "b"}) == "c a b j"
    modality.tokenizer.chat_template = "{{ messages[-1].content }}"
    for example, message in [
        (chat, "leaves out the system message"),
        ({"messages": chat[1:], "tools": tools}, "leaves out the tools"),
        ({"messages": chat[1:], "system": "a"}, "would not reach the model"),
        ([{"role": "user", "content": [{"type": "image"}]}], "passes only text"),
    ]:
        with pytest.raises(ValueError, match=message):
            modality.encode([example])


def test_a_chat_keeps_its_end_on_any_model_and_other_texts_their_start():
    modality = Text(word_tokenizer(), max_length=4)
    modality.tokenizer.chat_template = TEMPLATE
    assert read_by_the_model(modality, [{"role": "user", "content": LONG}]) == "j a b j"
    assert read_by_the_model(modality, LONG) == "a b c d"


@pytest.mark.parametrize("start", [[], ["[BOS]"]])
def test_a_long_prompt_keeps_its_end_and_its_start_token(gpt, start):
    tokenizer = word_tokenizer((*LETTERS, "[BOS]"))
    if start:
        tokenizer.add_special_tokens({"bos_token": "[BOS]"})
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "[BOS] $A", special_tokens=[("[BOS]", 12)]
        )
    concepts = fit(gpt, random_texts(30), Text(tokenizer))
    words = LONG.split()[len(start) - 8 :]
    with pytest.warns(UserWarning, match="keeps its end"):
        (result,) = compare(concepts, [LONG], Token(5), methods=["omission"])
    logits = gpt(torch.tensor([tokenizer.convert_tokens_to_ids(start + words)])).logits.detach()
    assert list(result.features) == words
    assert result.output == pytest.approx(float(logits[0, -1].log_softmax(0)[5]), abs=1e-4)


def test_tags_stay_with_their_words_when_the_start_is_cut(gpt):
    sentences = [text.split() for text in random_texts(30, shortest=9)]
    modality = Text(word_tokenizer(), split_into_words=True)
    concepts = LayerConceptGraph(gpt, "transformer.h.0", modality=modality, discovery=SVD(3))
    prototypes = concepts.fit(sentences, [list(map(str.upper, x)) for x in sentences]).units[0].prototypes
    assert prototypes and all(x.label == x.excerpt.word.upper() for x in prototypes)


@pytest.mark.parametrize("has_modality", [True, False])
def test_left_padding_gives_what_generate_gives(gpt, has_modality):
    tokenizer = word_tokenizer()
    batch = tokenizer(random_texts(24), padding=True, padding_side="left", return_tensors="pt")
    batch = {key: batch[key] for key in ("input_ids", "attention_mask")}
    concepts = fit(gpt, batch, Text(tokenizer) if has_modality else None)
    generated = gpt.generate(
        **batch, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, pad_token_id=0
    )
    padded = concepts.explain({key: values[:3] for key, values in batch.items()}, Token(5))
    expected = generated.logits[0][:3].log_softmax(1)[:, 5].tolist()
    assert [ledger.output for ledger in padded] == pytest.approx(expected, abs=1e-4)
    if has_modality:
        alone = concepts.explain(random_texts(1), Token(5))[0]
        assert list(padded[0].shares) == pytest.approx(list(alone.shares), abs=1e-3)
        unpadded = fit(gpt, random_texts(24), Text(tokenizer))
        torch.testing.assert_close(concepts.transform(batch), unpadded.transform(batch), atol=1e-3, rtol=1e-3)


def test_left_padding_is_refused_for_a_model_that_goes_by_lengths(gpt):
    def forward(ids, lengths):
        return gpt(ids).logits[torch.arange(len(ids)), lengths - 1]

    modality = Text(word_tokenizer())
    concepts = LayerConceptGraph(forward, gpt.transformer.h[0], modality=modality, discovery=SVD(3))
    with pytest.raises(ValueError, match="Pad on the right"):
        concepts.fit(random_texts(30)).encode([[0, 2, 3]])


def test_tokenised_fields_reach_the_model_or_are_refused(gpt):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer = gpt.transformer

        def forward(self, ids, position_ids=None, boxes=None):
            return self.transformer(ids, position_ids=position_ids).last_hidden_state

    concepts = fit(Wrapper(), random_texts(30), Text(word_tokenizer()))
    record = {"input_ids": [2, 3], "position_ids": [4, 5], "length": 2}
    assert concepts.encode([record]).kwargs["position_ids"].tolist() == [[4, 5]]
    with pytest.raises(ValueError, match=r"takes the fields \['boxes'\]"):
        concepts.encode([record | {"boxes": [[0, 1], [1, 2]]}])
    with pytest.raises(ValueError, match="Only some of the examples"):
        concepts.encode([{"input_ids": [2, 3]}, record])
