"""Defines what users subclass, and how their code is loaded and reaches the ranks. Nothing here imports torch."""
