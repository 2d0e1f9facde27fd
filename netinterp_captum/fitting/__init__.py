"""The stages of a fit, which ``pipeline`` runs in this order under one ``settings.FitSettings``.

1. ``preparation`` reads the data and adapts the modality. ``examination`` and ``labelling`` find the model's facts.
2. ``placement`` chooses the layers, and gives each one a reader.
3. ``collection`` runs the data through the model once, saving to a ``checkpoint``.
4. ``discovery`` finds the units and their dictionary, whose ``recovery`` is measured on held-out examples.
5. ``prototypes`` ranks the examples for each unit and latent, and looks them up in a ``catalog``.
6. ``promotion`` measures which outputs each unit promotes.

The result is a ``fit.Fit``. ``latents`` and ``search`` read one; ``refitting`` and ``definition`` derive another.
"""
