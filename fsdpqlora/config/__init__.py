"""Declares the flags, their defaults, and the sections that components take. Nothing here imports torch."""
