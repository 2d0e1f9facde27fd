"""Latents for given units: training_rows.py draws the rows, directions.py learns, and growth.py finds the size."""
