"""Describes the machine that a plan is for: its GPUs, its memory and its links."""
