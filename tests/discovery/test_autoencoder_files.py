"""Reading autoencoders, against the libraries that wrote them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from netinterp_captum import find_units
from netinterp_captum.discovery.latents import Latents
from tests.conftest import unavailable


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """`make test` keeps both libraries in a folder of their own."""
    libraries, folder = Path(sys.prefix, "autoencoders"), tmp_path_factory.mktemp("autoencoders")
    if not libraries.is_dir():
        unavailable("sae-lens and sparsify are not installed: see the Makefile")
    settings = {"PYTHONPATH": str(libraries), "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    worker = Path(__file__).with_name("oracles_worker.py")
    subprocess.run([sys.executable, worker, folder], env=os.environ | settings, check=True)
    return folder


@pytest.mark.parametrize(
    ("source", "count"), [("saelens", 35), ("trained", 4), ("checkpoint", 2), ("gemma", 1), ("sparsify", 2)]
)
def test_encoding_and_decoding_equal_the_library_s_own(written, source, count):
    paths = sorted(written.glob(f"{source}*"))
    assert len(paths) == count
    for path in paths:
        latents, expected = Latents.load(path), load_file(path / "expected")
        rows, found = expected["rows"], latents.encode(expected["rows"])
        assert 0 < (found > 0).float().mean() < 0.7, path.name
        pairs = {"latents": found, "decoded": latents.decode(found, rows)}
        # A fit takes the sparse route, so that must agree too.
        ((_, active),) = latents.autoencoder.active(rows)
        sparse = latents.autoencoder.offset(rows) + latents.autoencoder.part(rows, active)
        for name, value in [*pairs.items(), ("decoded", sparse)]:
            torch.testing.assert_close(
                value, expected[name], atol=2e-5, rtol=1e-5, msg=f"{path.name}: {name}"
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
