"""Asks a run held-out rows, scores its answers and reports them."""
