"""Declares the flags, reads them, and fills in their defaults. Nothing here imports torch."""
