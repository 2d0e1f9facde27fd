"""python oracles_worker.py FOLDER: sae-lens and sparsify write autoencoders there, each with its own results."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
import transformers
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import save_file
from transformer_lens.model_bridge import TransformerBridge

from tests.words import word_tokenizer

WIDTH, COUNT = 12, 40
HOOKS = r"hook_embed|blocks\.\d\.(hook_(resid_\w+|attn_out|mlp_out|in|out)|attn\.hook_(z|out)|mlp\.hook_(pre|post|out))"
SAELENS = {"Standard": {}, "Gated": {}, "JumpReLU": {}, "TopK": {"k": 5}}
TRAINING = {
    "JumpReLU": {},
    "TopK": {"k": 5},
    "BatchTopK": {"k": 5},
    "MatryoshkaBatchTopK": {"k": 5, "matryoshka_widths": [8, COUNT]},
}


def randomized(module):
    for name, tensor in module.state_dict().items():
        tensor.copy_(torch.rand(tensor.shape) if "threshold" in name else torch.randn(tensor.shape) / 2)
    return module


def build(name, **options):
    config = getattr(sae_lens, f"{name}SAEConfig")(d_in=WIDTH, d_sae=COUNT, **options)
    return randomized(getattr(sae_lens, f"{name}SAE")(config))


def record(path, sae=None):
    sae = sae or sae_lens.SAE.load_from_disk(path, dtype="float32")
    latents = sae.encode(ROWS)
    save_file({"rows": ROWS, "latents": latents, "decoded": sae.decode(latents)}, path / "expected")


def write_saelens(folder):
    for name, options in SAELENS.items():
        for norm in ("none", "layer_norm", "constant_norm_rescale"):
            for subtract in (True, False):
                sae = build(name, normalize_activations=norm, apply_b_dec_to_input=subtract, **options)
                sae.save_model(path := folder / f"saelens-{name}-{norm}-{subtract}")
                record(path)
    build("TopK", k=5, rescale_acts_by_decoder_norm=True).save_model(path := folder / "saelens-rescaled")
    record(path)
    build("Standard", dtype="bfloat16").save_model(path := folder / "saelens-bfloat16")
    record(path)
    for name, options in TRAINING.items():
        build(f"{name}Training", **options).save_inference_model(path := folder / f"trained-{name}")
        record(path)
    for name in ("JumpReLU", "TopK"):
        build(f"{name}Training", **TRAINING[name]).save_model(path := folder / f"checkpoint-{name}")
        record(path)

    build("Standard").save_model(path := folder / "saelens-version3")
    old = {"d_in": WIDTH, "d_sae": COUNT, "dtype": "float32", "normalize_activations": False}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}, "sae_lens_version": "3.0.0"}
    (path / "cfg.json").write_text(json.dumps(old))
    record(path)

    build("AbsTopK", k=5).save_model(folder / "refused-abstopk")
    build("BatchTopKTraining", k=5).save_model(folder / "refused-batchtopk")
    config = sae_lens.TranscoderConfig(d_in=WIDTH, d_sae=COUNT, d_out=WIDTH, apply_b_dec_to_input=False)
    sae_lens.Transcoder(config).save_model(folder / "refused-transcoder")


def write_scaled(folder):
    """Checkpoints as the trainer leaves them: the autoencoder works on what the scaler makes of the rows."""
    mixing = torch.eye(WIDTH) + torch.randn(WIDTH, WIDTH) / 8
    scalers = {"expected_average_only_in": ActivationScaler(0.3), "covariance_whitening": ActivationScaler()}
    scalers["covariance_whitening"].estimate_whitening(WIDTH, iter([ROWS @ mixing]), 1)
    for name, options in SAELENS.items():
        for norm, scaler in scalers.items():
            for subtract in (True, False):
                sae = build(
                    f"{name}Training", normalize_activations=norm, apply_b_dec_to_input=subtract, **options
                )
                sae.save_model(path := folder / f"scaled-{name}-{norm}-{subtract}")
                scaler.save(str(path / "activation_scaler.json"))
                latents = sae.encode(scaler.scale(ROWS))
                decoded = scaler.unscale(sae.decode(latents))
                save_file({"rows": ROWS, "latents": latents, "decoded": decoded}, path / "expected")


def write_centred(folder):
    centres = ROWS[1:].mean(1, keepdim=True)
    for norm in ("none", "layer_norm", "constant_norm_rescale"):
        sae = build("Standard", normalize_activations=norm)
        sae.cfg.metadata.hook_name = "blocks.1.hook_resid_pre"
        sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
        sae.save_model(path := folder / f"centred-{norm}")
        latents = sae.encode(ROWS[1:] - centres)
        decoded = sae.decode(latents) + centres
        save_file({"rows": ROWS[1:].clone(), "latents": latents, "decoded": decoded}, path / "expected")


def write_gemma_scope(folder):
    """Google's layout, read by sae-lens' own loader, whose download is replaced by the local file."""
    for name in ("layer_0/width_16k/average_l0_25", "embedding/width_4k/average_l0_6"):
        (path := folder / "gemma-scope-2b-pt-res" / name).mkdir(parents=True)
        np.savez(
            path / "params.npz", **{name: x.numpy() for name, x in build("JumpReLU").state_dict().items()}
        )
        with mock.patch.object(pretrained_sae_loaders, "hf_hub_download", return_value=path / "params.npz"):
            config, weights, _ = pretrained_sae_loaders.gemma_2_sae_huggingface_loader(
                "google/gemma-scope-2b-pt-res", name, cfg_overrides={"d_in": WIDTH, "d_sae": COUNT}
            )
        sae = sae_lens.SAE.from_dict(pretrained_sae_loaders.handle_config_defaulting(config))
        sae.load_state_dict(weights)
        record(path, sae)


def write_sparsify(folder):
    def write(name, **options):
        config = sparsify.SparseCoderConfig(num_latents=COUNT, k=5, **options)
        randomized(sparsify.SparseCoder(WIDTH, config)).save_to_disk(folder / name)
        return folder / name

    for activation in ("topk", "groupmax"):
        sae = sparsify.SparseCoder.load_from_disk(
            path := write(f"sparsify-{activation}", activation=activation)
        )
        values, indices, _ = sae.encode(ROWS)
        latents = torch.zeros(len(ROWS), COUNT).scatter(1, indices, values)
        save_file(
            {"rows": ROWS, "latents": latents, "decoded": sae.decode(values, indices)}, path / "expected"
        )
    write("refused-sparsify-transcoder", transcode=True)
    write("refused-sparsify-skip", skip_connection=True)


def write_hooks(folder):
    """Tiny Hugging Face models, each with what TransformerLens' hooks see in it."""
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.3}
    tokenizer, ids = word_tokenizer(), torch.randint(2, 12, (2, 5))
    tokenizer.bos_token = tokenizer.eos_token = "[UNK]"
    for kind in ("gpt2", "gpt_neox", "llama", "gemma2", "olmo2", "bloom"):
        config = transformers.AutoConfig.for_model(kind, **sizes, head_dim=8)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(
            path := folder / f"hooks-{kind}"
        )
        tokenizer.save_pretrained(path)
        _, cache = TransformerBridge.boot_transformers(str(path), device="cpu").run_with_cache(ids)
        seen = {name: cache[name].clone().contiguous() for name in cache if re.fullmatch(HOOKS, name)}
        save_file(seen | {"ids": ids}, path / "seen")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    ROWS = 2 * torch.randn(64, WIDTH) + 0.5
    ROWS[0] = 0
    for write in (write_saelens, write_scaled, write_centred, write_gemma_scope, write_sparsify, write_hooks):
        write(Path(sys.argv[1]))
