"""DistilGPT-2's residual stream on a mixed corpus, and a top-k autoencoder of it. Both are cached."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tutorials.autoencoder import train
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
        with torch.inference_mode():
            for start in range(0, len(ids), 16):
                batch = torch.from_numpy(ids[start : start + 16])
                rows[start : start + 16] = model(batch, use_cache=False).last_hidden_state[:, 1:].half()
        rows.flush()
        np.save(CACHE / "ids.npy", ids[:, 1:])
    return np.load(CACHE / "ids.npy"), np.load(CACHE / "rows.npy", mmap_mode="r")


def trained():
    """The folder of the benchmark's autoencoder. The last sixth of the passages is held out."""
    if not (CACHE / "autoencoder" / "cfg.json").exists():
        rows = stream_rows()[1]
        train(rows[: 5 * len(rows) // 6].reshape(-1, 768), CACHE / "autoencoder", 8192, 24, 1200)
    return CACHE / "autoencoder"
