"""Trains a model: the setup, the preflight, the training loop and its callbacks."""
