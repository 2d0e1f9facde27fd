"""Bridges from units to Captum's layer and neuron classes."""
