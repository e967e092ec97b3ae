"""Finds, downloads, reads and writes a model's weight files."""
