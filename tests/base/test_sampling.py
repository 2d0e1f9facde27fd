"""Samples are uniform whatever the order of arrival, and hashes tell examples apart."""

import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from netinterp_captum.base.hashing import checksum, content_hash
from netinterp_captum.base.sampling import Reservoir, shuffle_keys, subsample


@pytest.mark.parametrize("n_parts", [1, 7, 400])
def test_two_merged_reservoirs_hold_the_rows_with_the_lowest_keys(n_parts):
    rows, reservoirs = torch.arange(5000.0)[:, None], [Reservoir(500), Reservoir(500)]
    parts = np.array_split(np.random.default_rng(n_parts).permutation(5000), 2 * n_parts)
    for number, part in enumerate(parts):
        reservoirs[number % 2].offer(shuffle_keys(part), rows=rows[part], indices=part)
    reservoirs[0].offer(**reservoirs[1].state())
    expected = shuffle_keys(np.arange(5000)).argsort()[:500].tolist()
    assert reservoirs[0].draw("rows")[:, 0].tolist() == reservoirs[0].draw("indices").tolist() == expected


def test_a_subsample_is_uniform_and_does_not_follow_a_period_of_the_data():
    sample = subsample(range(10_000), 1000)
    for bins in (sample // 1000, sample % 10):
        assert stats.chisquare(np.bincount(bins)).pvalue > 0.01
    assert subsample(range(9999, -1, -1), 1000).tolist() == sample.tolist()


def test_a_checksum_is_the_crc_of_the_parts_bytes():
    value = {"text": "é", "numbers": [1, 2.5], "arrays": (torch.tensor([258], dtype=torch.int16), None)}
    assert checksum(value) == zlib.crc32("é12.5".encode() + b"\x02\x01")


def test_content_hashes_tell_pictures_and_numpy_scalars_apart():
    examples = [Image.new("L", (2, 2), 0), Image.new("L", (2, 2), 1), np.int8(1), np.int8(2), "a", ("a", "b")]
    assert len(set(map(content_hash, examples))) == len(examples)
