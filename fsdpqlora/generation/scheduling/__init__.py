"""Decides, on rank 0, which tokens each step computes and where their keys and values go."""
