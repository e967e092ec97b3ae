"""Reads rows from files, folders and the hub. Nothing here imports torch."""
