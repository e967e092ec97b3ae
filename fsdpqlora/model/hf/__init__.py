"""Adapts transformers' models: builds them without memory, and replaces their attention, norms and experts."""
