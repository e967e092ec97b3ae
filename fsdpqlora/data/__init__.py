"""From a file, a folder or the hub to each rank's micro-batches: sources, formats, encode, corpus, loader."""
