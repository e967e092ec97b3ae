"""Joins the ranks, gives each its device, and lets them agree."""
