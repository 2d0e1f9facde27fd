from .forward_pass import ForwardPass


def Intact(example, batch, output, modality, _, extra):  # temporary
    from ..model.facts import ModelFacts
    from ..model.model import Model

    return ForwardPass(Model(print, {}, ModelFacts(extra_positions=extra)), modality, example, batch, output)
