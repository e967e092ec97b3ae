"""Computes on the weights as training has sharded and offloaded them."""
