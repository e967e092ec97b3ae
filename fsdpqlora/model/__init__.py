"""Builds the sharded model in short passes. `build.py` runs them in order."""
