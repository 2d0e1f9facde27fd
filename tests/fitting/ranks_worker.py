"""One of three ranks: python ranks_worker.py RANK FOLDER. Each scenario's outcome is pickled into the folder."""

import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from netinterp_captum import LayerConceptGraph
from netinterp_captum.base import processes


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 24), nn.ReLU())
    return model, torch.randn(200, 5, 4), [f"class {i % 3}" for i in range(200)]


def main(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=3)
    model, inputs, labels = problem()
    processes.CHECK_IN_SECONDS = 0

    def run(name, *data, **options):
        try:
            outcome = LayerConceptGraph(model, "1").fit(*data, distributed=True, timeout=60, **options).units
        except (RuntimeError, ValueError) as error:
            outcome = str(error)
        (folder / f"{name}-{rank}").write_bytes(pickle.dumps(outcome))

    uneven, empty = (slice(*cuts[rank : rank + 2]) for cuts in ([0, 3, 120, 200], [0, 0, 200, 200]))
    run("uneven", inputs[uneven], labels[uneven], memory_budget=30_000, checkpoint=folder / "moments")
    run("empty", inputs[empty], labels[empty])
    pairs = list(zip(inputs, labels, strict=True))
    run("sampler", DataLoader(pairs, 8, sampler=DistributedSampler(pairs)))
    run("broken", inputs.index_fill(0, torch.tensor(150), torch.nan)[uneven])
    model.register_forward_pre_hook(lambda _, args: os._exit(9) if rank == 1 and len(args[0]) > 8 else None)
    run("killed", inputs[uneven])


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
