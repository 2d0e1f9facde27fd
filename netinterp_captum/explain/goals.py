from .forward_pass import ForwardPass
from .targets import Token as Token  # noqa: F401  forward
from .targets import per_example as one_each  # noqa: F401  forward


def Intact(example, batch, output, modality, _, extra):  # temporary
    from ..model.facts import ModelFacts
    from ..model.model import Model

    return ForwardPass(Model(print, {}, ModelFacts(extra_positions=extra)), modality, example, batch, output)
