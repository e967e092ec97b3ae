"""Loads a trained model into one process, and generates with it."""
