"""The names that examples in docstrings and in the manual take for granted: the exports, and tiny models with fits."""

import itertools

import numpy as np
import tokenizers
import torch
import transformers

import netinterp_captum as nc
from netinterp_captum import viz

VERDICTS = ("is good", "is not bad at all", "was fine", "is bad", "was never good", "is dull")


def example_names(more_words=()):
    parts = itertools.product(VERDICTS, ("the", "this", "that", "her"), ("film", "plot", "music", "ending"))
    texts = [f"{article} {thing} {verdict}" for verdict, article, thing in parts]
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "mask")}
    words = [*special.values(), *sorted({*" ".join(texts).split(), *more_words})]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    sizes = {"vocab_size": len(words), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = transformers.BertConfig(**sizes, intermediate_size=32, initializer_range=0.3)
    gpt = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    models = {
        "model": transformers.BertForSequenceClassification(bert),
        "tagger": transformers.BertForTokenClassification(bert),
        "masked_language_model": transformers.BertForMaskedLM(bert),
        "language_model": transformers.GPT2LMHeadModel(gpt),
    }
    labels = ["positive"] * 48 + ["negative"] * 48

    def fit(name, layer):
        return nc.LayerConceptGraph(models[name].eval(), layer, modality=nc.Text(tokenizer)).fit(
            texts, labels
        )

    return {
        **{name: getattr(module, name) for module in (nc, viz) for name in module.__all__},
        **{
            "np": np,
            "torch": torch,
            "nn": torch.nn,
            "tokenizer": tokenizer,
            "texts": texts,
            "labels": labels,
        },
        **models,
        "concepts": fit("model", "bert.encoder.layer.0"),
        "tagger_concepts": fit("tagger", "bert.encoder.layer.0"),
        "language_concepts": fit("language_model", "transformer.h.0"),
    }
