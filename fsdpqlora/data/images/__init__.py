"""Reads a row's images, and gives each its tokens."""
