"""Adds what is trained to a frozen model: LoRA, DoRA, new tokens and new layers."""
