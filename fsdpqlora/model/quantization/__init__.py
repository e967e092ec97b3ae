"""Stores frozen linear layers in a few bits per weight."""
