"""A tokenizer with one token a word, for tests that need no real model."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

LETTERS = tuple("abcdefghij")


def word_tokenizer(words=LETTERS):
    core = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(["[PAD]", "[UNK]", *words])}, "[UNK]")
    )
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", pad_token="[PAD]")


def random_texts(count, words=LETTERS, shortest=2, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=shortest + i % 4)) for i in range(count)]
