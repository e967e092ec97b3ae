"""Holds what happens around the training loop: checks, the best result, the profiler and the loggers."""
