"""A varied part of the matrix. ``python -m tests.conformance`` runs all of it."""

import pytest

from tests.conformance.architectures import ALL
from tests.conformance.checks import outcome

QUICK = {
    "fnet",
    "mbart",
    "gpt2",
    "longformer",
    "distilbert",
    "xlm-roberta",
    "camembert",
    "modernbert",
    "luke",
}
QUICK |= {"mixtral", "t5", "deit", "swin", "convnext", "dinov2", "segformer", "yolos", "roberta"}


@pytest.mark.parametrize("architecture", [each for each in ALL if each.model_type in QUICK], ids=str)
def test_every_result_is_that_of_plain_hooks(architecture):
    verdict, details = outcome(architecture)
    assert verdict == "right" and "does not add up" not in details, details
