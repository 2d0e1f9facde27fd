"""Ways to find units in rows of activations. Arrays only: no models and no Captum."""
