"""Trains a model: the setup, the preflight, the training loop and what it reports."""
