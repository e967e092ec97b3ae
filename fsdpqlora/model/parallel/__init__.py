"""Fits the model into memory: FSDP, gradient checkpointing and offload."""
