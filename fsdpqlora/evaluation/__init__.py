"""Generates a run's answers to held-out examples, scores them and reports them."""
