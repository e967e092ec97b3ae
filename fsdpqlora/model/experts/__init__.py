"""Runs an MoE's experts as grouped matmuls, and measures how evenly the router uses them."""
