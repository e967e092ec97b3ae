"""Runs the frozen vision tower, and hands its features to the decoder."""
