"""What every dictionary promises."""

import pytest
import torch

from netinterp_captum.units.dictionary import without
from netinterp_captum.units.neurons import NeuronGroups, SingleNeurons

DICTIONARIES = {
    "groups": lambda: NeuronGroups.of([[0, 3], [1], [4, 5, 7]], 8),
    "single neurons": lambda: SingleNeurons(8),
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
