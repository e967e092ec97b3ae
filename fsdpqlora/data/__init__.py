"""From a file or a preset to each rank's micro-batches: sources, formats, encode, loader."""
