"""Generates with the model as training holds it. `generator.py` is the place to start."""
