"""Turns a file, a folder or a hub dataset into each rank's micro-batches."""
