"""What a fit learned about its table comes back from the file."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from netinterp_captum import SVD, LayerConceptGraph, Tabular

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(51, 3)), columns=["age", 7, "debt"])


def test_columns_and_precision_survive_loading_without_a_modality(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 12), nn.Linear(12, 2)).double()
    for forward in (model, lambda rows: model(rows.double())):
        LayerConceptGraph(forward, model[0], discovery=SVD(2)).fit(TABLE).save(tmp_path / "fit")
        loaded = LayerConceptGraph.load(tmp_path / "fit", forward, layer=model[0])
        assert loaded.encode(TABLE[["debt", "age", 7]]).args[0].tolist() == TABLE.to_numpy().tolist()


def test_the_modality_has_the_medians_of_the_latest_fit():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 12), nn.Linear(12, 2)).double()
    concepts = LayerConceptGraph(model, "0", modality=Tabular(list(TABLE)), discovery=SVD(2))
    for table in (TABLE, TABLE + 5):
        batch = concepts.fit(table).encode(table[:1])
        assert concepts.modality.blank(batch)[0].tolist() == table.median().tolist()
