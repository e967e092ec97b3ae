"""Stores quantized models on disk. `model/cache` decides what goes into an entry."""
