"""Measures of units, graphs and rankings. Arrays only: no models and no Captum."""
