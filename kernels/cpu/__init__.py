"""Holds the kernels for a CPU, which are written in C."""
