"""Exports a run's adapter alone, for llama.cpp to apply to a GGUF file of the base model."""
