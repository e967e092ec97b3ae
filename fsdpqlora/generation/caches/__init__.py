"""Holds what a rank remembers of each sequence: keys and values, or recurrent states."""
