"""What a fit finds: the dictionary, scores and prototypes. Arrays only: no models and no Captum."""
