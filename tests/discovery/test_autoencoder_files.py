"""Reading autoencoders, against the libraries that wrote them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from netinterp_captum import find_units
from netinterp_captum.data.batch import Batch
from netinterp_captum.dictionary import Dictionary
from netinterp_captum.discovery.autoencoders.latents import Latents
from netinterp_captum.model.hook_names import site_of_hook_name
from netinterp_captum.model.layer import Layer
from netinterp_captum.model.model import Model
from tests.conftest import unavailable


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """`make test` keeps both libraries in a folder of their own."""
    libraries, folder = Path(sys.prefix, "autoencoders"), tmp_path_factory.mktemp("autoencoders")
    if not libraries.is_dir():
        unavailable("sae-lens and sparsify are not installed: see the Makefile")
    settings = {
        "PYTHONPATH": os.pathsep.join([str(libraries), str(Path(__file__).parents[2])]),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
    }
    worker = Path(__file__).with_name("oracles_worker.py")
    subprocess.run([sys.executable, worker, folder], env=os.environ | settings, check=True)
    return folder


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("saelens", 27),
        ("trained", 4),
        ("checkpoint", 2),
        ("scaled", 16),
        ("centred", 3),
        ("gemma", 2),
        ("sparsify", 2),
    ],
)
def test_encoding_and_decoding_equal_the_library_s_own(written, source, count):
    paths = sorted(file.parent for file in written.glob(f"{source}*/**/expected"))
    assert len(paths) == count
    for path in paths:
        latents, expected = Latents.load(path), load_file(path / "expected")
        rows, found = expected["rows"], latents.encode(expected["rows"])
        assert 0 < (found > 0).float().mean() < 0.7, path.name
        pairs = {"latents": found, "decoded": latents.decode(found, rows)}
        # A fit takes the sparse route, so that must agree too.
        sparse = Dictionary(latents.autoencoder, [0] * found.shape[-1], 1).reconstruction(rows)
        for name, value in [*pairs.items(), ("decoded", sparse)]:
            torch.testing.assert_close(
                value, expected[name], atol=5e-5, rtol=2e-5, msg=f"{path.name}: {name}"
            )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("abstopk", "architecture 'abstopk' is not supported"),
        ("batchtopk", "save_inference_model"),
        ("transcoder", "architecture 'transcoder'"),
        ("sparsify-transcoder", "transcoder"),
        ("sparsify-skip", "skip connection"),
    ],
)
def test_other_architectures_are_refused(written, name, message):
    with pytest.raises(ValueError, match=message):
        Latents.load(written / f"refused-{name}")


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2", "bloom"])
def test_a_hook_s_layer_gives_what_transformer_lens_sees_there(written, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(written / f"hooks-{kind}")
    seen = load_file(written / f"hooks-{kind}" / "seen")
    batch = Batch.of({"input_ids": seen.pop("ids")})
    assert len(seen) > 20
    for hook, expected in seen.items():
        values = Layer.find(Model(model), site_of_hook_name(model, hook)).observe(batch)[0]
        torch.testing.assert_close(values, expected.flatten(2), atol=1e-4, rtol=1e-4, msg=hook)


def weights(**changes):
    own = {
        "W_enc": torch.eye(3, 5),
        "W_dec": torch.eye(5, 3),
        "b_enc": torch.zeros(5),
        "b_dec": torch.zeros(3),
    }
    return {name: tensor for name, tensor in (own | changes).items() if tensor is not None}


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"activation_fn_str": "tanh-relu"}, {}, "standard with tanh-relu"),
        ({"normalize_activations": "new"}, {}, "normalize_activations='new'"),
        ({"architecture": "topk"}, {}, "k must be"),
        ({"architecture": "jumprelu"}, {}, "lacks 'threshold'"),
        ({"normalize_activations": "expected_average_only_in"}, {}, "activation_scaler.json"),
        ({"normalize_activations": True}, {}, "activation_scaler.json"),
        ({"normalize_activations": "covariance_whitening"}, {}, "activation_whitening.safetensors"),
        ({"activation_fn": "topk", "activation_fn_kwargs": {"k": 2, "signed": True}}, {}, "signed topk"),
        ({"activation_fn_kwargs": {"slope": 0.1}}, {}, "unknown fields.*activation_fn_kwargs.slope"),
        ({"input_gain": 2}, {}, "unknown fields.*input_gain"),
        ({"k": 2}, {}, "unknown fields.*: k"),
        ({"reshape_activations": "patches"}, {}, "reshape_activations='patches'"),
        ({"d_in": 4}, {}, "d_in=4, but the weights have 3"),
        ({"metadata": {"hook_name": "a", "hook_name_out": "b"}}, {}, "transcoder"),
        ({}, {"W_skip": torch.eye(3)}, "also holds W_skip"),
        ({}, {"scaling_factor": torch.full((5,), 2.0)}, "also holds scaling_factor"),
        ({}, {"W_enc": torch.eye(5, 3)}, r"W_enc has shape \(5, 3\), where \(3, 5\)"),
        ({}, {"b_dec": torch.tensor([0, torch.nan, 0])}, "b_dec holds NaN"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, settings, changes, message):
    save_file(weights(**changes), tmp_path / "sae_weights.safetensors")
    (tmp_path / "cfg.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        Latents.load(tmp_path)


def saelens_folder(folder, settings, **changes):
    save_file(weights(**changes), folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(settings))
    return folder


def test_what_the_user_says_does_not_silently_undo_the_file(tmp_path):
    saelens_folder(tmp_path, {"normalize_activations": "layer_norm"})
    with pytest.raises(ValueError, match="trained with normalize='layer_norm'"):
        Latents.load(tmp_path, normalize="center")
    saelens_folder(tmp_path, {"author": "me", "lr": 0.1})
    assert Latents.load(tmp_path, strict=False).encode([1, 2, -3]).tolist() == [1, 2, 0, 0, 0]


def test_scales_of_old_versions(tmp_path):
    saelens_folder(
        tmp_path, {"normalize_activations": "expected_average_only_in", "sae_lens_training_version": "5.11.0"}
    )
    for state, scale in [({"estimated_norm_scaling_factor": torch.tensor(0.5)}, 0.5), ({}, 1)]:
        save_file(
            state | {"n_dataset_processed": torch.tensor(9)}, tmp_path / "activations_store_state.safetensors"
        )
        assert Latents.load(tmp_path).encode([2, 0, 0])[0] == 2 * scale
    (tmp_path / "activation_scaler.json").write_text('{"scaling_factor": 0}')
    with pytest.raises(ValueError, match="positive number"):
        Latents.load(tmp_path)
    saelens_folder(tmp_path, {"finetuning_method": "scale"}, scaling_factor=torch.arange(5.0))
    assert Latents.load(tmp_path).decode(torch.ones(5)).tolist() == [0, 1, 2]


CENTRE = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
STREAM, HEADS = "blocks.1.hook_resid_pre", "blocks.1.attn.hook_z"


@pytest.mark.parametrize(
    ("settings", "normalize", "place"),
    [
        ({"hook_name": STREAM} | CENTRE, "center", STREAM),
        ({"hook_name": STREAM, "model_name": "gemma-2-2b"} | CENTRE, None, STREAM),
        ({"hook_name": HEADS} | CENTRE, None, HEADS),
        ({"hook_point": STREAM}, "center", STREAM),
        ({"hook_name": STREAM, "sae_lens_training_version": "3.12.0"}, "center", STREAM),
        ({"hook_name": STREAM, "sae_lens_training_version": "5.11.0"}, None, STREAM),
        (
            {"hook_point": STREAM, "model_from_pretrained_kwargs": {"center_writing_weights": False}},
            None,
            STREAM,
        ),
        ({"hook_name": HEADS, "hook_head_index": 0}, None, f"head 0 of {HEADS}"),
        ({"hook_point": HEADS}, None, f"{HEADS} after TransformerLens had changed the attention's weights"),
        ({"metadata": {"hook_name": "transformer.h.1", "hook_head_index": None}}, None, "transformer.h.1"),
    ],
)
def test_centring_and_place_of_saelens(tmp_path, settings, normalize, place):
    latents = Latents.load(saelens_folder(tmp_path, {"model_name": "gpt2-small"} | settings))
    assert (latents.normalize, latents.place) == (normalize, place)


def sparsify_folder(folder, **settings):
    folder.mkdir(parents=True)
    tensors = weights(W_enc=None, b_enc=None) | {
        "encoder.weight": torch.eye(5, 3),
        "encoder.bias": torch.zeros(5),
    }
    save_file(tensors, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"k": 2} | settings))
    return folder


def test_the_folders_of_sparsify(tmp_path):
    run = {"sae": {}, "hookpoints": ["pooler"]}
    (tmp_path / "config.json").write_text(json.dumps(run))
    places = {"layers.3.mlp": "layers.3.mlp", "h.2/seed1": "h.2", "pooler": "pooler", "mine.2": None}
    for name, place in places.items():
        assert Latents.load(sparsify_folder(tmp_path / name, signed=False)).place == place
    for settings, message in [({"signed": True}, "signed"), ({"post_encoder_scale": True}, "unknown fields")]:
        with pytest.raises(ValueError, match=message):
            Latents.load(sparsify_folder(tmp_path / message, **settings))
    (tmp_path / "config.json").write_text(json.dumps(run | {"transcode": True}))
    with pytest.raises(ValueError, match="transcoder"):
        Latents.load(tmp_path / "layers.3.mlp")


def gemma_folder(folder, settings=None):
    folder.mkdir(parents=True)
    save_file(weights(threshold=torch.ones(5)), folder / "params.safetensors")
    if settings:
        (folder / "config.json").write_text(json.dumps(settings))
    return folder


def test_the_places_of_gemma_scope(tmp_path):
    places = {
        "models--google--gemma-scope-2b-pt-mlp/snapshots/0a/layer_3/width_16k/average_l0_9": "blocks.3.hook_mlp_out",
        "gemma-scope-9b-it-res/layer_20/width_16k/average_l0_9": "blocks.20.hook_resid_post",
        "attn_out_all/layer_7_width_16k_l0_small": "blocks.7.attn.hook_z",
        "layer_2/width_16k/average_l0_9": "blocks.2.hook_resid_post or blocks.2.hook_mlp_out or blocks.2.attn.hook_z",
        "transcoder/not_one": None,
    }
    for name, place in places.items():
        assert Latents.load(gemma_folder(tmp_path / name)).place == place
    settings = dict.fromkeys(["hf_hook_point_in", "hf_hook_point_out"], "model.layers.4.output")
    settings |= {"width": 5, "l0": 2, "type": "sae", "architecture": "jump_relu", "affine_connection": False}
    assert Latents.load(gemma_folder(tmp_path / "mine", settings)).place == "model.layers.4.output"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma-scope-2b-pt-transcoders/layer_3/width_16k/average_l0_9", None),
        ("transcoder_all/layer_3_width_16k_l0_small", None),
        (
            "mine",
            {
                "hf_hook_point_in": "model.layers.3.mlp.input",
                "hf_hook_point_out": "model.layers.3.mlp.output",
            },
        ),
        ("mine", {"type": "crosscoder"}),
        ("mine", {"affine_connection": True}),
    ],
)
def test_transcoders_of_gemma_scope_are_refused(tmp_path, name, settings):
    with pytest.raises(ValueError, match="It is a transcoder"):
        Latents.load(gemma_folder(tmp_path / name, settings))


def test_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="local folder"):
        Latents.load(tmp_path / "nothing")
    (folder := tmp_path / "layers.3").mkdir()
    save_file(weights(), file := folder / "sae_weights.safetensors")
    with pytest.raises(ValueError, match=r"such as layers\.3"):
        Latents.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"cfg\.json is missing"):
        Latents.load(folder)
    (folder / "cfg.json").write_text("{}")
    assert len({repr(Latents.load(path)) for path in (str(folder), file, folder / "cfg.json")}) == 1
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match="damaged"):
        Latents.load(folder)


def test_gemma_scope_2(tmp_path):
    own = weights(threshold=torch.ones(5), b_dec=torch.ones(3))
    save_file({name.lower(): tensor for name, tensor in own.items()}, tmp_path / "params.safetensors")
    assert Latents.load(tmp_path).encode([0.5, 1.5, 3]).tolist() == [0, 1.5, 3, 0, 0]


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "params.npz", W_enc=np.array([Marker()]))
    torch.save(Marker(), tmp_path / "ae.pt")
    for name in ("params.npz", "ae.pt"):
        with pytest.raises(ValueError, match="never opened"):
            Latents.load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_own_modules_equal_their_weights():
    torch.manual_seed(0)
    encoder, decoder, rows = nn.Sequential(nn.Linear(4, 9), nn.ReLU()), nn.Linear(9, 4), torch.randn(2, 7, 4)
    matrices = encoder[0].weight.T, decoder.weight.T, encoder[0].bias, decoder.bias
    for latents in (Latents(encoder, decoder), Latents.from_weights(*matrices)):
        assert not latents.encode(rows).requires_grad
        torch.testing.assert_close(latents.encode(rows), encoder(rows))
        torch.testing.assert_close(latents.decode(latents.encode(rows)), decoder(encoder(rows)))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda x: x, "negative or NaN"),
        (lambda x: x.topk(2), "one tensor"),
        (lambda x: x[:, :3].relu(), r"returned \(50, 3\)"),
        (lambda x: x * (x >= x.flatten().topk(len(x)).values[-1].clamp(min=0)), "alone than in a batch"),
    ],
)
def test_a_bad_encoder_is_refused(encoder, message):
    with pytest.raises(ValueError, match=message):
        find_units(np.random.default_rng(0).normal(size=(50, 4)), Latents(encoder, torch.eye(4)))


def test_a_wrong_width_and_a_dense_autoencoder_are_refused():
    with pytest.raises(ValueError, match="width of 4 neurons, but this layer has 5"):
        find_units(np.ones((50, 5)), Latents(torch.relu, torch.eye(4)))
    with pytest.raises(ValueError, match="2,000 latents fire on each row"):
        find_units(np.ones((50, 4)), Latents.from_weights(np.ones((4, 2000)), np.ones((2000, 4))))
