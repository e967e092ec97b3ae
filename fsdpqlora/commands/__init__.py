"""Implements the commands other than `train`."""
