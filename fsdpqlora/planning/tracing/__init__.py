"""Counts the memory and the work of each kind of layer, by running it on fake tensors."""
