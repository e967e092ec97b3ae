"""Offers `load` and `evaluate` to Python. The model runs in other processes than the caller's."""
