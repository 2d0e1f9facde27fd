"""What every dictionary promises."""

import pytest
import torch
from netinterp_captum.units.dictionary import without
from netinterp_captum.units.neurons import NeuronGroups, SingleNeurons
from netinterp_captum.units.offsets import Offsets
from netinterp_captum.units.sparse import SparseCodes

DICTIONARIES = {
    "groups": lambda: NeuronGroups.of([[0, 3], [1], [4, 5, 7]], 8),
    "single neurons": lambda: SingleNeurons(8),
    "sparse codes": lambda: SparseCodes(
        torch.nn.functional.normalize(torch.randn(5, 8)),
        Offsets.single(torch.rand(8)),
        torch.randn(2, 8),
        0.1,
        0.01,
        3,
    ),
}


@pytest.fixture(params=DICTIONARIES)
def dictionary(request):
    torch.manual_seed(0)
    return DICTIONARIES[request.param]()


@pytest.fixture
def rows():
    rows = torch.randn(5, 7, 8, generator=torch.Generator().manual_seed(1)).relu()
    rows[0, 0] = 0
    return rows


def test_a_share_is_what_removing_the_unit_takes_from_a_linear_output(dictionary, rows):
    gradient = torch.randn_like(rows)
    drops = [
        ((rows - without(dictionary, rows, one)) * gradient).sum(-1) for one in torch.eye(len(dictionary))
    ]
    torch.testing.assert_close(dictionary.shares(rows, gradient), torch.stack(drops, -1))


def test_a_silent_unit_has_no_part_and_no_share(dictionary, rows):
    codes = dictionary.codes(rows)
    assert codes.shape == (5, 7, len(dictionary)) and codes.min() == 0 < codes.max()
    assert not dictionary.shares(rows, torch.randn_like(rows))[codes == 0].any()
    assert not dictionary.part(rows, (codes == 0).float()).any()


def test_the_offset_holds_no_unit(dictionary, rows):
    assert not dictionary.codes(dictionary.offset(rows)).any()


def test_rows_do_not_depend_on_each_other(dictionary, rows):
    torch.testing.assert_close(dictionary.codes(rows)[2, 3], dictionary.codes(rows[2, 3]))


def test_the_gradient_of_a_part_is_its_finite_difference(dictionary):
    row, step, weights = torch.randn(1, 8), torch.randn(1, 8), torch.rand(len(dictionary))
    slope = torch.autograd.functional.jvp(lambda x: dictionary.part(x, weights), row, step)[1]
    ahead, behind = (dictionary.part(row + size * step, weights) for size in (1e-3, -1e-3))
    torch.testing.assert_close(slope, (ahead - behind) / 2e-3, atol=2e-3, rtol=2e-3)
