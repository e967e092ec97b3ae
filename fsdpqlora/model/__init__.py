"""Builds the sharded model in short passes, whose order is in `build.py`."""
