"""Shows a run's metrics: on the screen, in a plot, in wandb and in TensorBoard."""
