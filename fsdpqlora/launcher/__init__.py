"""Starts the ranks as processes, and reports how they ended."""
