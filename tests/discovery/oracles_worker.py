"""python oracles_worker.py FOLDER: sae-lens and sparsify write autoencoders there, each with its own results."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.loading import pretrained_sae_loaders
from safetensors.torch import save_file

WIDTH, COUNT = 12, 40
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
        for norm in ("none", "layer_norm", "constant_norm_rescale", "expected_average_only_in"):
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


def write_gemma_scope(folder):
    """Google's layout, read by sae-lens' own loader, whose download is replaced by the local file."""
    (path := folder / "gemma-scope").mkdir()
    np.savez(path / "params.npz", **{name: x.numpy() for name, x in build("JumpReLU").state_dict().items()})
    with (
        mock.patch.object(pretrained_sae_loaders, "hf_hub_download", return_value=path / "params.npz"),
    ):
        names = "google/gemma-scope-2b-pt-res", "layer_0/width_16k/average_l0_25"
        config, weights, _ = pretrained_sae_loaders.gemma_2_sae_huggingface_loader(*names)
    config = pretrained_sae_loaders.handle_config_defaulting(config | {"d_in": WIDTH, "d_sae": COUNT})
    sae = sae_lens.SAE.from_dict(config)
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


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    ROWS = 2 * torch.randn(64, WIDTH) + 0.5
    ROWS[0] = 0
    for write in (write_saelens, write_gemma_scope, write_sparsify):
        write(Path(sys.argv[1]))
