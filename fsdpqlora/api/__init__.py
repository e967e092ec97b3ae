"""Offers `load` and `evaluate` to Python. The model runs in other processes, so the caller never imports torch."""
