"""Chats, scripts without spaces and slow tokenizers, with no model."""

import copy

import pytest
import transformers
from tokenizers import processors

from netinterp_captum import Text
from netinterp_captum.modalities.tokens import tokenize


@pytest.fixture
def gpt2_tokenizer(pretrained):
    return copy.deepcopy(pretrained("AutoTokenizer", "distilbert/distilgpt2"))


def test_a_chat_is_encoded_as_its_template_does(gpt2_tokenizer):
    words, chat = gpt2_tokenizer, [{"role": "user", "content": "who won"}]
    words.add_tokens([transformers.AddedToken("<|say|>", special=True)], special_tokens=True)
    start = [(words.bos_token, words.bos_token_id)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{words.bos_token} $A", None, start
    )
    words.chat_template = "{{ bos_token }}{% for m in messages %}<|say|>{{ m.content }}{% endfor %}"
    words.chat_template += "{{ '<|say|>' * add_generation_prompt }}"
    rendered = words.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    expected = words.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    for form in (chat, {"messages": chat}, rendered):
        assert Text(words).encode([form])["input_ids"].tolist() == [expected]
        assert Text(words).features(form).names == ["who", "won"]
    with pytest.raises(TypeError, match="whole chat"):
        Text(words).encode(chat)


@pytest.mark.parametrize("text", ["今天的天气很好", "きょうはいい天気", "วันนี้อากาศดี"])
def test_a_script_without_spaces_has_features_to_rank(gpt2_tokenizer, text):
    names = Text(gpt2_tokenizer).features(text).names
    assert "".join(names) == text and len(names) >= 4


def test_a_slow_tokenizer_of_bytes_gives_words():
    text = Text(transformers.ByT5Tokenizer())
    features = text.features("naïve café, 好看")
    assert features.names == ["naïve", "café", ",", "好", "看"] and (features.index == 0).sum() == 6


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_long_text_is_tokenised_only_near_the_part_that_is_read(gpt2_tokenizer, monkeypatch, keep_end):
    text = " ".join(f"it's  word{number}\n" for number in range(3000))
    whole, lengths = gpt2_tokenizer(text, return_offsets_mapping=True, verbose=False), []
    plain = type(gpt2_tokenizer).__call__

    def counted(self, text, **options):
        lengths.append(len(text))
        return plain(self, text, **options)

    monkeypatch.setattr(type(gpt2_tokenizer), "__call__", counted)
    tokens, kept = (
        tokenize(gpt2_tokenizer, (text,), 20, keep_end),
        slice(-20, None) if keep_end else slice(20),
    )
    assert tokens.ids == whole["input_ids"][kept] and tokens.is_cut
    assert [span for span, _ in tokens.pieces] == whole["offset_mapping"][kept]
    assert sum(lengths) < len(text) / 20
