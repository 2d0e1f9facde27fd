"""Rows of activations from pretrained models: one a word, or one an image position."""

import contextlib

import numpy as np
import torch
import transformers


class _LayerReached(Exception):
    pass


def _layer_outputs(model, layers, inputs):
    """The outputs of `layers`, which are listed in the order they run; nothing after the last is computed."""
    outputs = []

    def keep(module, args, output):
        outputs.append((output[0] if isinstance(output, tuple) else output).clone())
        if len(outputs) == len(layers):
            raise _LayerReached

    with contextlib.ExitStack() as hooks, torch.inference_mode(), contextlib.suppress(_LayerReached):
        for layer in layers:
            hooks.enter_context(model.get_submodule(layer).register_forward_hook(keep))
        model(**inputs)
    return outputs


def word_rows(model_name, layers, sentences):
    """For each layer, (words, neurons): a word's first piece, or in a causal model its last, which sees it all."""
    causal = "gpt" in model_name
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model_name, **{"add_prefix_space": True} if causal else {}
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModel.from_pretrained(model_name).eval()
    model = getattr(model, "encoder", model) if "t5" in model_name else model
    lengths = [len(ids) for ids in tokenizer(sentences, is_split_into_words=True).input_ids]
    rows = [None] * len(sentences)
    for batch in np.array_split(np.argsort(lengths), len(sentences) // 32):
        inputs = tokenizer(
            [sentences[i] for i in batch], is_split_into_words=True, padding=True, return_tensors="pt"
        )
        outputs = _layer_outputs(model, layers, {key: inputs[key] for key in ("input_ids", "attention_mask")})
        for at, i in enumerate(batch):
            pieces = list(enumerate(inputs.word_ids(at)))
            piece_of = {word: piece for piece, word in (pieces if causal else reversed(pieces))}
            # A "word" of control characters has no piece, and gets the sentence's first.
            chosen = [piece_of.get(word, 0) for word in range(len(sentences[i]))]
            rows[i] = [output[at, chosen].half().numpy() for output in outputs]
    return [np.concatenate(layer) for layer in zip(*rows, strict=True)]


def _pixels(image, mean, deviation):
    left, top = (image.width - 224) // 2, (image.height - 224) // 2
    pixels = np.asarray(image.crop((left, top, left + 224, top + 224)), dtype=np.float32) / 255
    return torch.from_numpy((pixels - np.float32(mean)) / np.float32(deviation)).permute(2, 0, 1)


def position_rows(model_name, layer, images):
    """(images * 49, neurons): a 7 x 7 grid from each image's central crop."""
    vit = "vit" in model_name
    mean, deviation = (0.5, 0.5) if vit else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    model = transformers.AutoModel.from_pretrained(model_name).eval()
    rows = []
    for start in range(0, len(images), 8):
        pixels = torch.stack([_pixels(image, mean, deviation) for image in images[start : start + 8]])
        (output,) = _layer_outputs(model, [layer], {"pixel_values": pixels})
        grid = output[:, 1:].unflatten(1, (14, 14))[:, ::2, ::2] if vit else output.permute(0, 2, 3, 1)
        rows.append(grid.flatten(0, 2).half().numpy())
    return np.concatenate(rows)
