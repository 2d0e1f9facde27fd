"""Units from a sparse autoencoder: latents.py has the discovery, families.py groups, and formats/ reads files."""
