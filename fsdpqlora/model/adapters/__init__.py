"""Adds the trainable parts to a frozen model: LoRA, DoRA, new tokens and new layers."""
