"""Sends a run's figures to its files, the screen, wandb and TensorBoard."""
