"""Holds the kernels for a GPU, which are written in Triton apart from torch's FlashAttention."""
