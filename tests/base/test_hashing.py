import numpy as np
import pytest
import torch

from netinterp_captum.base.hashing import content_hash, content_hashes

VALUES = torch.arange(6600.0).view(6, 1100).T


@pytest.mark.parametrize(
    "table", [VALUES, VALUES.bfloat16(), VALUES.numpy(), VALUES.numpy() > 3000, VALUES[:0]]
)
def test_a_table_s_rows_have_the_hashes_that_they_have_alone(table):
    assert content_hashes(table).tolist() == [content_hash(row) for row in table]
    assert content_hashes(table).dtype == np.uint64
