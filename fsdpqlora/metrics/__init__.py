"""Scores answers, by the built-in metrics or by a user's function. Nothing here imports torch."""
