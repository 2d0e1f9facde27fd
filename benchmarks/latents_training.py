"""DistilGPT-2's residual stream on a mixed corpus, and a top-k autoencoder of it. Both are cached."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

from tutorials.corpora import load_table, load_tagged

MODEL, BLOCK = "distilbert/distilgpt2", 2
CACHE = Path(tempfile.gettempdir()) / "netinterp-latents"
N_PASSAGES, LENGTH = 7200, 64


def passages(tokenizer, count=N_PASSAGES):
    """Token ids `(count, LENGTH)`, shuffled: film reviews, web text and newsgroup posts, as 3 : 2 : 1."""
    corpora = {
        3: [text.replace("<br />", " ")[:600] for text in load_table("imdb", "train").text[:4000]],
        2: [" ".join(words) for words in load_tagged("train")[0]],
        1: [text[300:1200] for text in load_table("20news", "train").text],
    }
    parts = []
    for sixths, texts in corpora.items():
        ids = np.concatenate(tokenizer([" " + text for text in texts]).input_ids).astype(int)
        parts.append(ids[: count * sixths // 6 * LENGTH].reshape(-1, LENGTH))
    return np.random.default_rng(0).permutation(np.concatenate(parts))


def stream_rows():
    """Token ids, and the stream after BLOCK at each. The first position, an attention sink, is left out."""
    if not (CACHE / "ids.npy").exists():
        CACHE.mkdir(exist_ok=True)
        ids = passages(transformers.AutoTokenizer.from_pretrained(MODEL))
        model = transformers.AutoModel.from_pretrained(MODEL, n_layer=BLOCK + 1).eval()
        model.ln_f = torch.nn.Identity()
        rows = np.lib.format.open_memmap(CACHE / "rows.npy", "w+", np.float16, (len(ids), LENGTH - 1, 768))
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            for start in range(0, len(ids), 16):
                batch = torch.from_numpy(ids[start : start + 16])
                rows[start : start + 16] = model(batch, use_cache=False).last_hidden_state[:, 1:].half()
        rows.flush()
        np.save(CACHE / "ids.npy", ids[:, 1:])
    return np.load(CACHE / "ids.npy"), np.load(CACHE / "rows.npy", mmap_mode="r")


def train(rows, folder, n_latents, k, n_steps, batch_size=1024):
    """Write an autoencoder of `rows`, `(rows, neurons)`, to `folder` in SAELens' format."""
    rng = np.random.default_rng(0)

    def draw(count):
        return torch.from_numpy(rows[np.sort(rng.choice(len(rows), count, replace=False))]).float()

    first = draw(n_latents)
    centre, scale = first.mean(0), (first - first.mean(0)).norm(dim=1).mean()
    # Half a row and half noise: rows alone would give a common word hundreds of twins.
    noise = torch.from_numpy(rng.normal(size=first.shape)).float()
    decoder = functional.normalize(functional.normalize(first - centre) + 2 * functional.normalize(noise))
    encoder, bias = decoder / 2, torch.zeros(n_latents)
    weights = [each.requires_grad_() for each in (encoder, bias, decoder)]
    optimizer = torch.optim.Adam(
        [{"params": [encoder, decoder]}, {"params": [bias], "lr": 2e-4}], 2e-3, eps=1e-12, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 20, 3 * (1 - step / n_steps))
    )
    owners = torch.arange(batch_size).repeat_interleave(k)
    for step in range(n_steps):
        batch = (draw(batch_size) - centre) / scale
        with torch.no_grad():
            values, chosen = functional.linear(batch.bfloat16(), encoder.bfloat16(), bias.bfloat16()).topk(k)
        values = values.float().relu().requires_grad_()
        optimizer.zero_grad()
        rebuilt = functional.embedding_bag(chosen, decoder, per_sample_weights=values, mode="sum")
        (loss := (rebuilt - batch).square().sum(1).mean()).backward()
        # The encoder's gradient by hand, since autograd's would be a dense product.
        slopes = (values.grad * (values > 0)).flatten()
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=n_latents)
        encoder.grad = functional.embedding_bag(
            owners[order], batch, counts.cumsum(0) - counts, mode="sum", per_sample_weights=slopes[order]
        )
        bias.grad = chosen.flatten().bincount(slopes, n_latents)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            decoder /= decoder.norm(dim=1, keepdim=True)
        if step % 100 == 0:
            print(
                f"step {step}: error {loss.item():.3f}, {int((counts > 0).sum())} latents in the batch",
                flush=True,
            )
    encoder, bias, decoder = (each.detach() for each in weights)
    tensors = {"W_enc": encoder.T.contiguous(), "b_enc": bias * scale, "W_dec": decoder, "b_dec": centre}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder) / "sae_weights.safetensors")
    settings = {"architecture": "topk", "k": k, "d_in": len(centre), "d_sae": n_latents, "dtype": "float32"}
    (Path(folder) / "cfg.json").write_text(json.dumps(settings))


def trained():
    """The folder of the benchmark's autoencoder. The last sixth of the passages is held out."""
    if not (CACHE / "autoencoder" / "cfg.json").exists():
        rows = stream_rows()[1]
        train(rows[: 5 * len(rows) // 6].reshape(-1, 768), CACHE / "autoencoder", 8192, 24, 1200)
    return CACHE / "autoencoder"
